"""Holds Ctrl-C back while bookkeeping, or a step, is half done.

Python raises KeyboardInterrupt between any two bytecodes, and only in the main thread.
"""

import signal
import threading
from types import FrameType
from typing import Any

# signal.signal() spends most of its time converting to and from enums.
_raw: Any = getattr(signal, "_signal", signal)
_SIGINT = int(signal.SIGINT)


class _State(threading.local):
    depth = 0
    firm_depth = 0
    handler: Any = None  # the program's own, while ours stands in for it
    pending = False


_state = _State()


def _note(number: int, frame: FrameType | None) -> None:
    _state.pending = True


def deliver() -> None:
    """Call at a safe point of a long wait: a held interrupt takes effect, unless held firmly."""
    if _state.pending and not _state.firm_depth:
        _state.pending = False
        _state.handler(_SIGINT, None)


class _Hold:
    def __init__(self, firm: bool) -> None:
        self._firm = firm

    def __enter__(self) -> None:
        state = _state
        if not state.depth:
            handler = _raw.getsignal(_SIGINT)
            in_main = threading.current_thread() is threading.main_thread()
            state.handler = handler if in_main and callable(handler) else None
            if state.handler is not None:
                _raw.signal(_SIGINT, _note)
        state.depth += 1
        state.firm_depth += self._firm

    def __exit__(self, *exception: object) -> None:
        state = _state
        state.firm_depth -= self._firm
        state.depth -= 1
        if not state.depth and state.handler is not None:
            _raw.signal(_SIGINT, state.handler)
            deliver()


held = _Hold(firm=False)  # until the block ends, or waits
held_firmly = _Hold(firm=True)  # until the block ends
