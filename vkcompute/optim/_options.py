"""The keywords that every optimizer takes, and the refusal of misspelt ones."""

from collections.abc import Collection
from functools import lru_cache
from typing import TypedDict

from .._array.compute import Compute
from .._base.device_info import DeviceInfo
from .._engine.devices import device_name
from ._settings import Real, Settings

NOT_FOR_GROUPS = ("device", "use_gpu")
Device = str | DeviceInfo | Compute


class Options(TypedDict, total=False):
    """The keyword options of every optimizer."""

    device: Device | None
    use_gpu: bool
    maximize: bool
    clear_grad: bool
    max_grad_norm: Real | None
    max_tensor_grad_norm: Real | None
    max_grad_value: Real | None
    grad_scale: Real | None
    skip_nonfinite: bool
    ema_decay: Real | None
    ema_warmup: bool
    lr_scale: Real
    state_dtype: str
    stochastic_rounding: bool
    seed: int


def requested_device(device: Device | None, use_gpu: bool) -> Device | None:
    if use_gpu:
        return device
    name = device.device if isinstance(device, Compute) else device_name(device or "cpu", "")
    if name not in ("auto", "cpu"):
        raise ValueError(f"use_gpu=False contradicts device={device!r}")
    return "cpu"


# What other libraries call them.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "beta1": "betas",
    "beta2": "betas",
    "wd": "weight_decay",
    "max_norm": "max_grad_norm",
    "max_gradient_norm": "max_grad_norm",
}


@lru_cache(maxsize=256)
def _intended(key: str, known: tuple[str, ...]) -> str | None:
    """The known name that `key` is probably a slip for."""
    from difflib import get_close_matches

    plain = key.lower().replace("-", "_")
    if _SYNONYMS.get(plain) in known:
        return _SYNONYMS[plain]
    # A name that is longer by a word, like a scheduler's max_momentum, is another name.
    near = [name for name in known if abs(len(name) - len(plain)) <= 2]
    shuffled = (name for name in near if sorted(name) == sorted(plain))
    return next(shuffled, None) or next(iter(get_close_matches(plain, near, 1, 0.8)), None)


def refuse_unknown_options(owner: str, options: Collection[str], known: tuple[str, ...]) -> None:
    for key in options:
        if key not in known:
            guess = _intended(key, known)
            hint = f"; did you mean {guess!r}?" if guess else ""
            raise TypeError(f"{owner} has no option {key!r}{hint}")


def refuse_misspelt_keys(group: Settings, known: tuple[str, ...]) -> None:
    """Other extra keys are the caller's own, and are kept."""
    for key in group.keys() - known:
        if key in NOT_FOR_GROUPS:
            raise ValueError(f"{key} belongs to the optimizer, not to a parameter group")
        if isinstance(key, str) and (guess := _intended(key, known)):
            raise ValueError(f"a parameter group has the key {key!r}; did you mean {guess!r}?")


def is_refused(key: object, known: tuple[str, ...]) -> bool:
    """Whether `refuse_misspelt_keys` would refuse it."""
    if not isinstance(key, str) or key in known:
        return False
    return key in NOT_FOR_GROUPS or _intended(key, known) is not None
