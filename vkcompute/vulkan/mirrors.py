"""Stand-ins for host arrays, in memory that both the host and the shaders can reach.

A shader reads and writes each element once, so on a discrete card it crosses the bus no more often
than a copy to the card's own memory would, and takes none of that memory.
"""

from typing import TYPE_CHECKING

import numpy as np

from .._backend import GRADIENTS, Operands
from .._dtypes import FLOAT32, DType, HostArray, shader_format
from .pools import Storage
from .transfers import joined

if TYPE_CHECKING:
    from .backend import VulkanBackend


def mirror_dtype(dtype: DType) -> DType:
    if shader_format(dtype) is not None:
        return dtype
    native = dtype.newbyteorder("=")
    return FLOAT32 if shader_format(native) is None else native


class Mirror:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._parts = [
            span.bytes()[: part.stop - part.start].view(storage.dtype)
            for part, span in storage.pieces(0, storage.nbytes)
        ]
        self._whole = self._parts[0].reshape(storage.shape) if len(self._parts) == 1 else None

    def load(self, array: HostArray) -> None:
        if self._whole is not None:
            self._whole[...] = array
            return
        flat, start = array.reshape(-1), 0
        for part in self._parts:
            part[...] = flat[start : start + part.size]
            start += part.size

    def store(self, array: HostArray) -> None:
        if self._whole is not None:
            array[...] = self._whole
        elif not array.flags.c_contiguous:
            array[...] = np.concatenate(self._parts).reshape(array.shape)
        elif array.size:
            np.concatenate(self._parts, out=array.reshape(-1))


class Mirrors:
    """A mirror for each host array among an update's operands."""

    def __init__(self, backend: "VulkanBackend", operands: Operands) -> None:
        self._transfers = backend.transfers
        self.places = [
            (column, tensor)
            for tensor, memories in enumerate(zip(*operands, strict=True))
            for column, memory in enumerate(memories)
            if isinstance(memory, np.ndarray)
        ]
        arrays = [operands[column][tensor] for column, tensor in self.places]
        pools = backend.pools
        storages = pools.allocate(pools.mirrors, [(a.shape, mirror_dtype(a.dtype)) for a in arrays])
        self._inputs = [(*at, Mirror(s)) for at, s in zip(self.places, storages, strict=True)]
        self.results = [entry for entry in self._inputs if entry[0] != GRADIENTS]
        self._spans = joined(span for storage in storages for span in storage.spans)
        self._bytes_up = sum(storage.nbytes for storage in storages)
        self._bytes_down = sum(mirror.storage.nbytes for _, _, mirror in self.results)

    def in_place_of_arrays(self, operands: Operands) -> Operands:
        columns = [list(column) for column in operands]
        for column, tensor, mirror in self._inputs:
            columns[column][tensor] = mirror.storage
        return columns

    def load(self, operands: Operands) -> None:
        with np.errstate(all="ignore"):
            for column, tensor, mirror in self._inputs:
                mirror.load(operands[column][tensor])
        for block, offset, size in self._spans:
            block.flush(offset, size)
        self._transfers.bytes_uploaded += self._bytes_up

    def store(self, operands: Operands) -> None:
        for block, offset, size in self._spans:
            block.invalidate(offset, size)
        for column, tensor, mirror in self.results:
            mirror.store(operands[column][tensor])
        self._transfers.bytes_downloaded += self._bytes_down
