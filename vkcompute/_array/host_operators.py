"""What the operators of NumPy's arrays and torch's tensors, and ufuncs, do with our arrays."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._base.errors import Error
from .array import Operators
from .modes import mode, outside_capture, tracks_gradients
from .numpy_results import marked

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


def call_numpy_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions read our arrays to the host."""
    result = np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
    return marked(result, function, (args, kwargs))


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Operators) else value


def call_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """`host + ours` runs on the device. All else, such as `host += ours`, is NumPy's, on a copy."""
    targets = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, Operators) for target in targets):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a device array or a Parameter")

    def with_numpy() -> Any:
        keywords = {name: _on_host(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **keywords)

    is_operator = method == "__call__" and ufunc in _REFLECTED
    if is_operator and isinstance(inputs[0], np.ndarray | np.generic):
        host, ours = inputs
        if not options:
            return getattr(ours, _REFLECTED[ufunc])(host)
        if options.keys() <= {"out", "axes"} and any(target is host for target in targets):
            return _updated(ufunc, host, ours, with_numpy)
    return with_numpy() if targets else marked(with_numpy(), ufunc, inputs)


def call_torch_function(
    cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Only `tensor += ours` and its kin. Otherwise torch gives way to our operators."""
    ufunc = _TORCH_IN_PLACE.get(function.__name__)
    if ufunc is None or kwargs or len(args) != 2:
        return NotImplemented
    tensor, ours = args
    return _updated(ufunc, tensor, ours, lambda: function(tensor, _as_tensor(tensor, ours)))


def _as_tensor(like: Any, ours: Any) -> Any:
    """Our array as torch's, in its own type, so that torch refuses to put floats in integers."""
    return sys.modules["torch"].as_tensor(np.asarray(ours), device=like.device)


def _updated(ufunc: np.ufunc, host: Any, ours: Any, update: Callable[[], Any]) -> Any:
    capture = mode.capture
    if not (capture or (tracks_gradients() and getattr(ours, "requires_grad", False))):
        return update()
    # The host can carry neither a gradient nor a recording, so the name gets an array that can.
    result = getattr(ours, _REFLECTED[ufunc])(host)
    if capture is not None and capture.trace is not None:
        capture.refusals.append(partial(_refuse_if_alive, weakref.ref(_owner(host))))
    else:
        outside_capture(update)  # On the CPU a captured function simply runs.
    return result


def _owner(host: Any) -> Any:
    return host.base if isinstance(getattr(host, "base", None), np.ndarray) else host


def _refuse_if_alive(host: Callable[[], Any]) -> None:
    """Raises if the host array has outlived the call. A local total may go without its update."""
    if host() is not None:
        raise Error(
            "a captured function cannot change a host array in place with a device array, as with "
            "`+=`, since that has no values yet. Keep both on the device, or write `a = a + b`."
        )
