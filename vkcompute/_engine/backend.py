"""What the layers above need of a device: memory, and a way to run operations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import Any, Literal

import numpy as np

from .._base.device_info import DeviceInfo, Stats
from .._base.dtypes import FLOAT32, ElementType, HostArray, element_type
from .._base.slices import WRITE_ALIGNMENT
from .._base.tensor import Shape, Tensor, bounds_of, empty, strided_view
from .._kernels.copies import Copy, Fill
from .._kernels.op import Op
from .cache import Cache
from .flag import Flag
from .trace import OTHER_DEVICE, Supply, Trace, local

_MOST_DIRECT_CALLS = 256


class Backend(ABC):
    name: Literal["vulkan", "cpu"]
    info: DeviceInfo | None
    scalar_type: ElementType  # of hyperparameters and norms
    has_values = True  # A dry run's has none to check.
    widest_row: float = inf  # in elements, for the operations on whole rows

    @cached_property
    def cache(self) -> Cache[Any]:
        """For prepared work that has no owner of its own."""
        return self.new_cache(_MOST_DIRECT_CALLS)

    @cached_property
    def flag(self) -> Flag:
        return Flag(self)

    def new_cache(self, capacity: int, workspace: Any = None) -> Cache[Any]:
        """It has a workspace of its own, unless it is given another cache's."""
        return Cache(capacity, None)

    @property
    def label(self) -> str:
        """The name that selects this device."""
        return "cpu" if self.info is None else f"vulkan:{self.info.index}"

    def current_trace(self) -> Trace | None:
        trace = local.trace
        if trace is not None and trace.backend is not self:
            raise ValueError(OTHER_DEVICE)
        return trace

    def launch(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Runs an operation, or adds it to this thread's trace. No output may be empty."""
        if local.trace is None:
            self.run(op, outputs, inputs)
        else:
            local.trace.add(op, outputs, inputs)

    def copy(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """To a target of the same type, or else to a new contiguous one."""
        target = target or empty(self, source.shape, source.layout.type)
        if target.layout.size:
            self.launch(Copy(), [target], [source])
        return target

    def zeros(self, shape: Shape, type_: ElementType = FLOAT32) -> Tensor:
        tensor = empty(self, shape, type_)
        self.fill([tensor])
        return tensor

    def fill(self, tensors: Sequence[Tensor], value: float = 0.0) -> None:
        """Of whole tensors. Any value but 0 needs float32, or the CPU."""
        if tensors := [tensor for tensor in tensors if tensor.layout.size]:
            self.launch(Fill(value), tensors, ())

    def upload(self, values: HostArray, type_: ElementType | None = None) -> Tensor:
        """The caller may change the values as soon as this returns."""
        type_ = type_ or element_type(values.dtype)
        if local.trace is not None:
            snapshot = np.array(values, type_.dtype, order="C")
            return local.trace.feed(empty(self, values.shape, type_), snapshot)
        (tensor,) = self.allocate([(values.shape, type_)])
        self.write(tensor, values)
        tensor.storage.bounds = bounds_of(values) if type_.is_integer else None
        return tensor

    def fed(self, shape: Shape, type_: ElementType, supply: Supply) -> Tensor:
        """A tensor of `supply`'s values. In a trace they are asked for before each run.

        They are a NumPy array, or a flat list of hyperparameters.
        """
        if local.trace is None:
            return self.upload(np.array(supply(None), type_.dtype).reshape(shape))
        return local.trace.feed(empty(self, shape, type_), supply)

    @abstractmethod
    def run(self, op: Op, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Runs it now, even during a trace. An output that has no memory yet gets it."""

    @abstractmethod
    def allocate(
        self, forms: Sequence[tuple[Shape, ElementType]], for_reading: bool = False
    ) -> list[Tensor]:
        """All of them, side by side, or none. `for_reading` puts them where the host reads fast."""

    @abstractmethod
    def write(self, tensor: Tensor, values: HostArray, start: int = 0) -> None:
        """To its storage, in row-major order, from element `start` on."""

    @abstractmethod
    def read(self, tensor: Tensor, target: HostArray, start: int = 0) -> HostArray:
        """Fills a contiguous target from its storage, from element `start` on, and returns it."""

    @abstractmethod
    def share(self, tensor: Tensor) -> HostArray | None:
        """Its elements where they lie, once the work on them is done, if the host can see them."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def release_spare_memory(self) -> None: ...

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def reset_peak(self) -> None: ...

    def download(self, tensor: Tensor, out: HostArray | None = None) -> HostArray:
        layout = tensor.layout
        out = np.empty(layout.shape, layout.type.dtype) if out is None else out
        if not layout.size:
            return out
        if tensor.whole and out.flags.c_contiguous:
            return self.read(tensor, out)
        start = layout.offset // WRITE_ALIGNMENT * WRITE_ALIGNMENT
        values = self.read(tensor, np.empty(layout.end - start, out.dtype), start)
        out[...] = strided_view(values, layout._replace(offset=layout.offset - start))
        return out
