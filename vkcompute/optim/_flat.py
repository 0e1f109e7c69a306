"""All of an optimizer's parameters as one vector: a device array, or on the CPU a NumPy array."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .._array.arithmetic import MULTIPLY, MULTIPLY_ADD, where
from .._array.array import Array, tensor_of, wrap
from .._array.operands import apply, store
from .._base.dtypes import FLOAT32, DType, maths_dtype
from .._base.tensor import Tensor, dense, empty
from .._engine.backend import Backend
from .._engine.cpu import CPU
from ..learning._operands import operand_of

Vector = Any


def dot(a: Vector, b: Vector) -> Any:
    """It stays on the device."""
    return apply(MULTIPLY, a, b, over=[0]) if isinstance(a, Array) else np.vdot(a, b)


def plus(a: Vector, factor: Any, b: Vector) -> Vector:
    with np.errstate(all="ignore"):
        return apply(MULTIPLY_ADD, b, factor, a) if isinstance(a, Array) else a + factor * b


def largest(a: Vector) -> float:
    """Of the magnitudes."""
    return float(abs(a).max()) if a.size else 0.0


def vector_dtype(weights: Sequence[Any]) -> DType:
    return max((maths_dtype(x.dtype) for x in weights), key=lambda dtype: dtype.itemsize)


class Flat:
    """Its tensors are operands of an update: `Tensor`s on Vulkan, or NumPy arrays."""

    def __init__(self, backend: Backend, weights: Sequence[Any]) -> None:
        self._backend, self.dtype = backend, vector_dtype(weights)
        ends = [*accumulate((x.size for x in weights), initial=0)]
        self.size, self._places = ends[-1], [slice(*pair) for pair in pairwise(ends)]

    def joined(self, tensors: Sequence[Any], absent: float = 0.0) -> Vector:
        """`absent` fills the place of a tensor that is None."""
        backend, pairs = self._backend, zip(tensors, self._places, strict=True)
        if Tensor not in map(type, tensors):
            values = np.empty(self.size, self.dtype)
            for x, place in pairs:
                values[place].reshape(-1 if x is None else x.shape)[...] = (
                    absent if x is None else x
                )
            return values if backend is CPU else wrap(backend.upload(values))
        vector = empty(backend, (self.size,))
        for x, place in pairs:
            x = backend.upload(x, FLOAT32) if isinstance(x, np.ndarray) else x
            shape = (place.stop - place.start,) if x is None else x.shape
            store(vector.at(dense(shape, FLOAT32, place.start)), absent if x is None else wrap(x))
        return wrap(vector)

    def write(self, vector: Vector, tensors: Sequence[Any]) -> None:
        values = np.asarray(vector) if np.ndarray in map(type, tensors) else None
        for x, place in zip(tensors, self._places, strict=True):
            if type(x) is Tensor:
                store(x, wrap(tensor_of(vector).at(dense(x.shape, FLOAT32, place.start))))
            elif values is not None:
                x[...] = values[place].reshape(x.shape)

    def where(self, mask: Vector, a: Vector, b: Any) -> Vector:
        return (np.where if self._backend is CPU else where)(mask, a, b)

    def stored(self, vector: Vector) -> Array:
        """As a state, with no copy."""
        if self._backend is CPU:
            return wrap(CPU.wrap(vector))
        return vector if isinstance(vector, Array) else wrap(self._backend.upload(vector))

    def loaded(self, state: Any) -> Vector:
        return operand_of(state) if self._backend is CPU else state
