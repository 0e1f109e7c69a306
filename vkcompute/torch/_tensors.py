"""Between torch's tensors and NumPy's arrays, with no copy."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from .._base.dtypes import HostArray
from ..learning._operands import VIEWERS


def as_numpy(tensor: torch.Tensor) -> HostArray:
    if not tensor.is_cpu:
        raise TypeError(f"it is on {tensor.device}, and vkcompute takes tensors on the CPU")
    if tensor.layout != torch.strided:
        raise TypeError("it is sparse, and vkcompute takes dense tensors; use sparse=False")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


VIEWERS[torch.Tensor] = as_numpy


def as_tensors(state: dict[Any, Any]) -> dict[Any, torch.Tensor]:
    """As in torch, a count is a float. Other numbers stay float64, for an exact resume."""
    return {
        key: torch.from_numpy(
            np.asarray(value, np.float32 if key == "step" and value < 2**24 else None)
        )
        for key, value in state.items()
    }
