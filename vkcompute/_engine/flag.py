"""The flag that a replay sets on the device, if an index that it has computed is out of range."""

from functools import cached_property
from typing import Any

import numpy as np

from .._base.dtypes import INT32
from .._base.tensor import Tensor
from .._kernels.value_check import FlagIfWrong, ValueCheck
from .._vulkan.transfers import as_bytes


class Flag:
    """As with CUDA's device-side asserts, the error comes when the host next waits anyway."""

    def __init__(self, backend: Any) -> None:
        self._backend, self.may_be_set = backend, False
        self._numbers: dict[ValueCheck, int] = {}

    @cached_property
    def _words(self) -> Tensor:
        words: Tensor = self._backend.allocate([((3,), INT32)], for_reading=True)[0]
        self._backend.write(words, np.zeros(3, np.int32))
        return words

    def set_if_wrong(self, values: Tensor, check: ValueCheck) -> None:
        """Adds the check to the trace."""
        op = FlagIfWrong(check, self._numbers.setdefault(check, len(self._numbers) + 1))
        values = values if values.layout.contiguous else self._backend.copy(values)
        self._backend.launch(op, [self._words], [values])

    def raise_if_set(self) -> None:
        """Call under the lock. It clears the flag."""
        words, transfers, memory = np.empty(3, np.int32), self._backend.transfers, self._words
        transfers.read(memory.storage.memory, as_bytes(words), 0)
        self.may_be_set = False
        if words[0]:
            transfers.write(memory.storage.memory, as_bytes(np.zeros_like(words)))
            error = [*self._numbers][words[0] - 1].failure(int(words[1:].copy().view("<i8")[0]))
            raise type(error)(f"{error}. An earlier call of a captured function computed it.")
