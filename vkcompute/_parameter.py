"""The simplest thing that an optimizer can train."""

from typing import Any

import numpy as np

from ._backend import Shape
from ._dtypes import HostArray
from ._operators import Operators
from ._tape import local


class Parameter(Operators):
    """Weights and their gradient. `data` is a NumPy or device array, and is not copied.

    It works in operations like an array, and `backward()` adds to its `grad` unless
    `requires_grad` is off.

    Entries where `mask` is 0 are frozen. An optimizer copies the mask when it takes the
    parameter; to change it after that, use `Optimizer.set_mask`.
    """

    _mask: Any = None
    requires_grad = True

    def __init__(self, data: Any, mask: Any = None, *, requires_grad: bool = True) -> None:
        self._data = data
        self.requires_grad = requires_grad
        self._grad = None
        self._mask = mask

    @property
    def data(self) -> Any:
        if local.tape is not None:
            local.tape.watch(self, "_data")
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        self._data = value

    @property
    def mask(self) -> Any:
        return self._mask

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.data, dtype) if copy else np.asarray(self.data, dtype)

    def __repr__(self) -> str:
        return f"Parameter({self.data!r})"
