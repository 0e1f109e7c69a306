"""What each thread is in the middle of: a block without gradients, a checkpoint, or a capture."""

import threading
import weakref
from _thread import RLock
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import wraps
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from .._base.checks import flag
from .._base.dtypes import ElementType, named_type
from .._base.errors import Error
from .._base.interrupts import held, interruptible
from .._base.tensor import Layout, Storage, Tensor
from .._engine.trace import Trace, traced
from .._kernels.value_check import ValueCheck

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


class UsedGradient(NamedTuple):
    """A `grad` that a captured function has read or assigned."""

    owner: "weakref.ref[Any]"
    before: Any
    is_read: bool  # before any assignment


class Capture:
    """A call of a captured function that is under way. On the CPU it runs with no trace."""

    def __init__(self, trace: Trace | None, is_static: bool, arguments: Any = None) -> None:
        self.trace, self.is_static, self.arguments = trace, is_static, arguments
        self.gradients: dict[int, UsedGradient] = {}  # by the owner's id
        self.undo: list[Callable[[], object]] = []  # if the call fails
        self.refusals: list[Callable[[], None]] = []  # They may raise once the Python has ended.
        self.device_checks: set[object] = set()  # of values that it computes

        # The rest is for static replays, which have to do without the Python.
        self.input_checks: dict[tuple[int, Layout, ValueCheck], None] = {}  # of slots, in order
        self.conditions: list[Callable[[], bool]] = []  # A replay is right only while all hold.
        self.after: list[Callable[[], None]] = []
        self.hyperparameters: list[object] = []  # of direct calls, which every replay repeats
        self.settings: dict[object, Callable[[], object]] = {}  # of each optimizer that it steps
        self.made_inside: set[int] = set()  # the ids of its own modules and parameters

    def note_gradient(self, owner: Any, is_read: bool) -> None:
        used = self.gradients.get(id(owner))
        if used is None or used.owner() is not owner:
            before = None if self.trace is None else owner._grad  # The CPU has no use for it.
            self.gradients[id(owner)] = UsedGradient(weakref.ref(owner), before, is_read)


class _Versions:
    """Counters that tell static functions and optimizers at no cost that nothing has changed."""

    assignments = 0  # to any module or parameter
    gradients = 0  # Each use of any `grad` counts, since whoever reads one may hold on to it.
    # Raise this when a grad or data is replaced, or a storage's version is remembered. An optimizer
    # repeats its step, and leaves those versions alone, only while this stays the same.
    operands = 0
    unseen: ClassVar[set[int]] = set()  # the ids of modules made since the last static trace


versions = _Versions()


class Checkpointed:
    """A checkpointed function that is under way. What it is told goes on to the one around it."""

    outer: "Checkpointed | None" = None

    def save(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def remembered(self, draw: Callable[[], Any]) -> Any:
        return draw() if self.outer is None else self.outer.remembered(draw)

    def note_read(self, storage: Storage) -> None:
        if self.outer is not None:
            self.outer.note_read(storage)

    def note_write(self, target: Tensor) -> None:
        if self.outer is not None:
            self.outer.note_write(target)

    def note_assignment(self, attributes: dict[str, Any], name: str) -> None:
        if self.outer is not None:
            self.outer.note_assignment(attributes, name)

    def note_host_values(self, values: object) -> None:
        if self.outer is not None:
            self.outer.note_host_values(values)


class _Mode(threading.local):
    capture: Capture | None = None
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

    They sum in float32 and give that type, as do the activations that follow them.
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
        return traced(None, lambda: in_mode(function, capture=None))


def refuse_reading(what: str) -> None:
    if mode.capture is not None:
        raise Error(
            f"{what} cannot be read inside a captured function, which records its work before "
            "any of it runs. Read it after the call, returning it if it is an array. NumPy "
            "arguments are device arrays inside."
        )


def refuse_in_static(what: str) -> None:
    if mode.capture is not None and mode.capture.is_static:
        raise Error(
            f"a static function cannot {what}, since its Python stops running. Do that outside it, "
            "or capture it without static=True."
        )


def note_assignment(owner: object, name: str) -> None:
    """Call before an attribute of a module or parameter changes."""
    capture, attributes = mode.capture, vars(owner)
    if capture is None or not capture.is_static:
        if not attributes:
            versions.unseen.add(id(owner))
        if id(owner) not in versions.unseen:
            versions.assignments += 1
    elif id(owner) in capture.made_inside or not attributes:
        capture.made_inside.add(id(owner))
    else:
        refuse_in_static(f"assign to {type(owner).__name__}.{name}")
