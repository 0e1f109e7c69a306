"""Many device tensors as a few flat ones, each of which crosses the bus in one transfer."""

from collections.abc import Iterable, Iterator

from .._array.indexing import sliced
from .._base.dtypes import HostArray
from .._base.slices import blocks
from .._base.tensor import Tensor, dense, empty
from .._engine.backend import Backend

BUCKET_BYTES = 16 * 2**20


class Bucket:
    """Views of one type on one device, end to end."""

    def __init__(self, first: Tensor) -> None:
        self._views, self.size, self.dtype = [first], first.size, first.dtype
        self._backend: Backend = first.storage.backend

    def takes(self, view: Tensor) -> bool:
        """Adds it, if there is room."""
        if fits := self.size * self.dtype.itemsize + view.nbytes <= BUCKET_BYTES:
            self._views.append(view)
            self.size += view.size
        return fits

    def read(self) -> HostArray:
        flat = empty(self._backend, (self.size,), self._views[0].layout.type)
        for view, place in self._places(flat):
            self._backend.copy(view, place)
        return self._backend.download(flat)

    def write(self, values: HostArray) -> None:
        for view, place in self._places(self._backend.upload(values)):
            view.storage.changed()
            self._backend.copy(place, view)

    def _places(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        offset = 0
        for view in self._views:
            yield view, flat.at(dense(view.shape, view.layout.type, offset))
            offset += view.size


def buckets(tensors: Iterable[Tensor]) -> list[Bucket]:
    """They follow from the shapes and types alone, so all ranks make the same."""
    made: list[Bucket] = []
    latest: dict[object, Bucket] = {}
    for view in (view for tensor in tensors for view in _pieces(tensor)):
        if view.dtype not in latest or not latest[view.dtype].takes(view):
            latest[view.dtype] = Bucket(view)
            made.append(latest[view.dtype])
    return made


def _pieces(tensor: Tensor) -> list[Tensor]:
    if tensor.nbytes <= BUCKET_BYTES:
        return [tensor] if tensor.size else []
    rest = (slice(None),) * len(tensor.shape)
    return [
        tensor.at(sliced(tensor.layout, (*index, *rest[len(index) :])))
        for index in blocks(tensor.shape, BUCKET_BYTES // tensor.dtype.itemsize)
    ]
