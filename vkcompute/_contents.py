"""What the host knows about an array's values without reading them."""

from typing import Any, NamedTuple

import numpy as np

from ._dtypes import HostArray
from ._tape import local


class Extremes(NamedTuple):
    """Bounds on some integers. The lowest may be a marker, such as a label to ignore."""

    lowest: int
    next_lowest: int
    highest: int


def extremes_of(values: HostArray) -> Extremes | None:
    """Only for the types that indices usually have."""
    if values.dtype.kind != "i" or values.itemsize < 4 or not values.size:
        return None
    lowest, highest = int(values.min()), int(values.max())
    above = np.min(values, where=values > lowest, initial=max(0, highest)) if lowest < 0 else lowest
    return Extremes(lowest, int(above), highest)


class Contents:
    """Shared by all the views of one piece of memory."""

    __slots__ = ("extremes", "is_mask", "origin", "version")

    def __init__(self) -> None:
        self.version = 0  # Autograd notices by this that an array which it saved has changed.
        self.extremes: Extremes | None = None
        self.origin: tuple[Any, int] | None = None  # in a capture: what was copied here, and when
        self.is_mask = False  # the result of a comparison

    def changed(self) -> None:
        self.version += 1
        self.extremes = self.origin = None
        if local.tape is not None:
            local.tape.after.append(self.changed)
