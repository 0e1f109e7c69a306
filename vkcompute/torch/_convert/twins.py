"""Outside a call, an ordinary tensor takes the place of a DeviceTensor. It is that one's twin."""

from functools import partial
from typing import Any

import torch

from ..._base.errors import Error
from ..._base.interrupts import held
from .._tensors import plainly
from .tensor import DeviceTensor, download, over, to_device, transfer, view_of


@plainly
def _values_outside(x: DeviceTensor) -> Any:
    """A view of `memory.outside`. While one view alone is used, only its part is downloaded."""
    memory = x.memory
    if memory.outside is None and x.numel() < memory.size and all(x.stride()):
        memory.outside = torch.zeros(memory.size, dtype=x.dtype)
        memory.lone_view = view_of(memory.outside.data, x).copy_(download(x))
    elif memory.outside is None:
        memory.outside = download(over(memory, x.dtype, [memory.size]))
    elif (view := memory.lone_view) is not None:
        latest, memory.lone_view = view.clone(), None
        memory.outside.data.copy_(download(over(memory, x.dtype, [memory.size])))
        view.copy_(latest)
    # autograd would miss a write through another twin. It refuses those if we return a view.
    is_second, memory.has_history = memory.has_history, memory.has_history or x.requires_grad
    if is_second and x.requires_grad and memory.outside._version:
        raise Error("a view of this tensor was changed in place after the call; change a clone")
    values = view_of(memory.outside, x)
    return values if is_second and x.requires_grad else values.detach()


def twin_of(x: DeviceTensor) -> Any:
    """The ordinary tensor for `x`, made on first use. Its gradient flows back to `x`."""
    if x.twin is None:
        with held, torch._C.DisableTorchFunction(), torch._C._InferenceMode(x.is_inference()):
            x.twin = transfer(x, _values_outside, partial(to_device, x.memory.backend))
    return x.twin


def _before_set_data(keys: Any, x: torch.Tensor, values: torch.Tensor) -> Any:
    """torch's only hook before `x.data = values`. It gives `values` a storage for `x` to share."""
    if isinstance(values, DeviceTensor) and not isinstance(x, DeviceTensor):
        plainly(setattr)(values, "data", twin_of(values))
    return _original_kernel.call_boxed(keys, x, values)


_OPERATION = "aten::_has_compatible_shallow_copy_type"
_FOR_SUBCLASSES = "PythonTLSSnapshot"  # a dispatch key that ordinary tensors lack
_original_kernel = torch.library.get_kernel(_OPERATION, _FOR_SUBCLASSES)
_library = torch.library.Library("aten", "IMPL")
_library.impl(_OPERATION, _before_set_data, _FOR_SUBCLASSES, with_keyset=True)
