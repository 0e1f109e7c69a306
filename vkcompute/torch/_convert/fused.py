"""One of our differentiable functions as one node of torch's autograd."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..._array.array import Array, Parameter, backend_of
from ..._array.autograd import Saved
from ..._array.backward import PullBack
from ..._array.modes import Checkpointed, NoGrad, in_mode, mode
from ..._base.errors import Error
from .._tensors import map_tensors, plainly, tensors_in
from .elementwise import NARROW_FLOATS
from .tensor import Memory, array_of, from_array, over, to_device


class Keeper(Checkpointed):
    """In the place of our checkpoint, it collects what is saved, and asks the call for random keys.

    So torch's checkpointing frees our values, and draws the same numbers again.
    """

    def __init__(self, call: Any) -> None:
        self.outer, self._call, self.values = mode.checkpoint, call, list[Any]()

    def save(self, tensor: Any) -> Any:
        unpack = partial(self.values.__getitem__, len(self.values))
        self.values.append(tensor)
        return SimpleNamespace(is_intact=lambda: True, unpack=unpack)

    def remembered(self, draw: Callable[[], Any]) -> Any:
        return self._call.random_key(partial(super().remembered, draw))


def _computed(keeper: Keeper, function: Any, arguments: Any, leaves: Any) -> tuple[Any, Array]:
    """The results as tensors, and the first as an array. Any others are indices."""

    def with_history(x: Any) -> Array:
        array = array_of(x)
        if id(x) in leaves:  # What stands for weights gets a float32 gradient.
            array._node = leaves[id(x)]
            array._base_node = None if x.dtype in NARROW_FLOATS else Parameter
        return array

    dtype = next(x.dtype for x in tensors_in(arguments) if x.dtype.is_floating_point)
    narrow = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    args, kwargs = map_tensors(with_history, arguments)
    modes = dict(no_grad=NoGrad() if leaves else mode.no_grad, checkpoint=keeper)
    rounding = NARROW_FLOATS.get(narrow or dtype)
    results = in_mode(partial(function, *args, **kwargs), autocast=rounding, **modes)
    first, *indices = results if isinstance(results, tuple) else [results]
    y = from_array(first, getattr(torch, first.dtype.name) if narrow else dtype)
    return (y, *[from_array(x, torch.int64) for x in indices]) if indices else y, first


class FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keeper: Keeper, function: Any, arguments: Any, *wanted: Any) -> Any:
        leaves = {id(x): dict(dtype=x.dtype, sparse=x.memory.is_sparse) for x in wanted}
        results, first = _computed(keeper, function, arguments, leaves)
        ctx.pull_back, ctx.backend = PullBack(first), backend_of(first)
        ctx.leaves, ctx.values = [*leaves.values()], keeper.values
        saved = [(Memory(ctx.backend, x.size, Saved(x)), x.shape) for x in ctx.values]
        ctx.save_for_backward(*[over(memory, torch.float32, shape) for memory, shape in saved])
        ctx.values.clear()
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Any, *_: object) -> Any:
        if torch.is_grad_enabled():
            raise Error("vkcompute's layers have no second derivative, which create_graph asks for")
        tensors = [to_device(ctx.backend, x) for x in (gradient, *ctx.saved_tensors)]
        first, *ctx.values[:] = map(plainly(array_of), tensors)
        with mode.no_grad:
            found = in_mode(partial(ctx.pull_back, first), autocast=None)
        ctx.values.clear()
        terms = [from_array(found[id(x)], **x) if id(x) in found else None for x in ctx.leaves]
        return None, None, None, *terms


def fused(call: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    wanted = {id(x): x for x in tensors_in((args, kwargs)) if x.requires_grad}
    if wanted and torch.is_grad_enabled():
        return FusedLayer.apply(Keeper(call), function, (args, kwargs), *wanted.values())
    return _computed(Keeper(call), function, (args, kwargs), {})[0]
