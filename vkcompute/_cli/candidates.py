"""Work that reaches each choice of kernels: small for the selftest, and large for tuning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from .. import nn, ops
from .._array.array import Array
from .._array.compute import Compute, backend_behind
from .._array.modes import autocast
from .._base.dtypes import HostArray, widened
from .._base.errors import Error
from .._engine.vulkan import VulkanBackend
from .._kernels import attention, matmul
from .._kernels.tuning import Choice
from .._kernels.update.tables import LOADS, UPDATE
from ..optim import LAMB, Adafactor, AdamW
from .checks import Check

# It makes its arrays, and returns a function that does the work on them. The number is a size:
# 0 for a check, 1 to time a software driver, and 2 to time a GPU.
Workload = Callable[[Compute, int], Callable[[], list[Array]]]


def _random(compute: Compute, *shape: int, dtype: Any = np.float32) -> Array:
    """Exact in 16 bits, so that no result depends on how autocast rounds."""
    values = np.random.default_rng(shape).integers(-64, 65, shape, np.int8) / np.float32(64)
    return compute.array(values, dtype)


def _products(shapes: list[tuple[int, int, int]], dtype: Any = np.float32) -> Workload:
    def prepare(compute: Compute, size: int) -> Callable[[], list[Array]]:
        m, k, n = shapes[size]
        x, w, bias = (_random(compute, *shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
        # The layouts of a linear layer's three products.
        others = (_random(compute, k, m, dtype=dtype).T, _random(compute, k, n, dtype=dtype))
        pairs = [(x, w.T), others, (x, others[1])][: 3 if size else 2]
        return lambda: [ops.matmul(a, b, bias) for a, b in pairs]

    return prepare


def _one_token_of_nf4(compute: Compute, size: int) -> Callable[[], list[Array]]:
    k, n = [(328, 70), (768, 2048), (2048, 8192)][size]
    weight, x = np.random.default_rng(0).standard_normal((n, k), np.float32), _random(compute, 1, k)
    layers = [nn.LinearNF4(weight, packed_scales=packs).to(compute) for packs in (False, True)]
    return lambda: [layer(x) for layer in layers]


def _attention(dtype: str) -> Workload:
    def prepare(compute: Compute, size: int) -> Callable[[], list[Array]]:
        batch, heads, length = [(1, 2, 70), (1, 4, 256), (4, 12, 1024)][size]
        x = _random(compute, 3, batch, heads, length, 64, dtype=dtype)

        def attend() -> list[Array]:
            inputs = [x[i].detach() for i in range(3)]
            for own in inputs:
                own.requires_grad = True
            q, k, v = inputs
            with nullcontext() if dtype == "float32" else autocast(dtype):
                result = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
            result.backward(x[0])
            return [result, *(own.grad for own in inputs)]

        return attend

    return prepare


def _update(compute: Compute, size: int) -> Callable[[], list[Array]]:
    sizes = [[3, 70_001], [2**21] + [768] * 20, [2**23] * 3 + [2**19] * 20 + [768] * 50][size]
    weights, gradients = ([_random(compute, n) for n in sizes] for _ in range(2))
    optimizer = AdamW(weights, max_grad_norm=1.0)

    def step() -> list[Array]:
        optimizer.step(gradients=gradients)
        return weights

    return step


def _loads(compute: Compute, size: int) -> Callable[[], list[Array]]:
    if size:
        return _update(compute, size)
    weights, gradient = [_random(compute, 301, 444) for _ in range(3)], _random(compute, 301, 444)
    pairs = zip((AdamW, LAMB, Adafactor), weights, strict=True)
    optimizers = [cls([own], max_grad_norm=1.0) for cls, own in pairs]

    def step() -> list[Array]:
        for optimizer in optimizers:
            optimizer.step(gradients=[gradient])
        return weights

    return step


_IN_16_BITS = [(132, 72, 140), (256, 256, 256), (4096, 768, 3072)]
_NARROW = [(133, 70, 18), (512, 768, 16), (4096, 2048, 16)]
WORKLOADS: dict[Choice[Any], Workload] = {
    matmul.LARGE: _products([(1030, 8, 1028), (256, 512, 768), (4096, 768, 3072)]),
    matmul.SMALL: _products([(3, 70, 66), (4, 512, 768), (256, 384, 512)]),
    matmul.SHORT: _products([(13, 70, 66), (16, 512, 768), (16, 2048, 8192)]),
    matmul.NARROW: _products(_NARROW),
    matmul.FEW: _products([(1, 300, 70), (1, 768, 2048), (1, 2048, 8192)]),
    matmul.ONE_ROW: _products([(1, 304, 70), (1, 768, 2048), (1, 2048, 8192)]),
    matmul.FEW_OF_NF4: _one_token_of_nf4,
    **{choice: _products(_IN_16_BITS, dtype) for dtype, choice in matmul.IN_16_BITS.items()},
    **{choice: _products(_NARROW, dtype) for dtype, choice in matmul.NARROW_IN_16_BITS.items()},
    attention.ATTENTION: _attention("float32"),
    **{choice: _attention(dtype) for dtype, choice in attention.IN_16_BITS.items()},
    UPDATE: _update,
    LOADS: _loads,
}


@contextmanager
def using(backend: VulkanBackend, choice: Choice[Any], name: str) -> Iterator[None]:
    before = backend.tuning.winners
    backend.retune(before | {choice.name: name})
    try:
        yield
    finally:
        backend.retune(before)


def _check(choice: Choice[Any], name: str, compute: Compute) -> list[HostArray]:
    def results() -> list[HostArray]:
        return [widened(x.numpy()) for x in WORKLOADS[choice](compute, 0)()]

    if not isinstance(backend := backend_behind(compute), VulkanBackend):
        return results()
    if not backend.usable(choice)[name]:
        raise Error("it gave wrong results on its first use, and is never used on this device")
    with using(backend, choice, name):
        return results()


def candidate_checks(backend: VulkanBackend) -> Iterator[tuple[str, Check]]:
    for choice in WORKLOADS:
        for name in backend.tuning.candidates(choice):
            yield f"{choice.name}: {name}", partial(_check, choice, name)
