"""Joining arrays, splitting them and padding them."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from .._base.checks import choice, integers, real_array
from .._base.dtypes import INT32, ElementType
from .._base.tensor import empty
from .array import Array, backend_of, tensor_of, wrap
from .autograd import record
from .indexing import along, slice_of
from .operands import arrays, filled, is_mask, result_type, store, type_of
from .shapes import axes_of_array, reshape


def _joined_type(parts: Sequence[Array]) -> ElementType:
    types = {*map(type_of, parts)}
    return types.pop() if len(types) == 1 else result_type(*parts)


def _listed(parts: Any) -> list[Array]:
    if not isinstance(parts, Iterable | Array) or not (given := list(cast(Any, parts))):
        raise ValueError(f"there must be a list of at least one array to join, not {parts!r}")
    return arrays(*given)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Array:
    """Join them along an axis that they have. If all have one type, so has the result."""
    parts = _listed(arrays)
    first, (axis,) = parts[0], axes_of_array(parts[0], [axis])
    for index, part in enumerate(parts):
        others = [x.shape[:axis] + x.shape[axis + 1 :] for x in (first, part)]
        if part.ndim != first.ndim or others[0] != others[1]:
            raise ValueError(
                f"array {index} has shape {part.shape} and the first {first.shape}, but they may "
                f"differ only along axis {axis}"
            )
    ends = [*accumulate((part.shape[axis] for part in parts), initial=0)]
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    result, edges = wrap(empty(backend_of(first), shape, _joined_type(parts))), []
    for part, place in zip(parts, map(slice, ends, ends[1:]), strict=True):
        store(tensor_of(along(result, axis, place)), part)
        edges.append((part, partial(along, axis=axis, part=place)))
    return record(result, *edges)


def stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    parts = _listed(arrays)
    if len(shapes := [*dict.fromkeys(part.shape for part in parts)]) > 1:
        raise ValueError(f"cannot stack arrays of shapes {shapes[0]} and {shapes[1]}")
    (axis,) = axes_of_array(reshape(parts[0], (1, *shapes[0])), [axis])
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return concatenate([reshape(part, shape) for part in parts], axis)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Views of this many equal parts, or of the parts between these positions, as in NumPy."""
    (x,) = arrays(x)
    (axis,), cuts = axes_of_array(x, [axis]), integers("indices_or_sections", indices_or_sections)
    if not np.iterable(indices_or_sections):
        length, (sections,) = x.shape[axis], cuts
        if sections < 1 or length % sections:
            raise ValueError(
                f"an axis of length {length} does not split into {sections} equal parts"
            )
        cuts = tuple(i * (length // sections) for i in range(1, sections))
    return [along(x, axis, slice(*pair)) for pair in pairwise([0, *cuts, None])]


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Array:
    """Surround x with a number.

    `pad_width` has a pair (before, after) for each axis, or one pair or number for them all.
    """
    (x,), widths = arrays(x), np.asarray(pad_width)
    choice("mode", mode, ["constant"])
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers, none negative, not {pad_width!r}")
    if widths.shape not in {(), (1,), (2,), (1, 1), (1, 2), (x.ndim, 1), (x.ndim, 2)}:
        raise ValueError(f"pad_width needs a pair for each of the {x.ndim} axes, not {pad_width!r}")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, pairs, strict=True)]
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, pairs, strict=True))
    value = real_array("constant_values", constant_values).item()
    type_ = type_of(x) if value in (0, 1) or not is_mask(x) else INT32
    result = filled(backend_of(x), shape, int(value) if value in (0, 1) else value, type_)
    store(tensor_of(slice_of(result, inside)), x)
    return record(result, (x, partial(slice_of, items=inside)))
