"""A torch module's mirror: its weights on our device, under the same names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch

from ..._array.array import Array, Operators, Parameter, tensor_of
from ..._array.compute import Compute, backend_behind, named_compute
from ..._array.modes import mode, versions
from ..._array.operands import backend_for, is_integer
from ..._base.checks import flag
from ..._base.device_info import DeviceInfo
from ..._base.dtypes import HostArray, operand_values, widened
from ..._base.errors import Error
from ..._base.interrupts import held
from ..._base.nests import leaves_of
from ...nn import Module, _weights
from .._checks import TRAINABLE, check_copied_weights, check_module
from .._tensors import as_numpy, map_tensors
from .converted_call import ConvertedCall, array_for_caller, overwrite
from .tensor import DeviceTensor, set_apart

_OURS = ("_source", "_buffers", "_unsaved_buffers", "forward")


class _Source:
    """The torch module, and the members that it had when it was converted."""

    def __init__(self, module: torch.nn.Module, compute: Compute) -> None:
        self.module, self.home, self.children = module, compute, dict(module._modules)
        self.parameters, self.buffers = dict(module._parameters), dict(module._buffers)

    def __deepcopy__(self, memo: object) -> _Source:
        return self


class Converted(Module):
    """One for each of the torch model's modules. Any of them can be called."""

    _source: _Source

    def _mirrored(self, prefix: str = "") -> Iterator[Converted]:
        yield self
        for name, original in self._source.children.items():
            if original is not None:
                child = vars(self).get(name)
                if not isinstance(child, Converted) or child._source.module is not original:
                    raise Error(
                        f"{prefix}{name} was replaced after the conversion, and the forward pass "
                        "would not call it; change the torch model, and convert that"
                    )
                yield from child._mirrored(f"{prefix}{name}.")

    def _new_call(self, arguments: Any) -> tuple[ConvertedCall, list[tuple[Converted, Any]]]:
        """With each of our modules, and the attributes that it lends to its torch module."""
        modules = [*{id(x): x for x in self._mirrored()}.values()]
        values = [*leaves_of(arguments), *(x for module in modules for x in vars(module).values())]
        placed = [x for x in values if isinstance(x, Operators)]
        backend = backend_for(placed) if placed else backend_behind(self._source.home)
        call = ConvertedCall(backend, self._source.module)
        return call, [(module, module._lend_to(call)) for module in modules]

    def _lend_to(self, call: ConvertedCall) -> dict[str, Any]:
        """Our weights and buffers, our mode, and any attribute that has been set here."""
        source, attributes = self._source, vars(self).copy()
        names = dict.fromkeys([*source.buffers, *self._buffers, *self._unsaved_buffers])
        parameters, buffers = (
            {name: call.lend(attributes.pop(name, None)) for name in kind}
            for kind in (source.parameters, names)
        )
        for name, x in (source.parameters | source.buffers).items():
            if x is not None:
                call.originals[id(x)] = parameters.get(name, buffers.get(name))
        call.modules[source.module] = {
            name: call.lend(x) if isinstance(x, Operators) else x
            for name, x in attributes.items()
            if name not in _OURS and name not in source.children
        } | dict(_modules=source.children, _parameters=parameters, _buffers=buffers)
        return call.modules[source.module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the torch module takes, with NumPy, torch or device arrays for tensors."""
        call, lent = self._new_call((args, kwargs))
        originals = [vars(module._source.module).copy() for module, _ in lent]
        tensors = [ours["_parameters"] | ours["_buffers"] for _, ours in lent]
        with held:
            results = call.forward(args, kwargs)
            assigned = []  # All are read first, since one's old value may be another's new.
            for (module, ours), original, before in zip(lent, originals, tensors, strict=True):
                module._keep_attributes(ours)
                for name, x in (ours["_parameters"] | ours["_buffers"]).items():
                    if x is not (old := before.get(name)):
                        if name not in ours["_buffers"]:
                            raise Error(f"a converted model cannot assign to its parameter {name}")
                        array = None if x is None else array_for_caller(call.take(x))
                        assigned.append((module, name, x, array))
                        map_tensors(set_apart, old)  # The model may have kept it.
                if mode.capture and mode.capture.is_static and (trace := mode.capture.trace):
                    _restore_unread_tensors(vars(module._source.module), original, trace)
            for module, name, x, array in assigned:
                module._assign_buffer(name, x, array)
        return results

    def _assign_buffer(self, name: str, tensor: Any, array: Any) -> None:
        old: Any = vars(self).get(name)
        forms = [x is not None and (x.shape, is_integer(x)) for x in (old, array)]
        if forms[0] and forms[0] == forms[1]:
            return overwrite(old, array)
        # A cache has grown. The torch module gets it too, since it may have noted the new size.
        vars(self)[name], self._source.module._buffers[name] = array, tensor
        if name not in self._buffers + self._unsaved_buffers:
            vars(self)["_unsaved_buffers"] += (name,)
        versions.assignments += 1

    def _keep_attributes(self, attributes: dict[str, Any]) -> None:
        """Those that have been set here, as the model's code has left them."""
        for name in attributes.keys() & vars(self).keys() - {"_buffers"}:
            if not isinstance(attributes[name], DeviceTensor):
                vars(self)[name] = attributes[name]

    def __getattr__(self, name: str) -> Any:
        """Plain attributes, such as a config, are the torch module's until they are set here."""
        module = vars(self)["_source"].module if "_source" in vars(self) else None
        is_there = not name.startswith("_") and hasattr(module, name)
        if not is_there or callable(value := getattr(module, name)) or torch.is_tensor(value):
            raise AttributeError(f"the converted {type(module).__name__} has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        if source and isinstance(getattr(type(source.module), name, None), property):
            raise AttributeError(f"{name} is a property; set it on the torch model")
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Converted:
        """As the torch module's own, which may freeze some parts, or keep them in evaluation."""
        original, mode = self._source.module, flag("mode", mode)
        if all(type(x).train is torch.nn.Module.train for x in original.modules()):
            return super().train(mode)
        call, lent = self._new_call(())
        call.train(mode)
        for module, attributes in lent:
            module._keep_attributes(attributes)
        return self

    def state_dict(self) -> dict[str, HostArray]:
        """bfloat16 comes as float32, which loses nothing, since torch cannot take NumPy's."""
        state = super().state_dict()
        return {name: widened(x) if x.dtype.name == "bfloat16" else x for name, x in state.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        _weights.save(super().state_dict(), path)

    def __getitem__(self, key: int | str) -> Any:
        """As in a Sequential, ModuleList or ModuleDict."""
        names = [*(self._source.children or self._source.parameters)]
        return getattr(self, key if isinstance(key, str) else names[key])

    def __repr__(self) -> str:
        return f"convert({self._source.module!r})"


def _restore_unread_tensors(attributes: dict[str, Any], before: dict[str, Any], trace: Any) -> None:
    """Undoes assignments to attributes that the trace never read, such as weight_norm's."""
    if any(x is not before.get(name) and not torch.is_tensor(x) for name, x in attributes.items()):
        return  # A cache has grown, and its size has been noted.
    for name, old in before.items():
        array = old.memory.array if isinstance(old, DeviceTensor) else None
        if isinstance(array, Array) and tensor_of(array).storage.serial_number not in trace.slots:
            attributes[name] = old


def _placed(name: str, tensor: torch.Tensor, compute: Compute) -> Array | Parameter:
    try:
        values = as_numpy(tensor.cpu())
        if tensor.dtype not in (*TRAINABLE, torch.bool):
            values = operand_values(values)[0]
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert {name}: {error}") from None
    array, is_parameter = compute.array(values), isinstance(tensor, torch.nn.Parameter)
    return Parameter(array, requires_grad=tensor.requires_grad) if is_parameter else array


def convert(module: torch.nn.Module, device: str | DeviceInfo | Compute | None = None) -> Module:
    """An `nn.Module` on the device that computes as the torch module does, with copied weights.

    It has the same names, and starts in the same mode. Each call runs the torch module's own code.
    """
    check_module(module, "convert")
    compute = named_compute(device)
    saved, made = module.state_dict(keep_vars=True), dict[int, Any]()

    def mirror(original: torch.nn.Module, prefix: str) -> Any:
        if id(original) not in made:
            module = made[id(original)] = Converted()
            module._source, module.training = _Source(original, compute), original.training
            for name, tensor in (original._parameters | original._buffers).items():
                if tensor is not None and id(tensor) not in made:
                    made[id(tensor)] = _placed(prefix + name, tensor, compute)
                vars(module)[name] = made.get(id(tensor))
            module._buffers = tuple(name for name in original._buffers if prefix + name in saved)
            module._unsaved_buffers = tuple(x for x in original._buffers if prefix + x not in saved)
            for name, child in original._modules.items():
                vars(module)[name] = None if child is None else mirror(child, f"{prefix}{name}.")
        return made[id(original)]

    converted: Converted = mirror(module, "")
    check_copied_weights(module)
    return converted
