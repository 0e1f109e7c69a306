"""`no_grad()` and `.data`, spelled out as `detach()`, which is the only form that a graph keeps."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._base.nests import leaves_of

_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|pow|and|or))__")


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of(values) if isinstance(x, torch.Tensor)]


def name_of(function: Any) -> str:
    """Reading a property is "get data", and assigning it "set data"."""
    name = getattr(function, "__name__", "")
    return f"{name[2:5]} {function.__self__.__name__}" if name in ("__get__", "__set__") else name


def reads_only_a_property(name: str) -> bool:
    return name.startswith("get ") and name not in ("get data", "get T", "get mT")


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
    return tensors_in([args[:1] if writes else (), kwargs.get("out")])


def _replaced(value: Any, twins: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, twins) for item in value)
    if type(value) is dict:
        return {key: _replaced(item, twins) for key, item in value.items()}
    return twins.get(id(value), value)


class Detaching(TorchFunctionMode):
    """`refuse` is called for what cannot be spelled out so."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse
        self._detached: dict[int, object] = {}  # the storages of tensors that have a gradient

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or reads_only_a_property(name := name_of(func)):
            return func(*args, **kwargs)
        detaches = name in ("get data", "detach")
        is_tracked = torch.is_grad_enabled() and not detaches
        hidden = [] if is_tracked else [x for x in tensors_in([args, kwargs]) if x.requires_grad]
        self._detached |= {id(storage := x.untyped_storage()): storage for x in hidden}
        for x in written_by(name, args, kwargs):
            if id(x.untyped_storage()) in self._detached and not (is_tracked and x.requires_grad):
                self._refuse(f"{name} under no_grad() or .data, on a tensor that has a gradient")
        if detaches:
            return args[0].detach()
        twins = {id(x): x.detach() for x in hidden}
        result = func(*_replaced(args, twins), **_replaced(kwargs, twins))
        return next((x for x in hidden if twins[id(x)] is result), result)
