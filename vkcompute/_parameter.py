"""The simplest thing that an optimizer can train."""

from typing import Any


class Parameter:
    """Weights and their gradient. `data` is a NumPy or device array, and is not copied.

    Entries where `mask` is 0 are frozen. An optimizer copies the mask when it takes the
    parameter; to change it after that, use `Optimizer.set_mask`.
    """

    _mask: Any = None

    def __init__(self, data: Any, mask: Any = None) -> None:
        self.data = data
        self.grad: Any = None
        self._mask = mask

    @property
    def mask(self) -> Any:
        return self._mask

    def __repr__(self) -> str:
        return f"Parameter({self.data!r})"
