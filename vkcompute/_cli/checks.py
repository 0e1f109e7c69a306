"""The work of `vkcompute selftest`. Between them, these checks run every shipped kernel."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from .. import nn, ops
from .._array.array import Array, Parameter
from .._array.compute import Compute
from .._array.decoding import attend_to_cache
from .._array.modes import autocast
from .._base.dtypes import HostArray, named_type
from ..optim import LBFGS, SGD, Adafactor, Optimizer, SparseAdam
from ..optim._registry import classes

# A check does the same work on any device, and returns the numbers that came of it.
Check = Callable[[Compute], list[HostArray]]

_SHAPES = ((1, 1), (3, 1), (1, 257), (7, 10_001))
_RECIPE: dict[str, Any] = dict(
    max_grad_norm=50,
    max_tensor_grad_norm=5,
    max_grad_value=0.2,
    grad_scale=2,
    skip_nonfinite=True,
    clear_grad=True,
    ema_decay=0.5,
)


def _train(cls: Any, recipe: bool, compute: Compute) -> list[HostArray]:
    """Plain steps on host arrays, or device arrays with every state and option on."""
    rng = np.random.default_rng(0)
    place: Callable[[HostArray], Any] = compute.array if recipe else np.copy
    params = [
        Parameter(
            place(rng.standard_normal(n, np.float32)), rng.random(n) < 0.9 if recipe else None
        )
        for n in _SHAPES
    ]
    switches: dict[str, Any] = {
        s: 0.5 if s == "momentum" else True for _, s, _ in cls.states if s is not None
    }
    if "eps" in signature(cls).parameters and cls is not Adafactor:
        # Where weight decay all but cancels a gradient, a smaller one would magnify the last bit,
        # in which GPUs that fuse a multiplication and an addition differ from the CPU.
        switches["eps"] = 1e-4
    if "weight_decay" in signature(cls).parameters:
        switches["weight_decay"] = 0.1
    optimizer: Optimizer = cls(
        params, 0.01, device=compute, **(_RECIPE | switches) if recipe else {}
    )
    for step in range(8):
        for p, n in zip(params, _SHAPES, strict=True):
            gradient = rng.standard_normal(n, np.float32)
            p.grad = place(gradient * np.float32(np.nan if recipe and step == 2 else 1))
        optimizer.step()
    arrays = [{"weights": p.data, "gradient": p.grad, **optimizer.state[p]} for p in params]
    return [np.concatenate([np.asarray(a[key]).ravel() for a in arrays]) for key in arrays[0]]


def _sparse(compute: Compute) -> list[HostArray]:
    """On the touched rows alone, and with an average on the whole table."""
    rng, results = np.random.default_rng(0), []
    for ema_decay in (None, 0.5):
        table = nn.Embedding(300, 6, sparse=True).to(compute)
        table.weight.data.write(rng.standard_normal(table.weight.shape))
        optimizer = SparseAdam(table.parameters(), 0.1, eps=1e-4, ema_decay=ema_decay)
        for _ in range(3):
            optimizer.minimize((table(rng.integers(300, size=500)) ** 2).sum())
        results.append(table.weight.numpy())
    return results


def _norms(compute: Compute) -> list[HostArray]:
    gradients: list[Any] = [np.ones(n) for n in (1, 7, 9, 33, 65, 257, 100_003, 3_000_001)]
    gradients += [[value] * 4 for value in (1e-30, 1e20, 3e38)]
    gradients += [[1, value, 1] for value in (np.nan, np.inf, -np.inf)]
    results = []
    for gradient in gradients:
        p = compute.zeros(len(gradient))
        optimizer = SGD([p], lr=1, max_grad_norm=1, skip_nonfinite=True)
        optimizer.step(gradients=[compute.array(gradient, np.float32)])
        results += [p.numpy(), np.array(optimizer.grad_norm), np.array(optimizer.skipped_steps)]
    return results


def _conversions(dtype: Any, compute: Compute) -> list[HostArray]:
    """Returns bits, so that the comparison is exact."""
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(9999) * 10 ** rng.uniform(-9, 6, 9999)).astype(np.float32)
    narrow, wide = compute.zeros(values.shape, dtype), compute.zeros(values.shape)
    compute.learning.sgd_update(narrow, compute.array(values), learning_rate=1)
    compute.learning.sgd_update(wide, narrow, learning_rate=1)
    return [narrow.numpy().view(np.uint16), (wide.numpy() + np.float32(0)).view(np.uint16)]


def _low_precision(state_dtype: str, compute: Compute) -> list[HostArray]:
    """With these numbers the arithmetic is exact, so every rounding must go the same way."""
    rng, p = np.random.default_rng(0), compute.zeros(10_001, np.float16)
    optimizer = SGD([p], lr=2**-13, momentum=0.5, state_dtype=state_dtype)
    for _ in range(3):
        optimizer.step(gradients=[rng.integers(-5000, 5000, p.shape).astype(np.float32)])
    return [
        (p.numpy() + np.float16(0)).view(np.uint16),
        optimizer.state[p]["momentum_buffer"].numpy(),
    ]


def _transfers(compute: Compute) -> list[HostArray]:
    arrays = [compute.zeros(n, np.uint8) for n in (1, 4097, 20_000_003)]
    zeros = [array.numpy() for array in arrays]
    for array in arrays:
        array.write(np.random.default_rng(0).integers(0, 256, array.shape, np.uint8))
    return zeros + [array.numpy() for array in arrays]


def _functions(compute: Compute) -> list[HostArray]:
    x = compute.array(np.random.default_rng(0).standard_normal((37, 301), np.float32))
    functions = (ops.exp, ops.tanh, nn.sigmoid, nn.relu, nn.softmax, nn.log_softmax, ops.erf)
    results = [function(x) for function in functions]
    results += [ops.log(abs(x)), ops.sqrt(abs(x)), x**3, x.T / 3, ops.maximum(x, x[0])]
    results += [ops.cumsum(x, 1), ops.rsqrt(1 + abs(x)), x.var(0), ops.clip(x, -1, 1)]
    results += [x.argmax(1), x.min(0), abs(x).sum(), nn.softmax(ops.where(x < 0, -np.inf, x))]
    return [result.numpy() for result in results]


def _indexing(compute: Compute) -> list[HostArray]:
    rng, results = np.random.default_rng(0), []
    values, positions = rng.standard_normal((5, 301), np.float32), rng.integers(301, size=2000)
    for dtype in ("float32", "float16", "bfloat16"):
        x = compute.array(values).astype(dtype)
        x[1:, 3::2] = x[0, :149]
        x[:, positions[:9]] = 0.5
        results += [x[:, positions], ops.concatenate([x, x[:2]]) * 2, x @ x.T]
    leaf = compute.array(values, requires_grad=True)
    leaf[:, positions].sum().backward()
    return [result.numpy() for result in (*results, leaf.grad)]


def _products(compute: Compute) -> list[HostArray]:
    rng, results = np.random.default_rng(0), []
    for m, k, n in ((5, 5001, 3), (70, 33, 130), (1024, 16, 1024)):
        a, b = (compute.array(rng.standard_normal(s, np.float32)) for s in ((m, k), (n, k)))
        results.append(ops.matmul(a, b.T, b[:, 0]).numpy())
    return results


def _quantized(compute: Compute) -> list[HostArray]:
    rng, results = np.random.default_rng(0), []
    for rows, inputs, outputs in ((1, 70, 33), (72, 128, 68)):
        x = compute.array(rng.standard_normal((rows, inputs), np.float32), requires_grad=True)
        y = nn.LinearNF4(rng.standard_normal((outputs, inputs))).to(compute)(x)
        y.backward(y.detach())
        results += [y.numpy(), x.grad.numpy()]
    return results


def _transformer(compute: Compute) -> list[HostArray]:
    rng = np.random.default_rng(0)
    x = compute.array(rng.standard_normal((2, 33, 32), "f4"), requires_grad=True)
    angles = rng.random((33, 4))
    layer = nn.RMSNorm(32).to(compute)
    q = nn.rope(layer(x).reshape(2, 33, 4, 8).swapaxes(1, 2), np.cos(angles), np.sin(angles))
    y = nn.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True)
    y = nn.swiglu(y.swapaxes(1, 2).reshape(x.shape), x)
    loss = nn.linear_cross_entropy(y, x[0], labels := rng.integers(32, size=(2, 33)))
    loss += nn.cross_entropy(y, labels, weight=rng.random(32), label_smoothing=0.1)
    loss += nn.binary_cross_entropy_with_logits(y, x > 0)
    loss.backward()
    return [np.asarray(z) for z in (loss, x.grad, layer.weight.grad)]  # type: ignore[union-attr]


def _experts(compute: Compute) -> list[HostArray]:
    rng = np.random.default_rng(0)
    x, weights = (
        compute.array(rng.standard_normal(shape, np.float32), requires_grad=True)
        for shape in ((70, 300), (5, 300, 36))
    )

    @compute.capture
    def routed(x: Array) -> Array:  # In a capture, the offsets are checked on the device.
        offsets = (compute.arange(5)[:, None] >= ops.topk(x[:, :5], 1)[1].T).sum(1)
        return ops.grouped_matmul(x, weights, offsets)

    ops.grouped_matmul(x, weights, [1, 1, 40, 67, 70]).backward(routed(x.detach()))
    return [z.numpy() for z in (ops.sort(x), x.grad, weights.grad)]


def _generated_token(compute: Compute) -> list[HostArray]:
    rng = np.random.default_rng(0)
    shapes = [(2, 1, 4, 64), *[(2, 1, 2, 64)] * 2, *[(2, 2, 1100, 64)] * 2, (2, 1, 2, 16)]
    q, k, v, keys, values, rotary = (
        compute.array(rng.standard_normal(shape, np.float32)) for shape in shapes
    )
    spans = compute.array(np.array([[0, 1130], [1125, 1130]], np.int32))
    result = attend_to_cache((q, k, v), (keys, values), rotary, spans, 0.1, 1090, 30.0)
    return [result.numpy(), keys.numpy(), values.numpy()]


def _autocast(compute: Compute) -> list[HostArray]:
    """A gated layer with nf4 weights and LoRA, and a loss that ignores half of its labels."""
    rng = np.random.default_rng(0)
    shapes = (140, 64), (64, 8), (8, 128), (50, 64)
    leaves = [compute.array(rng.standard_normal(s, "f4") / 4, requires_grad=True) for s in shapes]
    x, down, up, table = leaves
    layer = nn.LinearNF4(rng.standard_normal((128, 64)) / 8, packed_scales=True).to(compute)
    norm, labels = nn.RMSNorm(64).to(compute), rng.integers(-50, 50, 140)
    with autocast("float16"):
        both = layer(norm(x, for_products=True), low_rank=(down, up, 0.5))
        y = nn.swiglu(both[:, :64], both[:, 64:])
        loss = nn.linear_cross_entropy(
            y, table, np.where(labels < 0, -100, labels), reduction="sum"
        )
    loss.backward()
    return [loss.numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def _convolutions(compute: Compute) -> list[HostArray]:
    rng = np.random.default_rng(0)
    model = nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, groups=8)),
        *(nn.AvgPool2d(2, 1), nn.Conv2d(8, 8, 2, 2, groups=2), nn.AdaptiveAvgPool2d(2)),
    ).to(compute)
    for p in model.parameters():
        p.data.write(rng.normal(size=p.shape))
    x = compute.array(rng.standard_normal((2, 4, 17, 20), np.float32), requires_grad=True)
    (y := model(x)).backward(rng.standard_normal(y.shape, np.float32))
    gradients = np.concatenate([np.ravel(p.grad) for p in model.parameters()])
    return [y.numpy(), x.grad.numpy(), gradients]


def _batch_norm(compute: Compute) -> list[HostArray]:
    rng, layer = np.random.default_rng(0), nn.BatchNorm1d(5).to(compute)
    x = compute.array(rng.normal(3, 2, (7, 5, 1001)), np.float32, requires_grad=True)
    y = layer(x)
    (y := y + layer.eval()(x)).backward(rng.standard_normal(x.shape, np.float32))
    return [np.asarray(z) for z in (y, x.grad, layer.running_var, layer.parameters()[0].grad)]


def _network(compute: Compute) -> list[HostArray]:
    rng = np.random.default_rng(0)
    hidden = nn.LayerNorm(24), nn.GELU(), nn.Dropout(0.1, seed=0)
    model = nn.Sequential(nn.Embedding(50, 24), *hidden, nn.Linear(24, 50)).to(compute)
    model.load_state_dict({name: rng.normal(size=p.shape) for name, p in model.named_parameters()})
    optimizer = SGD(model.parameters(), lr=0.1, clear_grad=True)

    @compute.capture
    def step(tokens: Any) -> Any:
        loss = nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(rng.integers(50, size=(4, 9))).numpy() for _ in range(4)]
    return [np.array(losses), *model.state_dict().values()]


def all_checks() -> Iterator[tuple[str, Check]]:
    yield "transfers", _transfers
    yield "norms and non-finite values", _norms
    yield "float16", partial(_conversions, np.float16)
    yield "bfloat16", partial(_conversions, named_type("bfloat16").dtype)
    for state_dtype in ("bfloat16", "int8"):
        yield f"{state_dtype} state", partial(_low_precision, state_dtype)
    yield "functions and reductions", _functions
    yield "indexing and 16-bit arrays", _indexing
    yield "matrix products", _products
    yield "4-bit weights", _quantized
    yield "a transformer's operations", _transformer
    yield "sorting and grouped products", _experts
    yield "a generated token's attention", _generated_token
    yield "autocast", _autocast
    yield "convolutions and pooling", _convolutions
    yield "batch norm", _batch_norm
    yield "a captured network", _network
    yield "sparse gradients", _sparse
    for name, cls in classes().items():
        if cls in (LBFGS, SparseAdam):  # The first has no kernel of its own.
            continue
        yield name, partial(_train, cls, False)
        yield f"{name}, all options", partial(_train, cls, True)
