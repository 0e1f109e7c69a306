"""Helpers for torch's tensors, and their way to and from NumPy's arrays with no copy."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from .._array.sparse import SparseGradient
from .._base.dtypes import HostArray
from .._base.nests import map_nest
from .._update.operands import VIEWERS
from .._update.sparse import SPARSE_VIEWERS

_Function = TypeVar("_Function", bound=Callable[..., Any])


def plainly(function: _Function) -> _Function:
    """For code that works on ordinary tensors, and that none of torch's modes should see."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return cast(_Function, call)


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """Maps the tensors in an operation's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple) and type(value) is not torch.Size:
        items = [map_tensors(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    is_dict = type(value) is dict
    return {key: map_tensors(function, x, kind) for key, x in value.items()} if is_dict else value


def tensors_in(value: Any, kind: Any = torch.Tensor) -> list[Any]:
    map_tensors((found := list[Any]()).append, value, kind)
    return found


@plainly
def is_dense(x: torch.Tensor) -> bool:
    """Whether its elements fill a range of memory, in any order."""
    in_any_order = torch.ops.aten.is_non_overlapping_and_dense.default
    return not x.is_sparse and (x.is_contiguous() or in_any_order(x))


def has_foreign_memory(x: Any) -> bool:
    """Whether NumPy, a mapped file or another process may change it without a trace."""
    with torch._C.DisableTorchFunction():
        return x is not None and (not x.untyped_storage().resizable() or x.is_shared())


def as_numpy(tensor: torch.Tensor) -> HostArray:
    if not tensor.is_cpu:
        raise TypeError(f"it is on {tensor.device}, and vkcompute takes tensors on the CPU")
    if tensor.layout != torch.strided:
        raise TypeError(f"it is sparse, with the layout {tensor.layout}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


@plainly
def briefly_as_numpy(x: torch.Tensor) -> HostArray:
    """A view that is not kept. Unlike `numpy()`, DLPack does not mark the memory as foreign."""
    return as_numpy(from_dlpack(x.detach()))


def as_sparse(tensor: torch.Tensor) -> SparseGradient | None:
    if not tensor.is_sparse:
        return None
    indices, shape = as_numpy(tensor._indices()), tuple(tensor.shape)
    axes = shape[: len(indices)]
    rows = indices[0] if len(axes) == 1 else np.ravel_multi_index(tuple(indices), axes)
    return SparseGradient(
        rows if axes else np.zeros(tensor._nnz(), int), as_numpy(tensor._values()), shape
    )


VIEWERS[torch.Tensor], SPARSE_VIEWERS[torch.Tensor] = as_numpy, as_sparse


def as_tensors(state: dict[Any, Any], plain: Collection[str] = ()) -> dict[Any, Any]:
    """As in torch, a count is a float. Other numbers stay float64, for an exact resume."""

    def convert(key: Any, value: Any) -> Any:
        return torch.from_numpy(
            np.asarray(value, np.float32 if key == "step" and value < 2**24 else None)
        )

    return {
        key: value if key in plain else map_nest(partial(convert, key), value)
        for key, value in state.items()
    }
