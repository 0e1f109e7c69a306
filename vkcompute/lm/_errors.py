"""What ends the work early."""

from .. import Error

TORCH_ROUTE = "Other models train through torch; see docs/torch.md"


class InputError(Error, ValueError):
    """A model, an adapter, a file or a setting cannot be used. The message names the cause."""


class Stopped(KeyboardInterrupt):
    """A signal has ended the run, which has saved its state."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def require_setting(name: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        raise InputError(
            f"the model's {name} is {value!r}, which is not implemented; it must be "
            + " or ".join(map(repr, implemented))
            + f". {TORCH_ROUTE}"
        )
