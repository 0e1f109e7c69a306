"""Holds back Ctrl-C, and other requests to stop, while bookkeeping or a step is half done.

Python runs a signal's handler between any two bytecodes, and only in the main thread.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from threading import get_ident, main_thread
from types import FrameType
from typing import Any, TypeVar

# signal.signal() spends most of its time converting to and from enums.
_raw: Any = getattr(signal, "_signal", signal)
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]

_Result = TypeVar("_Result")
_main = main_thread().ident
_depth = _firm_depth = 0
_open_depth = 0  # the depth of holds at which `interruptible` lets a plain Ctrl-C through
_handlers: dict[int, Any] = {}  # the program's own, while ours stands in for them
_pending: dict[int, tuple[Any, FrameType | None]] = {}


# faulthandler.register() puts its C handler before Python's, and signal.signal() evicts that. Only
# sigaction() can see it and put it back. Windows has neither.
_libc: Any = ctypes.PyDLL(None) if os.name == "posix" else None
_action = (ctypes.c_size_t * 64)()  # room for any struct sigaction; the handler comes first
_pythons_own = 0  # the address of Python's C handler, once it has been seen
_native: dict[int, bytes] = {}  # the struct sigaction of any other, during a hold


def _note(number: int, frame: FrameType | None) -> None:
    global _open_depth
    if _depth == _open_depth > 0 and _handlers[number] is signal.default_int_handler:
        _open_depth = 0
        raise KeyboardInterrupt
    _pending[number] = _handlers[number], frame


def _stand_in_behind_native(number: int) -> None:
    global _pythons_own
    _libc.sigaction(number, None, _action)
    _raw.signal(number, _note)
    if _action[0] != _pythons_own:
        _native[number] = bytes(_action)
        _libc.sigaction(number, _native[number], _action)
        _pythons_own = _action[0]


def deliver() -> None:
    """Call at a safe point of a long wait: a plain Ctrl-C takes effect, unless held firmly.

    A program's own handler waits for the end of the hold, since it may use the device.
    """
    if _pending and not _firm_depth and get_ident() == _main:
        for number, (handler, _) in list(_pending.items()):
            if handler is signal.default_int_handler:
                del _pending[number]
                raise KeyboardInterrupt


class _Hold:
    def __init__(self, firm: bool = False) -> None:
        self._firm = firm

    def __enter__(self) -> None:
        global _depth, _firm_depth
        if get_ident() != _main:
            return
        if not _depth:
            for number in _SIGNALS:
                if callable(handler := _raw.getsignal(number)) and handler is not _note:
                    _handlers[number] = handler
                    # Looking takes a system call, which other programs are spared.
                    if "faulthandler" in sys.modules and _libc:
                        _stand_in_behind_native(number)
                    else:
                        _raw.signal(number, _note)
        _depth += 1
        _firm_depth += self._firm

    def __exit__(self, *exception: object) -> None:
        global _depth, _firm_depth
        if get_ident() != _main or not _depth:
            return
        _firm_depth -= self._firm
        _depth -= 1
        if not _depth:
            for number, handler in _handlers.items():
                if _raw.getsignal(number) is _note:
                    _raw.signal(number, handler)
                    if number in _native:
                        _libc.sigaction(number, _native[number], None)
            _native.clear()
            while _pending:
                number, (handler, frame) = _pending.popitem()
                handler(number, frame)
        elif _depth == _open_depth:
            deliver()


held = _Hold()  # until the block ends, or waits
held_firmly = _Hold(firm=True)  # until the block ends


def interruptible(function: Callable[[], _Result]) -> _Result:
    """Within a hold, for the program's own code: a plain Ctrl-C stops it, unless held firmly.

    The program's handlers still wait, since one may use the device or save a checkpoint.
    """
    global _open_depth
    if get_ident() != _main or _firm_depth:
        return function()
    before = _open_depth
    try:
        _open_depth = _depth
        deliver()
        return function()
    finally:
        _open_depth = before


def _after_fork() -> None:
    global _main, _depth, _firm_depth, _open_depth
    _main, _depth, _firm_depth, _open_depth = get_ident(), 1, 0, 0
    _pending.clear()
    held.__exit__()  # The child gets the program's own handlers back.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
