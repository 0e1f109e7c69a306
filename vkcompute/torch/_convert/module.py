"""A torch module's mirror: its weights on our device, under the same names."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..._array.array import Array, Operators, Parameter
from ..._array.compute import Compute, backend_behind, named_compute
from ..._array.modes import outside_capture
from ..._array.operands import arrays, as_array, backend_for, is_integer, is_mask
from ..._base.checks import flag
from ..._base.device_info import DeviceInfo
from ..._base.dtypes import HostArray, operand_values, widened
from ..._base.errors import Error, warn_once
from ..._base.nests import map_nest
from ..._base.tensor import Shape
from ...nn import Module, _weights
from .._ranks import device_of_this_rank
from .._tensors import as_numpy
from .program import Program
from .tracing import Example, Setting, Slot, borrowing, free_axes, trace

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_PROGRAMS = 32
_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


def _example(x: Array) -> Example:
    """Whatever the weights' type, activations are float32."""
    dtype = torch.bool if is_mask(x) else torch.int64 if is_integer(x) else torch.float32
    return Example(x.shape, dtype, x.requires_grad)


class _Known(NamedTuple):
    kind: object
    shapes: list[Shape]  # that it was traced with
    program: Program


class _Source:
    """The torch module, its members when it was converted, and its programs.

    A capture looks at none of this, so a new program spoils no recording.
    """

    def __init__(self, module: torch.nn.Module, compute: Compute) -> None:
        self._module, self._home = module, compute
        self._children, self._tensors = _children_of(module), [*_tensors_of(module)]
        self._programs = deque[_Known](maxlen=_MOST_PROGRAMS)

    def __deepcopy__(self, memo: object) -> _Source:
        return self


def _children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, it has one that is shared under each of its names."""
    found = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in found if name and "." not in name}


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


class Converted(Module):
    """One for each of the torch model's modules. Any of them can be called."""

    _source: _Source

    def _mirrored(self, prefix: str = "") -> Iterator[tuple[str, Converted]]:
        yield prefix[:-1], self
        for name, original in self._source._children.items():
            child = getattr(self, name, None)
            if not isinstance(child, Converted) or child._source._module is not original:
                raise Error(
                    f"{prefix}{name} was replaced after the conversion, and the forward pass would "
                    "not call it; change the torch model, and convert that"
                )
            yield from child._mirrored(f"{prefix}{name}.")

    def _state(self) -> tuple[dict[str, Array], Setting]:
        modules, shared = [*self._mirrored()], dict[int, tuple[Any, list[str]]]()
        for path, module in modules:
            for name in module._source._tensors:
                value = getattr(module, name)
                shared.setdefault(id(value), (value, []))[1].append(f"{path}.{name}".lstrip("."))
        placed = arrays(*[value for value, _ in shared.values()]) if shared else []
        pairs = [(tuple(names), x) for (_, names), x in zip(shared.values(), placed, strict=True)]
        return {name: x for names, x in pairs for name in names}, Setting(
            tuple((path, module.training) for path, module in modules),
            tuple((names, _example(x)) for names, x in pairs),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the torch module takes, with NumPy, torch or device arrays for tensors."""
        (state, setting), source, given = self._state(), self._source, list[Any]()
        arguments = map_nest(partial(_with_slot, given), (args, dict(sorted(kwargs.items()))))
        placed = [*state.values()][:1] + [x for x in given if isinstance(x, Operators)]
        backend = backend_for(placed) if placed else backend_behind(source._home)
        inputs = [as_array(backend, x) for x in given]
        kind = setting, repr(arguments), [(x.ndim, *_example(x)[1:]) for x in inputs]
        shapes = [x.shape for x in inputs]
        alike = [known for known in source._programs if known.kind == kind]
        program = next((known.program for known in alike if known.program.fits(shapes)), None)
        if program is None:
            self._refuse_changed_source()
            examples, free = [*map(_example, inputs)], free_axes(shapes, [x.shapes for x in alike])
            export = partial(trace, source._module, setting, arguments, examples, free)
            program = Program(source._module, outside_capture(export))
            source._programs.appendleft(_Known(kind, shapes, program))
            if len(source._programs) == _MOST_PROGRAMS:
                warn_once(
                    f"{type(source._module).__name__} has been traced {_MOST_PROGRAMS} times. Pass "
                    "numbers that change as arrays, and pad inputs to fewer shapes."
                )
        return program.run(backend, state, inputs)

    def _refuse_changed_source(self) -> None:
        for path, module in self._mirrored():
            source = module._source
            original = source._module
            if (_children_of(original), [*_tensors_of(original)]) != (
                source._children,
                source._tensors,
            ):
                raise Error(
                    f"the members of {path or 'the torch model'} have changed since the "
                    "conversion, and this call needs a new trace; convert it again"
                )

    def train(self, mode: bool = True) -> Self:
        """As the torch module's own, which may keep some of its parts in evaluation."""
        original, mode = self._source._module, flag("mode", mode)
        if all(type(x).train is torch.nn.Module.train for x in original.modules()):
            return super().train(mode)

        def modes() -> dict[str, bool]:
            original.train(mode)
            return {name: x.training for name, x in original.named_modules(remove_duplicate=False)}

        training = borrowing(original, self._state()[1], modes)
        for path, module in self._mirrored():
            module.training = training[path]
        return self

    def state_dict(self) -> dict[str, HostArray]:
        """bfloat16 comes as float32, which loses nothing, since torch cannot take NumPy's."""
        state = super().state_dict()
        return {name: widened(x) if x.dtype.name == "bfloat16" else x for name, x in state.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        _weights.save(super().state_dict(), path)

    def __getitem__(self, key: int | str) -> Any:
        """As in a Sequential, ModuleList or ModuleDict."""
        names = [*self._source._children] or self._source._tensors
        return getattr(self, key if isinstance(key, str) else names[key])

    def __repr__(self) -> str:
        return f"convert({self._source._module!r})"


def _with_slot(arrays: list[Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None:
            raise TypeError("no gradient can flow back into torch; detach() this input")
        value = as_numpy(value)
    if isinstance(value, Operators | np.ndarray | np.generic):
        arrays.append(value)
        return Slot(len(arrays) - 1)
    if value is None or isinstance(value, int | float | str | slice | torch.dtype):
        return value
    raise TypeError(
        f"a converted model cannot take a {type(value).__name__}, only arrays, numbers, strings "
        "and None, or tuples, lists and dicts of them"
    )


def _placed(name: str, tensor: torch.Tensor, compute: Compute) -> Array | Parameter:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name} has no values yet; load the weights, or run a lazy module once")
    if tensor.is_complex() or (is_parameter and tensor.dtype not in _TRAINABLE):
        raise TypeError(
            f"{name} is {tensor.dtype}, but weights must be float32, float16 or bfloat16"
        )
    try:
        values = as_numpy(tensor.cpu())
        if tensor.dtype not in (*_TRAINABLE, torch.bool):
            values = operand_values(values)[0]
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert {name}: {error}") from None
    array = compute.array(values)
    return Parameter(array, requires_grad=tensor.requires_grad) if is_parameter else array


def convert(module: torch.nn.Module, device: str | DeviceInfo | Compute = "auto") -> Module:
    """An `nn.Module` on the device that computes as the torch module does, with copied weights.

    It has the same names, and starts in the same mode. The first call traces the forward pass, and
    refuses it if any part cannot run on the device.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(module).__name__}")
    compute = named_compute(device_of_this_rank() or device if device == "auto" else device)
    saved, made = module.state_dict(keep_vars=True), dict[int, Any]()

    def mirror(original: torch.nn.Module, prefix: str) -> Converted:
        if id(original) not in made:
            own = made[id(original)] = Converted()
            own._source, own.training = _Source(original, compute), original.training
            for name, tensor in _tensors_of(original).items():
                if id(tensor) not in made:
                    made[id(tensor)] = _placed(prefix + name, tensor, compute)
                setattr(own, name, made[id(tensor)])
            buffers = [x for x, _ in original.named_buffers(recurse=False, remove_duplicate=False)]
            own._buffers = tuple(name for name in buffers if prefix + name in saved)
            own._unsaved_buffers = tuple(name for name in buffers if prefix + name not in saved)
            for name, child in _children_of(original).items():
                setattr(own, name, mirror(child, f"{prefix}{name}."))
        result: Converted = made[id(original)]
        return result

    return mirror(module, "")
