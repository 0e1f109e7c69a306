"""Stand-ins for host arrays, in memory that both the host and the shaders can reach.

A shader reads and writes each element once, so on a discrete card it crosses the bus no more often
than a copy to the card's own memory would, and takes none of that memory.
"""

import numpy as np

from .._dtypes import FLOAT32, DType, HostArray, shader_format
from .pools import Storage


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
            for part, span in storage.pieces()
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
