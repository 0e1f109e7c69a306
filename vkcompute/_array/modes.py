"""What each thread is in the middle of: a block without gradients, a checkpoint, or a capture."""

import threading
from _thread import RLock
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from functools import wraps
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from .._base.checks import flag
from .._base.dtypes import ElementType, HostArray, named_type
from .._base.errors import Error
from .._base.interrupts import held, interruptible
from .._base.tensor import Bounds, Storage, Tensor
from .._engine.trace import Trace, traced
from .._kernels.op import Operand

_Function = TypeVar("_Function", bound=Callable[..., Any])


class NoGrad(RLock):  # type: ignore[misc]
    """Gradients are off while the thread holds this.

    It is a lock only because a lock is entered and left in C, where no Ctrl-C can come between.
    """

    _is_owned: Callable[[], bool]

    def __call__(self, function: _Function) -> _Function:
        @wraps(function)
        def without_gradients(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return function(*args, **kwargs)

        return cast(_Function, without_gradients)


class Watcher(Protocol):
    """The guards of a capture, as the objects that they watch see them."""

    def read(self, owner: object, name: str) -> None: ...
    def write(self, owner: object, name: str) -> None: ...
    def use(self, array: Any) -> None: ...
    def follow(self, value: object, label: str, attributes: Iterable[str] = ()) -> None: ...
    def derived(self, owner: object, derive: Callable[[Any], object]) -> None: ...


class ValueCheck(NamedTuple):
    """`verify` raises for wrong values. It is not needed if their bounds `fit`."""

    fit: Callable[[Bounds], bool]
    verify: Callable[[HostArray], None]


class CaptureContext:
    """What the host has to do around each replay of the function that is being traced."""

    def __init__(self, trace: Trace, guards: Watcher) -> None:
        self.trace, self.guards = trace, guards
        self.conditions: list[Callable[[], bool]] = []  # The recording serves only while all hold.
        self.invalidations: list[Callable[[], bool]] = []  # Any of these retires it for good.
        self.before: list[Callable[[], None]] = []  # They may refuse the call, so change nothing.
        self.after: list[Callable[[], None]] = []
        self.input_checks: list[tuple[Operand, ValueCheck]] = []  # of values that exist before it
        self.later_checks: list[tuple[Tensor, ValueCheck]] = []  # of those that it computes
        self.stepped: set[object] = set()  # An optimizer may take only one step in a replay.

    def keep(self, value: object) -> None:
        """For as long as the recording, which by itself keeps no array alive."""
        self.conditions.append(lambda: value is not None)


# Higher layers add to these. Each is called before a function is traced, and its result after.
trace_hooks: list[Callable[[CaptureContext], Callable[[], None]]] = []


class Checkpointed(Protocol):
    """A call of `nn.checkpoint` that is under way, the first time or the second."""

    def save(self, tensor: Tensor) -> Any: ...
    def note_read(self, storage: Storage) -> None: ...
    def note_write(self, target: Tensor) -> None: ...
    def note_assignment(self, attributes: dict[str, Any], name: str) -> None: ...
    def remembered(self, draw: Callable[[], Any]) -> Any: ...


class _Mode(threading.local):
    capturing = False  # also on the CPU, where a captured function simply runs
    capture: CaptureContext | None = None
    checkpoint: Checkpointed | None = None
    autocast: ElementType | None = None  # of the operands of products

    def __init__(self) -> None:
        self.no_grad = NoGrad()
        self.outer_autocasts: list[ElementType | None] = []


mode = _Mode()


def no_grad() -> NoGrad:
    """In this block, or in a function with this decorator, nothing is kept for `backward()`."""
    return mode.no_grad


def tracks_gradients() -> bool:
    return not mode.no_grad._is_owned()


class autocast(ContextDecorator):
    """In this block, products round their operands to "float16" or "bfloat16".

    They still sum in float32 and give float32, and so do the products of their gradients.
    """

    def __init__(self, dtype: Any = "float16", enabled: bool = True) -> None:
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        if name not in ("float16", "bfloat16"):
            raise ValueError(f'autocast takes "float16" or "bfloat16", not {dtype!r}')
        self._type = named_type(name) if flag("enabled", enabled) else None

    def __enter__(self) -> None:
        mode.outer_autocasts.append(mode.autocast)
        mode.autocast = self._type

    def __exit__(self, *exception: object) -> None:
        mode.autocast = mode.outer_autocasts.pop()


def settings() -> tuple[object, ...]:
    """All of the mode that changes the work of an operation. A recording depends on it."""
    return tracks_gradients(), mode.autocast


def in_mode(function: Callable[[], Any], **changes: Any) -> Any:
    """Calls the function in a changed mode, which no Ctrl-C can leave in place."""
    before = {name: getattr(mode, name) for name in changes}
    with held:
        try:
            vars(mode).update(changes)
            return interruptible(function)
        finally:
            vars(mode).update(before)


def outside_capture(function: Callable[[], Any]) -> Any:
    """Calls the function so that its work runs at once, and only once."""
    with held:
        return traced(None, lambda: in_mode(function, capturing=False, capture=None))


def refuse_reading(what: str) -> None:
    if mode.capturing:
        raise Error(
            f"{what} cannot be read inside a captured function, which records its work before "
            "any of it runs. Return it, or read it after the call."
        )
