"""The models and inputs that `convert` and `on_device` refuse, and a mistake that they warn of."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from .._base.errors import Error, warn_once
from ._tensors import briefly_as_numpy, plainly

TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)
_copied_weights = WeakTensorKeyDictionary()


def check_module(module: Any, function: str) -> None:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(module).__name__}")
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise ValueError(
                f"{name} has no values yet; load the weights, or run a lazy module once"
            )
        if x.is_complex() or (isinstance(x, torch.nn.Parameter) and x.dtype not in TRAINABLE):
            raise TypeError(
                f"{name} is {x.dtype}, but weights must be float32, float16 or bfloat16"
            )


def check_copied_weights(module: torch.nn.Module) -> None:
    """For what a copy of them would lose. From now on, to step the originals is a mistake."""
    first_at: dict[int, str] = {}
    for name, x in module.named_parameters():
        if x.numel() and (first := first_at.setdefault(x.data_ptr(), name)) != name:
            raise Error(f"{first} and {name} share memory; assign one Parameter to both")
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise Error(f"a hook on the gradient of {name} would not run on its converted copy")
        _copied_weights[x] = None
    _watch_optimizers()


@cache
def _watch_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        if all(x.grad is None for x in weights) and any(x in _copied_weights for x in weights):
            warn_once(
                "This optimizer has the weights of a torch model, which its converted copy does "
                "not train. Give the copy's parameters to vkcompute.optim, or use on_device."
            )

    register_optimizer_step_pre_hook(before_step)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or a.is_sparse or a.untyped_storage() is not b.untyped_storage():
        return False
    return np.shares_memory(briefly_as_numpy(a), briefly_as_numpy(b))


def refuse_overlap(written: torch.Tensor, used: list[torch.Tensor]) -> None:
    """Each of these had its own copy on the device, so a write to one went unseen by the others."""
    for x in used:
        if _overlap(x, written):
            raise Error(
                f"the model writes to a tensor of shape {[*written.shape]}, and also uses one of "
                f"shape {[*x.shape]} that shares its memory; take that view inside forward"
            )


@plainly
def refuse_unseen_write(result: torch.Tensor, others: list[torch.Tensor]) -> None:
    """The result's gradient would not pass through a write to one of these."""
    for x in others:
        if x._version and _overlap(x, result):
            raise Error(
                f"a result of shape {[*x.shape]} was changed in place, and one of shape "
                f"{[*result.shape]} that shares its memory needs a gradient; change a clone"
            )
