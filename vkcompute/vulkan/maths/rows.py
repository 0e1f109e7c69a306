"""The dispatches of shaders/rows.comp and cross-entropy.comp, which index rows."""

from math import prod

import numpy as np

from ..._errors import Error
from ..pools import Storage
from .boxes import Axis
from .launcher import Box, Launcher

_GATHER, _LINK, _SCATTER_ADD = range(3)
# Linking compares every index with every other.
_LINKED_AT_ONCE = 1024
# Older lavapipes end an invocation's loops after 65,535 turns, and a row takes three loops.
_MOST_TURNS = 20_000


def _move_rows(launcher: Launcher, mode: int, box: Box, row_stride: int) -> None:
    size, (count, table_rows, width) = launcher.workgroup_size, box.shape
    quads = not any(n % 4 for n in (width, row_stride, *box.offsets[:2]))
    groups = -(-count * width // (size * (4 if quads else 1)))
    words = [count, width, row_stride, box.corner[1], table_rows, *box.offsets]
    if mode == _LINK:
        groups, quads = -(-count // size), False
    seconds = 12 * count * (count if mode == _LINK else width) * box.seconds_per_byte
    launcher.dispatch("rows", (size, mode, quads), box, groups, words, seconds)


def gather(launcher: Launcher, target: Storage, table: Storage, indices: Storage) -> None:
    width = prod(table.shape[1:])
    axes = [
        Axis(indices.size, (width, 0, 1)),
        Axis(table.shape[0], (0, width, 0)),
        Axis(width, (1, 1, 0)),
    ]
    for box in launcher.boxes(axes, [target, table, indices], [0] * 3):
        _move_rows(launcher, _GATHER, box, width)


def scatter_add(launcher: Launcher, table: Storage, terms: Storage, indices: Storage) -> None:
    width = prod(table.shape[1:])
    axes = [
        Axis(indices.size, (0, width, 1)),
        Axis(table.shape[0], (width, 0, 0)),
        Axis(width, (1, 1, 0)),
    ]
    longest = min(_LINKED_AT_ONCE, launcher.backend.largest_binding // 4)
    for box in launcher.boxes(axes, [table, terms, indices], [0] * 3, [longest]):
        (links,) = launcher.backend.allocate([(box.shape[:1], np.dtype(np.uint32))])
        bindings, storages = [links.spans[0], *box.bindings[1:]], [links, *box.storages]
        _move_rows(launcher, _LINK, box._replace(bindings=bindings, storages=storages), width)
        bindings, storages = [*box.bindings, links.spans[0]], [*box.storages, links]
        _move_rows(
            launcher, _SCATTER_ADD, box._replace(bindings=bindings, storages=storages), width
        )


def cross_entropy(
    launcher: Launcher, target: Storage, logits: Storage, labels: Storage, factors: Storage | None
) -> None:
    (rows, classes), gradient = logits.shape, factors is not None
    workgroup_per_row = classes > (4096 if launcher.software else 32)
    size = max(128, launcher.workgroup_size) if workgroup_per_row else launcher.workgroup_size
    if classes > (most := min(launcher.room(logits), size * _MOST_TURNS)):
        raise Error(f"cross_entropy takes up to {most:,} classes on this device, not {classes:,}")
    axes = [
        Axis(rows, (classes if gradient else 1, classes, 1, 1)),
        Axis(classes, (gradient, 1, 0, 0)),
    ]
    for box in launcher.boxes(axes, [target, logits, labels, factors], [0] * 4):
        groups = box.shape[0] if workgroup_per_row else -(-box.shape[0] // size)
        seconds = 16 * prod(box.shape) * box.seconds_per_byte
        constants = (size, gradient, workgroup_per_row)
        launcher.dispatch(
            "cross-entropy", constants, box, groups, [*box.shape, *box.offsets], seconds
        )
