"""Outside a call, an ordinary tensor takes the place of a DeviceTensor. It is that one's twin."""

import weakref
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..._base.interrupts import held
from .._checks import refuse_unseen_write
from .._tensors import has_foreign_memory, plainly
from .tensor import DeviceTensor, download, over, to_device, transfer, view_of

_bases = WeakTensorKeyDictionary()  # of twins, which a later call takes as views of these


class Twins:
    """The twins of one Memory are views of `elements`, as their tensors were views of it."""

    def __init__(self, original: Any = None) -> None:
        """With the `original` that the Memory was uploaded from, they are views of that."""
        self.elements: Any = None if original is None else original.detach()
        self.original = None if original is None else weakref.ref(original)
        self._part: Any = None  # the only part of `elements` that is filled, unless all is
        self._with_history: list[torch.Tensor] = []

    @plainly
    def _values(self, x: DeviceTensor) -> Any:
        memory, whole = x.memory, over(x.memory, x.dtype, [x.memory.size])
        if self.elements is None and has_foreign_memory(memory.host):
            self.elements = memory.host
        elif self.elements is None and x.numel() < memory.size and all(x.stride()):
            self.elements = torch.zeros(memory.size, dtype=x.dtype)
            self._part = view_of(self.elements, x).copy_(download(x))
        elif self.elements is None:
            self.elements = download(whole)
        elif (part := self._part) is not None:
            latest, self._part = part.clone(), None
            self.elements.data.copy_(download(whole))
            part.data.copy_(latest)
        values = view_of(self.elements, x).detach()
        if self.original or not x.is_result:  # A result's base may be far larger, and unwanted.
            _bases[values] = self.original() if self.original else self.elements
        return values

    def make(self, x: DeviceTensor) -> Any:
        values, original = self._values(x), self.original and self.original()
        if not x.requires_grad or (x.is_leaf and x._is_view()):  # as one made under no_grad
            return values
        # Each counts its own writes, which would not enter the others' histories. A view of an
        # input shares the input's count instead, so that torch notices a write to that.
        if not self.original or getattr(original, "is_leaf", False):
            self._with_history.append(values := values.data)
        back = partial(_gradient, x.memory.backend, values, self._with_history)
        # torch refuses a write to a view that comes from here, as it does to one of a weight.
        return transfer(x, lambda _: values[...] if self.original else values.detach(), back)


def _gradient(backend: Any, values: Any, others: list[Any], gradient: Any) -> Any:
    refuse_unseen_write(values, others)
    return to_device(backend, gradient)


def twin_of(x: DeviceTensor) -> Any:
    """The ordinary tensor for `x`, made on first use. Its gradient flows back to `x`."""
    if x.twin is None:
        with held, torch._C.DisableTorchFunction(), torch._C._InferenceMode(x.is_inference()):
            x.memory.twins = x.memory.twins or Twins()
            x.twin = x.memory.twins.make(x)
    return x.twin


def uses_twin(x: DeviceTensor) -> bool:
    """A backward pass goes on with what was uploaded, even where the original has changed."""
    if x.twin is not None or (twins := x.memory.twins) is None:
        return x.twin is not None
    return twins.original is None or torch._C._current_graph_task_id() == -1


def base_of(x: torch.Tensor) -> Any:
    """If it is a twin without a history, the tensor that it is a view of."""
    base = _bases.get(x)
    fits = base is not None and base.untyped_storage() is x.untyped_storage()
    return base if fits and not (x.requires_grad or base.requires_grad) else None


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
