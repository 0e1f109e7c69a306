"""BatchNorm and GroupNorm, which have a scale and a shift for each channel, on the second axis."""

from math import prod
from typing import Any

import numpy as np

from .._array.arithmetic import ADD, MULTIPLY, MULTIPLY_ADD
from .._array.array import Array, Parameter, backend_of, tensor_of, wrap
from .._array.autograd import record, record_jointly, unchanged
from .._array.in_place import assign
from .._array.modes import mode
from .._array.operands import (
    activation_type,
    apply,
    arrays,
    as_floats,
    as_row_major,
    converted,
    float_type,
    is_integer,
    run,
    type_of,
)
from .._base.checks import count, flag, non_negative, up_to_one
from .._base.dtypes import FLOAT32
from .._base.interrupts import held
from .._base.tensor import empty
from .._kernels.batch_norm import BatchNorm, BatchNormGradient
from .._kernels.elementwise import Elementwise
from ._layers import on_cpu, with_parameter
from ._module import Module
from ._normalizing import normalized


def _checked(x: Any, **per_channel: Any) -> list[Any]:
    """x and the others as arrays on one device. The others may be None."""
    given = {name: value for name, value in per_channel.items() if value is not None}
    x, *placed = arrays(x, *given.values())
    if x.ndim < 2:
        raise ValueError(f"the input needs the shape (batch, channels, ...), not {x.shape}")
    for name, array in zip(given, placed, strict=True):
        if array.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} has shape {array.shape}, and the input, of shape {x.shape}, has "
                f"{x.shape[1]} channels"
            )
        given[name] = array
    return [x, *map(given.get, per_channel)]


def _scaled(x: Array, weight: Array | None, bias: Array | None) -> Array:
    """Of an x with three axes."""
    if weight is None or bias is None:
        x = x if weight is None else x * weight[:, None]
        return x if bias is None else x + bias[:, None]
    weight, bias = weight[:, None], bias[:, None]
    return record(
        apply(MULTIPLY_ADD, x, weight, bias),
        (x, lambda g, weight: apply(MULTIPLY, g, weight), weight),
        (weight, lambda g, x: apply(MULTIPLY, g, x, over=(0, 2)), x),
        (bias, unchanged),
    )


def group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Array:
    """As torch's. The weight and the bias may be None."""
    x, weight, bias = _checked(x, weight=weight, bias=bias)
    (batch, channels), size = x.shape[:2], prod(x.shape[2:])
    if channels % (groups := count("num_groups", groups, least=1)):
        raise ValueError(f"{channels} channels cannot be divided into {groups} groups")
    rows = x.reshape(batch, groups, channels // groups * size)
    y = normalized(rows, 1, None, None, non_negative("eps", eps), centres=True)
    return _scaled(y.reshape(batch, channels, size), weight, bias).reshape(x.shape)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float | Array,
    eps: float,
) -> Array:
    """As torch's. In training it moves the running statistics, if they are given, in place."""
    running = dict(running_mean=running_mean, running_var=running_var)
    x, weight, bias, *statistics = _checked(x, weight=weight, bias=bias, **running)
    training, eps = flag("training", training), non_negative("eps", eps)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("give both running_mean and running_var, or in training neither")
    values = x.reshape(*x.shape[:2], prod(x.shape[2:]))
    size = len(values) * values.shape[2]
    if training and size == 1:
        raise ValueError(
            f"training needs more than one value for each channel, not an input of shape {x.shape}"
        )
    if training and running_mean is not None:
        if not isinstance(momentum, Array):
            momentum = up_to_one("momentum", momentum)
        for name, array in running.items():
            array = array.data if isinstance(array, Parameter) else array
            if not isinstance(array, Array) or is_integer(array):
                raise TypeError(f"{name} changes in place, so it must be a device array of floats")
    if not x.size:
        return _scaled(values * 1.0, weight, bias).reshape(x.shape)

    return _normalized_channels(
        values, weight, bias, statistics, BatchNorm(training, eps), momentum
    ).reshape(x.shape)


def _normalized_channels(
    x: Array, weight: Any, bias: Any, running: list[Any], op: BatchNorm, momentum: float | Array
) -> Array:
    backend, shape, type_ = backend_of(x), x.shape, activation_type(x)
    y, statistics = empty(backend, shape, float_type(x)), empty(backend, (shape[1], 2))
    inputs = [z if z is None else as_floats(z.detach()) for z in (x, weight, bias)]
    inputs[1:] = [z if z is None else z[:, None] for z in inputs[1:]]
    running = [z.detach() for z in running if z is not None]
    own = [as_row_major(z, FLOAT32) for z in running]
    if op.training and isinstance(momentum, Array):
        own, op = [converted(z) for z in own], op._replace(momentum=1.0)
    elif op.training and running:
        op = op._replace(momentum=float(momentum))
    given, written = [z if z is None else tensor_of(z) for z in inputs], [*map(tensor_of, own)]
    if not op.training:
        given, written = given + written, []
    with held:
        for tensor in written:
            if mode.checkpoint is not None:
                mode.checkpoint.note_write(tensor)
            tensor.storage.changed()
        backend.launch(op, [y, statistics, *written], given)
        for old, new in zip(running, own, strict=True) if op.training else ():
            if new is not old:
                old[...] = old + momentum * (new - old) if isinstance(momentum, Array) else new

    def pull_back(g: Array, _: object, *saved: Any) -> list[Array]:
        outputs = [empty(backend, shape, type_), *[empty(backend, shape[1:2]) for _ in range(2)]]
        given = [z if z is None else tensor_of(z) for z in (*saved[:2], g, saved[2])]
        backend.launch(BatchNormGradient(op.training), outputs, given)
        return [wrap(outputs[i]) for i in (0, 2, 1)]

    return record_jointly(wrap(y), (x, weight, bias), pull_back, *inputs[:2], wrap(statistics))


class _ChannelNorm(Module):
    def __init__(self, channels: int, eps: float, affine: bool, bias: bool) -> None:
        self.eps, self.affine = non_negative("eps", eps), flag("affine", affine)
        has_bias = flag("bias", bias) and self.affine
        self.weight = Parameter(on_cpu(np.ones(channels))) if self.affine else None
        self.bias = Parameter(on_cpu(np.zeros(channels))) if has_bias else None

    def _input(self, x: Any, channels: int, own: Any) -> Array:
        """`own` is one of its arrays, or None."""
        array = arrays(x)[0] if own is None else with_parameter(x, own)[0]
        if array.shape[1:2] != (channels,):
            raise ValueError(f"{self} got an input of shape {array.shape}")
        return array


class GroupNorm(_ChannelNorm):
    """Gives each group of channels in each example a mean of 0 and a variance of 1.

    Then each channel gets a learnt scale and shift.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = count("num_groups", num_groups, least=1)
        self.num_channels = count("num_channels", num_channels, least=1)
        if self.num_channels % self.num_groups:
            raise ValueError(f"{num_channels} channels cannot be divided into {num_groups} groups")
        super().__init__(self.num_channels, eps, affine, bias)

    def forward(self, x: Any) -> Array:
        x = self._input(x, self.num_channels, self.weight)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def _arguments(self) -> str:
        return f"{self.num_groups}, {self.num_channels}"


class _BatchNorm(_ChannelNorm):
    _ranks: tuple[int, ...]
    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = channels = count("num_features", num_features, least=1)
        self.momentum = None if momentum is None else up_to_one("momentum", momentum)
        self.track_running_stats = tracks = flag("track_running_stats", track_running_stats)
        super().__init__(channels, eps, affine, bias)
        self.register_buffer("running_mean", np.zeros(channels) if tracks else None)
        self.register_buffer("running_var", np.ones(channels) if tracks else None)
        self.register_buffer("num_batches_tracked", np.zeros((), np.int64) if tracks else None)

    def forward(self, x: Any) -> Array:
        running = self.running_mean, self.running_var
        x = self._input(x, self.num_features, running[0] if self.weight is None else self.weight)
        if x.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{self} needs an input with {ranks} axes, not of shape {x.shape}")
        others = self.weight, self.bias
        if not self.training and running[0] is not None:
            return batch_norm(x, *running, *others, False, 0.0, self.eps)
        if not self.track_running_stats or self.num_batches_tracked is None:
            return batch_norm(x, None, None, *others, True, 0.0, self.eps)
        batches = _plus_one(arrays(x, self.num_batches_tracked)[1])
        momentum = 1 / batches if self.momentum is None else self.momentum
        with held:
            y = batch_norm(x, *running, *others, True, momentum, self.eps)
            assign(self.num_batches_tracked, ..., batches)
        return y

    def _arguments(self) -> str:
        return str(self.num_features)


def _plus_one(number: Array) -> Array:
    """`number + 1` would wait for the device, to see that an int64 has not left int32's range."""
    result = empty(backend_of(number), (), type_of(number))
    run(Elementwise(ADD, integers=True), result, number, 1)
    return wrap(result)


class BatchNorm1d(_BatchNorm):
    """Standardizes each channel of a (batch, channels[, length]) input, then scales and shifts it.

    In training it uses the batch's statistics, and after `eval()` their running averages.
    """

    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    """As `BatchNorm1d`, for an input of shape (batch, channels, height, width)."""

    _ranks = (4,)
