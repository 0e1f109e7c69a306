"""What each thread is in the middle of: a capture, or a block without gradients.

The backend keeps a capture's commands. The tape keeps what Python has to do around each replay.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from ._backend import Backend, Capture
from ._errors import Error


class Tape:
    def __init__(self, backend: Backend, capture: Capture) -> None:
        self.backend = backend
        self.capture = capture
        self.guards: list[Callable[[], bool]] = []  # A replay is valid only while all hold.
        self.obituaries: list[Callable[[], bool]] = []  # Once one holds, it never is again.
        self.before: list[Callable[[], None]] = []  # These may refuse it, so they change nothing.
        self.after: list[Callable[[], None]] = []
        self.checks: list[Callable[[], None]] = []  # of what only the replay could compute
        self.inputs: list[object] = []  # the Contents of the function's arguments
        self.stepped: set[object] = set()  # Each may take only one step in a replay.
        self._watched: dict[tuple[int, str], tuple[object, str, object]] = {}
        self._assigned: dict[tuple[int, str], tuple[object, str, object]] = {}

    def watch(self, owner: object, *names: str) -> None:
        """The work depends on these attributes, unless the function has set them itself."""
        for name in names:
            if (key := (id(owner), name)) not in self._assigned:
                self._watched.setdefault(key, (owner, name, getattr(owner, name, None)))

    def will_assign(self, owner: object, name: str) -> None:
        self._assigned.setdefault((id(owner), name), (owner, name, getattr(owner, name)))

    def end(self) -> None:
        """Take the assignments back. Nothing has run yet, and each replay makes them anew."""
        for key, (owner, name, old) in self._assigned.items():
            self._assigned[key] = owner, name, getattr(owner, name)
            setattr(owner, name, old)

    def is_valid(self) -> bool:
        watched = self._watched.values()
        unchanged = all(is_(getattr(owner, name, None), value) for owner, name, value in watched)
        return unchanged and all(guard() for guard in self.guards)

    def replayed(self) -> None:
        for owner, name, value in self._assigned.values():
            setattr(owner, name, value)
        for action in self.after:
            action()


# Higher layers add to these. Each is called before a function is traced, and its result after.
trace_checks: list[Callable[[Tape], Callable[[], None]]] = []


class _Local(threading.local):
    capturing = False
    tape: Tape | None = None  # The CPU has none: its captured functions simply run.
    tracks_gradients = True


local = _Local()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(local, name) for name in values}
    vars(local).update(values)
    try:
        yield
    finally:
        vars(local).update(before)


@contextmanager
def no_grad() -> Iterator[None]:
    """In this block, or in a function with this decorator, nothing is kept for `backward()`."""
    with setting(tracks_gradients=False):
        yield


def tape_for(backend: Backend) -> Tape | None:
    tape = local.tape
    if tape is not None and tape.backend is not backend:
        raise ValueError("a captured function cannot use arrays or optimizers of another device")
    return tape


def watch(owner: object, *names: str) -> None:
    if local.tape is not None:
        local.tape.watch(owner, *names)


def refuse_reading(what: str) -> None:
    if local.capturing:
        raise Error(
            f"{what} cannot be read inside a captured function, which records its work before "
            "any of it runs. Return it, or read it after the call."
        )
