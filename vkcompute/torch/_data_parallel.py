"""One model, trained by several processes that each take a share of the batch."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from .._array.array import Array, Parameter, backend_of, tensor_of, wrap
from .._array.modes import mode, no_grad
from .._array.sparse import SparseGradient, densified
from .._base.dtypes import FLOAT32
from .._base.errors import Error
from ..nn import Module
from ..nn._random import vary_dropout_by_rank
from . import _group

# The kinds of gradient. The highest that any rank has is that of the average.
_NONE, _SPARSE, _DENSE = range(3)
_named = cache(str)  # NumPy is slow to name a type.


class DataParallel:
    """Keeps a `vkcompute.nn.Module` the same in all the processes that torchrun has started.

    Making one gives every rank the weights and buffers of rank 0, and dropout of its own. It uses
    torch.distributed's default group, and makes that with gloo if there is none. Without torchrun
    there is one rank. It is no wrapper: go on calling and saving the model itself.
    """

    rank: int
    world_size: int

    def __init__(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"DataParallel takes a vkcompute.nn.Module, not {type(model).__name__}; a torch "
                "model goes through vkcompute.torch.convert first"
            )
        _refuse_capture("DataParallel")
        self._model, self._parameters = model, dict(model.named_parameters())
        buffers = _buffers(model, with_unsaved=True)
        arrays = {name: p.data for name, p in self._parameters.items()} | buffers
        _require_one_device(arrays)
        self.rank, self.world_size = _group.join()
        if self.world_size > 1:
            _require_same(_group.gather(_outline(model, self._parameters, buffers)))
            _group.broadcast(map(tensor_of, arrays.values()))
        self._shared_versions = _versions(_buffers(model))
        vary_dropout_by_rank(self.rank)

    def average_gradients(self) -> None:
        """Make each `grad` the mean over the ranks, and take rank 0's buffers if any have changed.

        All ranks call it between `backward()` and the optimizer's step, outside any capture. A
        gradient that only some ranks have counts as 0 on the others.
        """
        _refuse_capture("average_gradients()")
        parameters, buffers = self._checked_parameters(), _buffers(self._model)
        kinds = [_kind(name, p) for name, p in self._parameters.items()]
        changed = {name for name, _ in _versions(buffers).items() - self._shared_versions.items()}
        if self.world_size > 1:
            forms = _forms(self._parameters, buffers)
            outlines, all_kinds, changes = zip(*_group.gather((forms, kinds, changed)), strict=True)
            _require_same(outlines)
            kinds, changed = [*map(max, *all_kinds)], changed.union(*changes)
        if not any(kinds):
            raise Error(
                "no parameter has a gradient to average. Call average_gradients() after "
                "backward() and before step(); minimize() leaves no place for it"
            )
        if self.world_size == 1:
            return
        by_kind = [*zip(parameters, kinds, strict=True)]
        with no_grad():
            _group.average([tensor_of(_as_dense(p)) for p, kind in by_kind if kind == _DENSE])
            _average_sparse([p for p, kind in by_kind if kind == _SPARSE])
        _group.broadcast(tensor_of(x) for name, x in buffers.items() if name in changed)
        self._shared_versions = _versions(buffers)

    def _checked_parameters(self) -> list[Parameter]:
        now = self._model.parameters()
        if [*map(id, now)] != [*map(id, self._parameters.values())]:
            raise Error(
                "the model has other parameters than when DataParallel was made, so the ranks may "
                "not agree on them; make a new DataParallel"
            )
        return now


def _refuse_capture(what: str) -> None:
    if mode.capture is not None:
        raise Error(
            f"{what} talks to the other ranks, which a replay cannot do. Capture the forward and "
            "backward pass as one function and the optimizer's step as another, and call "
            "average_gradients() between them"
        )


def _require_one_device(arrays: Mapping[str, Any]) -> None:
    places = {backend_of(x).label if isinstance(x, Array) else "": n for n, x in arrays.items()}
    if "" in places or len(places) > 1:
        found = " and ".join(f"{name} is on {label or 'NumPy'}" for label, name in places.items())
        raise ValueError(f"the model must be on one device, but {found}; call model.to(device)")


def _buffers(model: Module, with_unsaved: bool = False) -> dict[str, Array]:
    """Unsaved ones are often caches, which may grow differently on each rank."""
    found = {
        f"{path}.{name}".removeprefix("."): getattr(module, name, None)
        for path, module in model.named_modules()
        for name in module._buffers + module._unsaved_buffers * with_unsaved
    }
    return {name: x for name, x in found.items() if isinstance(x, Array)}


def _versions(buffers: Mapping[str, Array]) -> dict[str, object]:
    tensors = {name: tensor_of(x) for name, x in buffers.items()}
    return {n: (x.storage.serial_number, x.storage.version, x.layout) for n, x in tensors.items()}


def _forms(parameters: Mapping[str, Parameter], buffers: Mapping[str, Array]) -> dict[str, str]:
    roles = [(n, p.data, "trained" if p.requires_grad else "frozen") for n, p in parameters.items()]
    roles += [(name, x, "a buffer") for name, x in buffers.items()]
    return {
        name: f"{role}, of shape {x.shape} and type {_named(x.dtype)}" for name, x, role in roles
    }


def _outline(
    model: Module, parameters: Mapping[str, Parameter], buffers: Mapping[str, Array]
) -> dict[str, str]:
    """All that the ranks' models must have in common, in words."""
    outline = _forms(parameters, buffers)
    first_names = {id(p): name for name, p in parameters.items()}
    for name, value in model._walk():
        if isinstance(value, Parameter) and name not in outline:
            outline[name] = f"tied to {first_names[id(value)]}"
    return outline


def _require_same(outlines: Sequence[Mapping[str, str]]) -> None:
    """All ranks see the same outlines, so all raise or none does."""
    first = outlines[0]
    for rank, other in enumerate(outlines):
        if [*other.items()] == [*first.items()]:
            continue
        cause = f"rank {rank} has its parameters in another order than rank 0"
        if name := next((n for n in (*first, *other) if first.get(n) != other.get(n)), None):
            forms = [outline.get(name, "missing") for outline in (first, other)]
            cause = f"on rank 0 {name} is {forms[0]}, and on rank {rank} it is {forms[1]}"
        raise ValueError(f"the ranks' models differ: {cause}")


def _kind(name: str, parameter: Parameter) -> int:
    if (gradient := parameter.grad) is None:
        return _NONE
    if (shape := getattr(gradient, "shape", None)) != parameter.shape:
        raise ValueError(f"{name} has shape {parameter.shape}, and its gradient {shape}")
    return _SPARSE if isinstance(gradient, SparseGradient) else _DENSE


def _as_dense(parameter: Parameter) -> Array:
    """Its gradient, which it first makes a float32 array of its own on the device, if need be."""
    gradient, backend = parameter.grad, backend_of(parameter.data)
    if gradient is None:
        gradient = wrap(backend.zeros(parameter.shape))
    elif isinstance(gradient, SparseGradient):
        gradient = densified(gradient)
    is_at_hand = isinstance(gradient, Array) and backend_of(gradient) is backend
    if not (is_at_hand and tensor_of(gradient).whole and gradient.dtype == FLOAT32.dtype):
        gradient = wrap(backend.upload(np.asarray(gradient, np.float32)))
    parameter.grad = gradient
    return gradient  # type: ignore[no-any-return]


def _average_sparse(parameters: Sequence[Parameter]) -> None:
    """Rows may repeat in a sparse gradient, so the sum is simply the rows of all ranks."""
    for parameter in parameters:
        own, backend = parameter.grad, backend_of(parameter.data)
        shares = _group.gather(own and (np.asarray(own.indices), np.asarray(own.values)))
        indices, values = map(np.concatenate, zip(*filter(None, shares), strict=True))
        rows, mean = (wrap(backend.upload(x)) for x in (indices, values / len(shares)))
        parameter.grad = SparseGradient(rows, mean, parameter.shape)
