"""torch's models on our device, data-parallel training, and our optimizers as torch's."""

from typing import TYPE_CHECKING

from .._base.extras import require

require("torch", "torch")

from ..optim._registry import classes as _classes  # noqa: E402
from ._data_parallel import DataParallel  # noqa: E402
from ._optimizer import Optimizer, adapt  # noqa: E402

if TYPE_CHECKING:
    from ._convert.module import convert
    from ._on_device import on_device

    def __getattr__(name: str) -> type[Optimizer]: ...
else:

    def __getattr__(name):
        """These two need a newer torch than the optimizers do."""
        if name not in ("convert", "on_device"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._convert.module import convert
        from ._on_device import on_device

        return convert if name == "convert" else on_device


# Every built-in optimizer gets its class here. Bases come before their subclasses.
for _name, _class in _classes().items():
    globals()[_name] = adapt(_class)

__all__ = ["DataParallel", "Optimizer", "adapt", "convert", "on_device", *_classes()]
