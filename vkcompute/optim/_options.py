"""The keywords that every optimizer takes."""

from typing import TypedDict

from .._backend import DeviceInfo
from .._compute import Compute
from .._devices import device_name
from ._settings import Real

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
