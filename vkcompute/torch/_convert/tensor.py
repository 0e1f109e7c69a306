"""Tensors whose elements are in our arrays, with torch's rules for views and writes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any
from weakref import WeakSet

import torch

from ..._array.array import Array, backend_of, tensor_of, wrap
from ..._array.autograd import CHANGED, preserve_saved
from ..._array.operands import as_array, converted
from ..._array.shapes import reshaped
from ..._array.sparse import SparseGradient, densified
from ..._base.dtypes import FLOAT32
from ..._base.errors import Error
from ..._base.tensor import Storage, permuted, row_major, strided
from ..._engine.backend import Backend
from .._tensors import briefly_as_numpy, has_foreign_memory, is_dense, plainly
from .elementwise import NARROW_FLOATS, as_type

_MOST_FLOATS, _MOST_OTHERS = 2**14, 2**22
# Storages that may change in place. All others are shared freely, so a clone costs nothing.
mutable_storages: WeakSet[Storage] = WeakSet()
cloned_storages: WeakSet[Storage] = WeakSet()  # shared by a tensor and its clone


class Memory:
    """The elements of a tensor and its views, in the row-major order of `array` or `host`.

    A constant, such as a mask made from positions, is on the `host`, and goes up when it is needed.
    `array` may also be a sparse gradient, or a value that was saved for a derivative.
    """

    is_mutable, writes = False, 0
    is_sparse = False  # whether it is the weight of a sparse embedding, or that one's gradient
    stands_for_a_view = False  # whether it is a copy, made where our strides allowed no `view`
    is_converted_state = False  # whether it is a converted model's weight or buffer
    twins: Any = None  # once its elements are in ordinary tensors
    # The functions that would copy the input that it stands for, which has other strides or type.
    copied_by: tuple[str, ...] = ()

    def __init__(self, backend: Backend, size: int, array: Any = None, host: Any = None) -> None:
        self.backend, self.size, self.array, self.host = backend, size, array, host

    def whole(self) -> Any:
        if type(self.array) is SparseGradient:
            self.array = densified(self.array)
        elif self.array is None:
            self.array = upload(self.backend, self.host)
        elif type(self.array) is not Array:
            if not self.array.is_intact():
                raise Error(CHANGED)
            self.array = self.array.unpack()
        return self.array


class DeviceTensor(torch.Tensor):
    """To torch it is on the CPU. Its `dtype` is torch's, which its array's need not be."""

    memory: Memory
    twin: Any = None  # the ordinary tensor that has taken its place outside a call
    is_result = False  # whether a call of an `on_device` model returned it
    matches: Any = None  # the patterns of `fusions` that it has matched
    additive: Any = None, None  # of a mask for attention: its state, and its float form


def is_small(x: torch.Tensor) -> bool:
    """Whether a constant of this size is computed on the host."""
    return x.numel() <= (_MOST_FLOATS if x.dtype.is_floating_point else _MOST_OTHERS)


def is_constant(x: Any) -> bool:
    return x.memory.host is not None


def over(memory: Memory, dtype: Any, shape: Any, strides: Any = None, offset: Any = 0) -> Any:
    form = shape, strides or row_major(tuple(shape)), offset
    options: Any = dict(dtype=dtype, storage_size=memory.size * dtype.itemsize)
    x = torch.Tensor._make_wrapper_subclass(DeviceTensor, *form, **options)
    x.memory = memory
    torch._C._set_throw_on_mutable_data_ptr(x)  # Else `to_dlpack` hands out a null pointer.
    return x


def _in_memory_order(array: Array, strides: Sequence[int] | None) -> Array:
    storage = tensor_of(array).storage
    is_small_part = 4 * array.nbytes < storage.nbytes  # It must not keep the rest alive.
    tensor = tensor_of(converted(array) if is_small_part or storage in mutable_storages else array)
    if strides is None:
        return wrap(tensor)
    order = tuple(sorted(range(array.ndim), key=lambda axis: -strides[axis]))
    return wrap(tensor.at(permuted(tensor.layout, order)))


def from_array(array: Any, dtype: torch.dtype, strides: Any = None, sparse: bool = False) -> Any:
    """A new tensor, with the strides that torch would give it. No element moves for them yet."""
    is_sparse = type(array) is SparseGradient
    backend = backend_of(array.values if is_sparse else array)
    elements = array if is_sparse else _in_memory_order(array, strides)
    memory = Memory(backend, prod(array.shape), elements)
    memory.is_sparse = sparse
    return over(memory, dtype, array.shape, strides)


@plainly
def constant(backend: Backend, x: torch.Tensor) -> Any:
    """Foreign memory may change at any time, so it stays shared, and each use uploads it."""
    x = x.detach() if has_foreign_memory(x) else x.detach().clone()
    size = x.numel() and 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    return over(Memory(backend, size, host=x.as_strided([size], [1])), x.dtype, x.shape, x.stride())


@plainly
def upload(backend: Backend, x: torch.Tensor) -> Array:
    values = briefly_as_numpy(x.detach().to_dense().resolve_neg().cpu())
    return wrap(backend.upload(values)) if x.dtype in NARROW_FLOATS else as_array(backend, values)


@plainly
def to_device(backend: Backend, x: torch.Tensor, upload: Any = upload) -> Any:
    if isinstance(x, DeviceTensor):
        return x
    is_permuted = is_dense(x) and not x.is_contiguous()
    return from_array(upload(backend, x), x.dtype, x.stride() if is_permuted else None)


def array_of(x: DeviceTensor) -> Array:
    """Its elements as an array without history. Call it where `__torch_function__` is off."""
    if has_foreign_memory(x.memory.host):
        return upload(x.memory.backend, host_view(x))
    memory, shape, strides, offset = x.memory, tuple(x.shape), x.stride(), int(x.storage_offset())
    tensor = tensor_of(memory.whole())
    if not (layout := tensor.layout).contiguous:
        # A transposed or expanded view has the axes of the whole, and needs no copy.
        axes = zip(layout.shape, row_major(layout.shape), strict=True)
        real = dict(zip(axes, layout.strides, strict=True))
        wanted = zip(shape, strides, strict=True)
        found = [real.get((n, s)) if n > 1 and s else 0 for n, s in wanted]
        if offset or None in found:
            is_whole = x.is_contiguous() and x.numel() == memory.size
            memory.array = reshaped(memory.array, shape) if is_whole else converted(memory.array)
            return array_of(x)
        strides = tuple(found)  # type: ignore[arg-type]
    return wrap(tensor.at(strided(shape, strides, layout.offset + offset, layout.type)))


@plainly
def view_of(elements: torch.Tensor, x: DeviceTensor) -> Any:
    """The view that `x` is, taken of `elements`, which is a host copy of all its memory."""
    return elements.as_strided(x.shape, x.stride(), elements.storage_offset() + x.storage_offset())


def host_view(x: DeviceTensor) -> Any:
    return view_of(x.memory.host, x)


def has_rows(x: Any) -> bool:
    """Whether it is an embedding's gradient, which has not been made dense yet."""
    array = x.memory.array
    return type(array) is SparseGradient and x.shape == array.shape and x.is_contiguous()


@plainly
def download(x: torch.Tensor) -> Any:
    """A new ordinary tensor, with no history. It waits for the device."""
    if not isinstance(x, DeviceTensor) or is_constant(x):
        return host_view(x).clone() if isinstance(x, DeviceTensor) else x
    if x.memory.is_sparse and has_rows(x):
        rows, values = (torch.from_numpy(z.numpy()) for z in x.memory.array[:2])
        values = values.to(x.dtype)
        return torch.sparse_coo_tensor(rows[None], values, x.shape, check_invariants=False)
    array = array_of(x)
    array = array if tensor_of(array).layout.contiguous else converted(array)
    result = torch.empty(x.shape, dtype=getattr(torch, array.dtype.name))
    array.numpy(briefly_as_numpy(result))
    return result.to(x.dtype)


@plainly
def set_apart(x: DeviceTensor) -> None:
    """It and its views get an array of their own."""
    array = converted(x.memory.whole(), FLOAT32 if x.dtype.is_floating_point else None)
    x.memory.array, x.memory.is_mutable = array, True
    mutable_storages.add(tensor_of(array).storage)


def writable(x: DeviceTensor) -> Array:
    """Its array, for a change in place that all its views will see, and nothing else."""
    if not (memory := x.memory).is_mutable:
        set_apart(x)
    memory.host, memory.writes = None, memory.writes + 1
    preserve_saved(tensor_of(memory.array).storage)
    return array_of(x)


def write(x: DeviceTensor, values: DeviceTensor) -> None:
    """Does `x[...] = values`, where both have the same shape."""
    memory, x.memory.writes = x.memory, x.memory.writes + 1
    if memory.stands_for_a_view:
        raise Error("on the device this view is a copy, and cannot be written to; use reshape")
    if is_constant(x) and is_constant(values):
        plainly(torch.Tensor.copy_)(host_view(x), host_view(values))
        memory.array = None
    elif x.numel() == memory.size and is_dense(x) and not memory.is_mutable:
        array = as_type(array_of(values), x.dtype)
        memory.array, memory.host = _in_memory_order(array, x.stride()), None
    else:
        writable(x)[...] = as_type(array_of(values), x.dtype)


@plainly
def set_data(x: Any, values: Any) -> None:
    """Does `x.data = values`, after which both share one Memory."""
    x.data, x.memory = values, values.memory
    x.memory.writes += 1


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, there: Any, back: Any) -> Any:
        ctx.ways = back, there
        ctx.set_materialize_grads(False)
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient if gradient is None else transfer(gradient, *ctx.ways), None, None


def transfer(x: torch.Tensor, there: Callable[..., Any], back: Callable[..., Any]) -> Any:
    """The tensor goes one way between the host and the device, and its gradient the other."""
    return Transfer.apply(x, there, back) if x.requires_grad else there(x)
