"""Thinc's dicts of NumPy arrays, over state that stays on the device."""

from collections.abc import Iterator, MutableMapping
from math import prod
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.compute import Compute
from .._base.dtypes import HostArray
from .._base.tensor import Shape
from .._update.operands import operand_of


class StateByKey(MutableMapping[Any, HostArray]):
    """Reading gives a copy. Thinc keeps its moments flat, and its averages in shape."""

    def __init__(self, compute: Compute, flat: bool) -> None:
        self._compute, self._flat = compute, flat
        self._arrays: dict[Any, Array] = {}

    def operand(self, key: Any, shape: Shape) -> Any:
        """Zeros, if the key is new."""
        array = self._arrays.get(key)
        if array is None:
            array = self._arrays[key] = self._compute.zeros(shape)
        elif array.shape != shape:
            if array.size != prod(shape):
                raise ValueError(f"{key} has weights of shape {shape}, and state of {array.shape}")
            array = self._arrays[key] = array.reshape(shape)
        return operand_of(array)

    def __getitem__(self, key: Any) -> HostArray:
        values = self._arrays[key].numpy()
        # An edit of the copy would be lost. Averages stay writable, since layers get them.
        values.flags.writeable = not self._flat
        return values.reshape(-1) if self._flat else values

    def __setitem__(self, key: Any, values: HostArray) -> None:
        self._arrays[key] = self._compute.array(values, np.float32)

    def copy(self) -> dict[Any, HostArray]:
        return dict(self)

    def __delitem__(self, key: Any) -> None:
        del self._arrays[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._arrays

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
