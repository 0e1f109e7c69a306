"""Where each of torch's operations runs, once torch's autograd has seen it.

A view is only new strides. A write is a new value that takes the old one's place. A new value comes
from the host if it is a small constant, else from the table, or else from a decomposition.
"""

import re
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from ..._array.array import Array, tensor_of
from ..._array.modes import in_mode
from ..._array.shapes import reshaped
from ..._array.sparse import summed
from ..._base.errors import Error, warn_once
from .._tensors import has_foreign_memory, is_dense, map_tensors, plainly, tensors_in
from . import tensor
from .elementwise import as_type
from .formulas import FORMULAS, aten
from .fused import Keeper
from .table import FACTORIES, TABLE
from .tensor import DeviceTensor, has_rows, is_constant, is_small

_HOST = torch.device("cpu")
_FLOAT32_MIN, _FLOAT64_MIN = torch.finfo(torch.float32).min, torch.finfo(torch.float64).min
_IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator")
# These run on the host, since Python needs their results, or those results' sizes.
_READS = re.compile(r"_local_scalar_dense|nonzero|bincount|repeat_interleave|_?unique.*")
# torch's C++ kernels that only call other operations. The rest may read memory, and ours have none.
_SAFE_KERNELS = re.compile(r"_foreach_.*|(?!index).*_copy|.*_scatter.*|allclose|_is_.*_true")


class Unsupported(Error):
    """An operation that has no form on the device."""


@cache
def route(func: Any) -> Any:
    """How this overload runs, as a function of the call and its arguments."""
    name = func.overloadpacket.__name__
    if func._can_decompose():  # Under inference_mode, and within decompositions, it comes whole.
        return lambda call, args, kwargs: call.with_factories(func.decompose, *args, **kwargs)
    if name == "lift_fresh":
        return _lift
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return partial(_view, func)
    outs = [x.name for x in func._schema.arguments if x.is_out]
    if outs or (name.endswith("_") and func._schema.is_mutable):
        functional = "normal_functional" if name == "normal_" else name if outs else name[:-1]
        return partial(_write, func, _same_overload(func, getattr(aten, functional, None)), outs)
    if name.endswith("_like") or name.startswith("new_"):
        return partial(_make_like, func, name.removesuffix("_like").removeprefix("new_"))
    has_dim = any(x.name == "dim" for x in func._schema.arguments)
    return partial(_compute, func, name if func.namespace == "aten" else str(func), has_dim)


def _lift(call: Any, args: Any, _: object) -> Any:
    """As `torch.tensor` and `from_numpy` end."""
    is_shared = has_foreign_memory(args[0])
    return tensor.constant(call.backend, args[0]) if is_shared else call.place_tensor(args[0])


def _view(func: Any, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.__name__.startswith(("resize_", "set_")) and tensors_in(args, DeviceTensor):
        _refuse(call, func)
    if not isinstance(x := args[0], DeviceTensor):
        return func(*args, **kwargs)
    try:
        views = plainly(func)(*args, **kwargs)  # Without its elements, torch works out the strides.
    except RuntimeError:
        if func is not aten.view.default or x.is_contiguous():
            raise
        copy: Any = x.contiguous()  # Our layers' strides are not always torch's.
        copy.memory.stands_for_a_view = True
        return copy.view(args[1])
    if any(z.dtype != x.dtype or z.is_conj() or z.is_neg() for z in tensors_in(views)):
        return _on_host(call, func, args, kwargs) if is_constant(x) else _refuse(call, func)

    def on_its_memory(z: torch.Tensor) -> Any:
        form = z.shape, z.stride(), z.storage_offset()
        return z if z is x else tensor.over(x.memory, x.dtype, *form)

    with torch._C._InferenceMode(x.is_inference()):
        return map_tensors(on_its_memory, views)


def _same_overload(func: Any, packet: Any) -> Any:
    """The overload in `packet` with `func`'s arguments. torch might take tensors for numbers."""
    wanted = [str(x.type) for x in func._schema.arguments if not x.is_out]
    for overload in [getattr(packet, name) for name in packet.overloads()] if packet else ():
        if [str(x.type) for x in overload._schema.arguments] == wanted:
            return overload
    return packet


def _write(func: Any, compute: Any, outs: list[str], call: Any, args: Any, kwargs: Any) -> Any:
    targets = tuple(map(kwargs.pop, outs)) or args[:1]
    # The other operation may lack a default that this one has.
    args += tuple(x.default_value for x in func._schema.arguments[len(args) :] if not x.kwarg_only)
    results = call.with_factories(compute or _refuse(call, func), *args, **kwargs)
    for x, new in zip(tensors_in(targets), tensors_in(results), strict=True):
        if outs and not x.numel() and isinstance(x, DeviceTensor):
            tensor.set_data(x, new.to(x.dtype, copy=True))
        elif new.shape != x.shape or not torch.can_cast(new.dtype, x.dtype):
            raise RuntimeError(f"{func} cannot write a result of {new.dtype}{[*new.shape]} here")
        elif not isinstance(x, DeviceTensor):
            plainly(torch.Tensor.copy_)(x, call.read(new))
        elif has_foreign_memory(x.memory.host):
            tensor.write(x, tensor.constant(call.backend, call.read(new)))
        else:
            tensor.write(x, new)
    return None if not func._schema.returns else targets if targets[1:] else targets[0]


def _make_like(func: Any, factory: str, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As the plain factory, which does not need the tensor's values."""
    options = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
    x, _ = options.pop("self"), options.pop("memory_format", None)
    options = {"size": x.shape} | options | {"dtype": options.get("dtype") or x.dtype}
    return call.with_factories(getattr(aten, factory), **options)


def _signature(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return torch.Tensor, x.shape, x.stride(), x.dtype
    return (list, *map(_signature, x)) if isinstance(x, list | tuple) else (type(x), x)


def _example(kind: type, *parts: Any) -> Any:
    if kind is torch.Tensor:
        return torch.empty_strided(*parts[:2], dtype=parts[2], device="meta")
    return [_example(*part) for part in parts] if kind is list else parts[0]


@lru_cache(maxsize=8192)
@plainly
def _expected(func: Any, default: torch.dtype, args: Any, /, **kwargs: Any) -> Any:
    """torch checks the arguments, and says what the results' types and strides would be."""
    options = {name: _example(*x) for name, x in kwargs.items()}
    options |= {x.name: "meta" for x in func._schema.arguments if x.name == "device"}
    try:
        return func(*_example(*args), **options)
    except NotImplementedError:
        return None


def _compute(func: Any, name: str, has_dim: bool, call: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(call.place_tensor, (args, kwargs))
    inputs, is_elsewhere = tensors_in((args, kwargs)), kwargs.get("device") not in (None, _HOST)
    dtype = kwargs.get("dtype")
    needs_float64 = name == "linspace" and dtype is not None and not dtype.is_floating_point
    if _READS.fullmatch(name) or kwargs.get("generator") or is_elsewhere or needs_float64:
        return _on_host(call, func, args, kwargs)
    are_alike = len(inputs) == 2 and inputs[0].shape == inputs[1].shape and not kwargs
    if name == "add" and are_alike and any(map(has_rows, inputs)):
        terms = [x.memory.array if has_rows(x) else tensor.array_of(x) for x in inputs]
        sparse = all(x.memory.is_sparse for x in inputs)
        return tensor.from_array(summed(*terms), args[0].dtype, sparse=sparse)
    if name in FORMULAS:
        result = call.with_factories(FORMULAS[name], *args, **kwargs)
        if result is not NotImplemented:
            return _unshared(result, inputs)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    is_known = all(map(is_constant, inputs)) and (call.draws_on_host or not is_random)
    expected, function = None, TABLE.get(name)
    if function or is_known:
        signatures = {key: _signature(x) for key, x in kwargs.items()}
        expected = _expected(func, torch.get_default_dtype(), _signature(args), **signatures)
    if is_known and all(map(is_small, inputs + tensors_in(expected))):
        return _on_host(call, func, args, kwargs)
    try:
        if any(x.dtype.is_complex for x in inputs + tensors_in(expected)):
            raise Unsupported(f"{call.location()} uses complex numbers, which vkcompute lacks")
        if not function:
            return _unshared(_decomposed(call, func, args, kwargs), inputs)
    except Unsupported:
        if not is_known:
            raise
        return _on_host(call, func, args, kwargs)
    args = [_FLOAT32_MIN if type(x) is float and x == _FLOAT64_MIN else x for x in args]  # of masks
    options = {key: x for key, x in kwargs.items() if key not in _IGNORED}
    args, options = map_tensors(tensor.array_of, (args, options))
    if has_dim:  # To these, a scalar has one axis.
        args = [x.reshape(1) if isinstance(x, Array) and not x.ndim else x for x in args]
    if name in FACTORIES:
        args = call.backend, *args
    elif dtype is not None:
        args = as_type(args[0], dtype, rounds=name == "_to_copy"), *args[1:]
    work = partial(function, *args, **options)
    results = in_mode(work, checkpoint=Keeper(call)) if is_random else work()
    if name in ("clone", "_to_copy") and results is args[0]:
        tensor.cloned_storages.add(tensor_of(results).storage)
    return _typed(results, expected)


def _typed(result: Any, like: Any) -> Any:
    """The table gives the elements, and torch's meta kernel their shape, strides and type."""
    if not isinstance(like, torch.Tensor):  # None, or several
        return like and tuple(map(_typed, result, like))
    result = result if result.shape == like.shape else reshaped(result, tuple(like.shape))
    strides = like.stride() if not like.is_contiguous() and is_dense(like) else None
    return tensor.from_array(as_type(result, like.dtype), like.dtype, strides)


def _decomposed(call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    decomposition, keys = decomposition_table.get(func), torch._C.DispatchKey
    if func.namespace != "aten" or _SAFE_KERNELS.fullmatch(func.overloadpacket.__name__):
        for key in (keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional):
            if func.has_kernel_for_dispatch_key(key):  # It is quicker than a decomposition.
                decomposition = partial(func._op_dk, key)
    # Some lead in a circle, through one of torch's primitives.
    if decomposition is None or len(call.decomposing) > 16:
        _refuse(call, func)
    call.decomposing.append(func)
    try:
        return call.with_factories(decomposition, *args, **kwargs)
    finally:
        call.decomposing.pop()


def _refuse(call: Any, func: Any) -> Any:
    first, last = (call.decomposing or [func])[0].overloadpacket, func.overloadpacket
    what = first if first.__name__ == last.__name__ else f"{last} (for {first})"
    raise Unsupported(f"{call.location()} uses the operation {what}, which vkcompute lacks")


def _unshared(results: Any, inputs: list[DeviceTensor]) -> Any:
    """A decomposition may return a view, where the operation promises a new tensor."""

    def fresh(x: DeviceTensor) -> torch.Tensor:
        is_view = x.numel() != x.memory.size or any(x.memory is z.memory for z in inputs)
        return x.clone() if is_view or not is_dense(x) else x

    return map_tensors(fresh, results)


def _on_host(call: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(call.read, (args, kwargs))
    results = plainly(func)(*args, **kwargs)
    if func.__name__.startswith("empty"):  # What it holds might not fit int32.
        plainly(results.zero_)()
    if not all(map(is_small, tensors_in((args, results)))):
        warn_once(f"{call.location()} runs {func.overloadpacket} on the host, for a large tensor")
    return map_tensors(lambda x: call.place_tensor(x) if x.is_cpu else x, results)
