"""Keeps torch.compile out of our code."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """It runs eagerly, with all that it calls. Dynamo cannot follow the Vulkan binding or Numba."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
