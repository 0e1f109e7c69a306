"""Thinc's optimizers, with its arguments, defaults and numbers, on our kernels."""

from .._base.extras import require

require("thinc", "thinc")

from thinc.api import registry  # noqa: E402
from thinc.optimizers import FloatOrSeq  # noqa: E402

from ._optimizer import Optimizer  # noqa: E402

__all__ = ["SGD", "Adam", "Optimizer", "RAdam"]


@registry.optimizers("vkcompute.Adam.v1")
def Adam(
    learn_rate: FloatOrSeq = 0.001,
    *,
    L2: FloatOrSeq = 0.0,
    beta1: FloatOrSeq = 0.9,
    beta2: FloatOrSeq = 0.999,
    eps: FloatOrSeq = 1e-8,
    grad_clip: FloatOrSeq = 1.0,
    L2_is_weight_decay: bool = True,
    use_averages: bool = True,
    device: str | None = None,
) -> Optimizer:
    """`thinc.api.Adam` on `device`."""
    return Optimizer(**locals())


@registry.optimizers("vkcompute.RAdam.v1")
def RAdam(
    learn_rate: FloatOrSeq = 0.001,
    *,
    L2: FloatOrSeq = 0.0,
    beta1: FloatOrSeq = 0.9,
    beta2: FloatOrSeq = 0.999,
    eps: FloatOrSeq = 1e-8,
    grad_clip: FloatOrSeq = 1.0,
    L2_is_weight_decay: bool = True,
    use_averages: bool = True,
    device: str | None = None,
) -> Optimizer:
    """`thinc.api.RAdam` on `device`."""
    return Optimizer(**locals(), use_radam=True)


@registry.optimizers("vkcompute.SGD.v1")
def SGD(
    learn_rate: FloatOrSeq,
    *,
    L2: FloatOrSeq = 0.0,
    grad_clip: FloatOrSeq = 1.0,
    L2_is_weight_decay: bool = True,
    use_averages: bool = True,
    device: str | None = None,
) -> Optimizer:
    """`thinc.api.SGD` on `device`."""
    return Optimizer(**locals(), beta1=0.0, beta2=0.0)
