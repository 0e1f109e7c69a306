"""What the operators of NumPy's arrays and torch's tensors, and ufuncs, do with our arrays."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._errors import Error
from .._operators import Operators
from .._tape import local, setting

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


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Operators) else value


def call_ufunc(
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


def call_torch(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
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
    if not (local.capturing or (local.tracks_gradients and getattr(ours, "requires_grad", False))):
        return update()
    # The host can carry neither a gradient nor a recording, so the name gets an array that can.
    result = getattr(ours, _REFLECTED[ufunc])(host)
    if local.tape is not None:
        local.tape.before.append(partial(_refuse_if_alive, weakref.ref(_owner(host))))
    else:
        with setting(capturing=False):  # On the CPU a captured function simply runs.
            update()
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
