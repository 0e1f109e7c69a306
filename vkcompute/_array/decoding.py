"""The fused attention of a generated token, which `lm` needs and nothing else can use."""

from .._base.dtypes import FLOAT32, INT32
from .._base.tensor import empty
from .._kernels.attention_cached import AttendToCache
from .array import Array, backend_of, tensor_of, wrap
from .operands import as_row_major, converted, type_of


def attend_to_cache(
    new: tuple[Array, Array | None, Array | None],
    caches: tuple[Array, Array],
    rotary: Array | None,
    spans: Array,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Array:
    """`new` is (q, k, v). `AttendToCache` describes them all. The result has no gradient."""
    inputs = [x if x is None or type_of(x) is FLOAT32 else converted(x, FLOAT32) for x in new]
    inputs += None if rotary is None else as_row_major(rotary, FLOAT32), as_row_major(spans, INT32)
    backend, capacity, shape = backend_of(spans), caches[0].shape[2], new[0].shape
    outputs = [empty(backend, (shape[0], 1, shape[2] * shape[3])), *map(tensor_of, caches)]
    op = AttendToCache(scale, min(window or capacity, capacity), softcap)
    backend.launch(op, outputs, [None if x is None else tensor_of(x) for x in inputs])
    for cache in outputs[1:]:
        cache.storage.changed()
    return wrap(outputs[0])
