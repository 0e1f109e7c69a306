"""What an optimizer does to tensors outside a step: masks, zeroing, averages and moving."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.operands import store
from .._base.checks import real_array
from .._base.interrupts import held_firmly
from .._engine.backend import Backend
from ..learning._operands import check_shape, check_writable, clear, note_changes, weight_operands
from ..learning._packed import stored_arrays
from ..learning._sparse import drop_sparse, sparse_among
from ._state import AVERAGE, Entry


def weights_of(entries: Sequence[Entry]) -> list[Any]:
    return weight_operands([e.data for e in entries], [e.label for e in entries])


def without_frozen_integers(
    entries: Sequence[Entry], weights: Sequence[Any]
) -> Iterator[tuple[Entry, Any]]:
    """A quantized model has such parameters. They are refused only if they get a gradient."""
    for entry, memory in zip(entries, weights, strict=True):
        frozen = not entry.is_array and getattr(entry.parameter, "requires_grad", True) is False
        if not (frozen and memory.dtype.kind in "biu"):
            yield entry, memory


def set_mask(backend: Backend, entry: Entry, mask: Any) -> None:
    label = f"the mask of {entry.label}"
    values = real_array(label, mask)
    check_shape(values, weights_of([entry])[0], label)
    trained = np.asarray(values != 0)
    if entry.mask is not None and entry.mask.shape == trained.shape:
        entry.mask.write(trained)
    else:
        entry.mask = wrap(backend.upload(trained))


def zero_gradients(entries: Sequence[Entry]) -> None:
    sparse = sparse_among([entry.parameter.grad for entry in entries])
    dropped = [entries[i] for i in sparse]
    entries = [e for i, e in enumerate(entries) if i not in sparse]
    gradients = [entry.parameter.grad for entry in entries]
    labels = [f"the gradient of {entry.label}" for entry in entries]
    memories = weight_operands(gradients, labels)
    for memory, label in zip(memories, labels, strict=True):
        check_writable(memory, label)
    for memory in memories:
        clear(memory)
    note_changes(gradients)
    for entry in dropped:
        drop_sparse(entry.parameter)


def _assign(target: Any, source: Any) -> None:
    if not isinstance(target, Array):
        target[...] = source
    elif (
        backend_of(source) is backend_of(target) and target.dtype.itemsize <= source.dtype.itemsize
    ):
        store(tensor_of(target), source)
        note_changes([target])
    else:
        target.write(source)


@contextmanager
def averages_swapped_in(entries: Sequence[Entry]) -> Iterator[None]:
    entries = [entry for entry in entries if AVERAGE in entry.visible_state()]
    targets = []
    for entry, weights in zip(entries, weights_of(entries), strict=True):
        check_writable(weights, entry.label)
        check_shape(entry.arrays[AVERAGE], weights, f"the average of {entry.label}")
        targets.append(entry.data if isinstance(entry.data, Array) else weights)
    backups = [copy.copy(target) for target in targets]
    try:
        for target, entry in zip(targets, entries, strict=True):
            _assign(target, entry.arrays[AVERAGE])
        yield
    finally:
        with held_firmly:
            for target, backup in zip(targets, backups, strict=True):
                _assign(target, backup)


def held_by(entries: Sequence[Entry]) -> Iterator[Any]:
    """Their weights, gradients, masks and states."""
    for entry in entries:
        yield from (entry.data, getattr(entry.parameter, "grad", None), entry.mask)
        for state in entry.arrays.values():
            yield from stored_arrays(state).values()
