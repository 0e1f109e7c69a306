"""Many device tensors as a few flat ones, each of which crosses the bus in one transfer."""

from collections.abc import Iterable, Sequence
from functools import partial

from .._array.indexing import sliced
from .._base.dtypes import HostArray
from .._base.slices import blocks
from .._base.tensor import Tensor, dense
from .._engine.backend import Backend
from .._engine.recording import RecordedFunction, stand_in
from .._engine.vulkan import VulkanBackend

BUCKET_BYTES = 16 * 2**20
_FEWEST_TO_RECORD = 8  # Fewer copies are quickly launched, and would crowd the cache.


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
        (flat,) = self._backend.allocate([((self.size,), self._views[0].layout.type)])
        self._copy(flat, packs=True)
        return self._backend.download(flat)

    def write(self, values: HostArray) -> None:
        flat = self._backend.upload(values)
        for view in self._views:
            view.storage.changed()
        self._copy(flat, packs=False)

    def _copy(self, flat: Tensor, packs: bool) -> None:
        """Many copies are recorded once, since launching them would take most of the time."""
        backend, tensors, cache = self._backend, [flat, *self._views], self._backend.cache
        # A recording puts no barrier between its arguments, so none may come twice.
        pays = _FEWEST_TO_RECORD < len(tensors) == len({id(x.storage) for x in tensors})
        if not (pays and isinstance(backend, VulkanBackend) and cache.workspace):
            return _launch_copies(tensors, packs)
        key = Bucket, packs, [(x.layout, x.storage.nbytes) for x in tensors]
        if (recording := cache.find(key)) is None:
            own = [*map(stand_in, tensors)]
            launch, storages = partial(_launch_copies, own, packs), [x.storage for x in own]
            record = partial(RecordedFunction, backend, cache.workspace, launch, storages)
            recording = cache.add(key, record)
        recording.replay([x.storage for x in tensors], ())


def _launch_copies(tensors: Sequence[Tensor], packs: bool) -> None:
    """Packs the other tensors into the first, which is flat, or unpacks them from it."""
    (flat, *views), offset = tensors, 0
    for view in views:
        place = flat.at(dense(view.shape, view.layout.type, offset))
        flat.storage.backend.copy(*((view, place) if packs else (place, view)))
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
