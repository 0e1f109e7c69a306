"""The simplest thing that an optimizer can train."""

from typing import Any


class Parameter:
    """Weights and their gradient. `data` is a NumPy or device array, and is not copied."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.grad: Any = None

    def __repr__(self) -> str:
        return f"Parameter({self.data!r})"
