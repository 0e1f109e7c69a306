"""What NumPy's functions compute from an array that has a gradient, which they cannot pass on.

Such a result serves as any NumPy array does. Only a backward pass that reaches it is an error.
"""

from typing import Any, NoReturn

import numpy as np

from .._base.errors import Error
from .._base.nests import leaves_of, map_nest
from .array import Array, Operators
from .autograd import Edge, Node, base_of
from .modes import tracks_gradients

# Their derivative is 0, or they use only the shape.
_CONSTANT = {"ceil", "fix", "floor", "floor_divide", "heaviside", "rint", "round", "sign", "trunc"}
_CONSTANT |= {"around", "empty_like", "full_like", "ones_like", "zeros_like"}


class NumpyResult(np.ndarray[Any, Any]):
    """With no axes it stands for a NumPy scalar, which could not carry the mark."""

    def _plain(self) -> Any:
        return np.asarray(self)[()]

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._plain(), digits)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._plain())

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return marked(result, function, (args, kwargs))

    def _in_place(name: str) -> Any:  # type: ignore[misc]
        """For a scalar, Python falls back on the plain operator, which makes a new one."""
        change = getattr(np.ndarray, name)
        return lambda self, other: change(self, other) if self.ndim else NotImplemented

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(
        _in_place, ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
    )


def _awaits_backward(value: Any) -> bool:
    if type(value) is NumpyResult:
        return True
    if not (isinstance(value, Operators) and value.requires_grad):  # type: ignore[attr-defined]
        return False
    node = (value._node or base_of(value)._node) if isinstance(value, Array) else None
    return not (isinstance(node, Node) and node.edges is None)


def _mark(value: Any) -> Any:
    is_floats = type(value) is np.ndarray or isinstance(value, np.generic)
    return np.asarray(value).view(NumpyResult) if is_floats and value.dtype.kind == "f" else value


def marked(result: Any, function: Any, arguments: Any) -> Any:
    """The result of one of NumPy's functions, marked if it has lost a gradient."""
    if function.__name__ in _CONSTANT or not tracks_gradients():
        return result
    return map_nest(_mark, result) if any(map(_awaits_backward, leaves_of(arguments))) else result


def _refuse(gradient: Array) -> NoReturn:
    raise Error(
        "a gradient cannot pass through a NumPy function, which works on the host. Use the "
        "function of vkcompute.ops or, if no gradient is meant to pass, give NumPy x.detach()."
    )


def without_path_back(array: Array) -> Array:
    """Makes the upload of a NumpyResult raise if a backward pass reaches it."""
    if array.dtype.kind == "f" and tracks_gradients():
        array._node = Node([Edge(Node([]), array.shape, _refuse, [])])
    return array
