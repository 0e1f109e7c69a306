"""What the operators of NumPy's arrays and torch's tensors, and ufuncs, do with our arrays."""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from opcode import opname
from typing import Any

import numpy as np

from .._base.errors import Error, warn_once
from .array import Array, Operators, Parameter
from .modes import mode, outside_capture, tracks_gradients

# The method that serves `host + ours` and its kin.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
# torch's names for `+=` and its kin.
_TORCH_IN_PLACE: dict[str, np.ufunc] = {
    "add_": np.add,
    "sub_": np.subtract,
    "mul_": np.multiply,
    "div_": np.true_divide,
    "__idiv__": np.true_divide,
    "pow_": np.power,
}
_JOINING = dict.fromkeys(("concatenate", "hstack", "vstack", "append"), "concatenate") | {
    "stack": "stack"
}


class UfuncHook:
    """An `__array_ufunc__` that can tell `np.add(host, x)`, which is NumPy's, from `host + x`.

    Both make the same call. But for an operator, NumPy looks this attribute up more than once.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        frame = sys._getframe(1)
        instruction = id(frame), frame.f_lasti
        self._thread.again = instruction == getattr(self._thread, "instruction", None)
        self._thread.instruction = instruction
        return self._call if instance is None else partial(self._call, instance)

    def _call(self, _: object, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        by_name, self._thread.instruction = not getattr(self._thread, "again", False), None
        return _call_ufunc(ufunc, method, inputs, options, by_name)


class TorchHook:
    """A `__torch_function__` for `tensor -= x`, which would otherwise only rebind the name.

    Only operators see it, since `torch.Tensor(x)` refuses any object that has one.
    """

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        frame = sys._getframe(1)
        in_torch = frame.f_globals.get("__package__") == "torch"  # which wraps `**=` in Python
        instruction = opname[frame.f_code.co_code[frame.f_lasti]]
        if not (in_torch or instruction.startswith(("BINARY_OP", "INPLACE_"))):
            raise AttributeError("__torch_function__")
        return self._call

    @staticmethod
    def _call(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_torch(function, args, kwargs or {})


def call_numpy_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions read our arrays to the host. Those that join arrays say what that loses."""
    ours = _JOINING.get(function.__name__)
    given = args[0] if args and isinstance(args[0], list | tuple) else args
    if (
        ours
        and tracks_gradients()
        and any(isinstance(x, Array | Parameter) and x.requires_grad for x in given)
    ):
        warn_once(
            f"numpy.{function.__name__} reads its arrays to the host, so no gradient passes "
            f"through it. To keep the gradient, use ops.{ours}."
        )
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Operators) else value


def _call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any], by_name: bool
) -> Any:
    """`host + ours` runs on the device. All else, such as `host += ours`, is NumPy's, on a copy."""
    targets = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, Operators) for target in targets):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a device array or a Parameter")

    def with_numpy() -> Any:
        keywords = {name: _on_host(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **keywords)

    is_operator = method == "__call__" and ufunc in _REFLECTED and not by_name
    if not (is_operator and isinstance(inputs[0], np.ndarray | np.generic)):
        return with_numpy()
    host, ours = inputs
    if not options:
        return getattr(ours, _REFLECTED[ufunc])(host)
    in_place = options.keys() <= {"out", "axes"} and any(target is host for target in targets)
    return _updated(ufunc, host, ours, with_numpy) if in_place else with_numpy()


def _call_torch(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Only `tensor += ours` and its kin. Otherwise torch gives way to our operators."""
    ufunc = _TORCH_IN_PLACE.get(function.__name__)
    if ufunc is None or options or len(args) != 2:
        return NotImplemented
    tensor, ours = args
    return _updated(ufunc, tensor, ours, lambda: function(tensor, _as_tensor(tensor, ours)))


def _as_tensor(like: Any, ours: Any) -> Any:
    """It keeps its type, so that torch refuses to put floats in integers."""
    return sys.modules["torch"].as_tensor(np.asarray(ours), device=like.device)


def _updated(ufunc: np.ufunc, host: Any, ours: Any, update: Callable[[], Any]) -> Any:
    if not (mode.capturing or (tracks_gradients() and getattr(ours, "requires_grad", False))):
        return update()
    # The host can carry neither a gradient nor a recording, so the name gets an array that can.
    result = getattr(ours, _REFLECTED[ufunc])(host)
    if mode.capture is not None:
        mode.capture.before.append(partial(_refuse_if_alive, weakref.ref(_owner(host))))
    else:
        outside_capture(update)  # On the CPU a captured function simply runs.
    return result


def _owner(host: Any) -> Any:
    return host.base if isinstance(getattr(host, "base", None), np.ndarray) else host


def _refuse_if_alive(host: Callable[[], Any]) -> None:
    """If it was the function's own, such as a total that starts at zero, nobody can miss it."""
    if host() is not None:
        raise Error(
            "a captured function cannot change a host array in place, as with `+=`, since a replay "
            "would not. Keep that array on the device, or write `a = a + b`."
        )
