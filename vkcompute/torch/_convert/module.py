"""A torch module's mirror: its weights on our device, under the same names."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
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
from .._tensors import as_numpy
from .attributes import Snapshot
from .hazards import Refusal, memory_of, problems_of_weights
from .program import Program
from .tracing import Example, ModelState, Slot, free_axes, in_state, trace

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_PROGRAMS = 32
_NARROW = ("uint8", "int8", "int16")
_OURS = ("training", "_buffers")  # attributes that both kinds of module have
_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


def _example(x: Array, given: Any = None) -> Example:
    """Whatever the weights' type, activations are float32. Narrow integers wrap around."""
    dtype = torch.bool if is_mask(x) else torch.int64 if is_integer(x) else torch.float32
    own = (x if given is None else given).dtype.name
    return Example(x.shape, getattr(torch, own) if own in _NARROW else dtype, x.requires_grad)


class _Traced(NamedTuple):
    signature: object  # all that the trace depends on, but for the shapes
    shapes: list[Shape]
    program: Program


class _Source:
    """The torch module as it was when converted, and its programs."""

    def __init__(self, module: torch.nn.Module, compute: Compute) -> None:
        self._module, self._home, self._snapshot = module, compute, Snapshot(module)
        self._children, self._tensors = _children_of(module), _tensors_of(module)
        self._traces = deque[_Traced](maxlen=_MOST_PROGRAMS)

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

    def _state(self) -> tuple[dict[str, Array], ModelState]:
        """Its arrays under each of their names, and what a trace may know of it."""
        modules, tied = [*self._mirrored()], dict[int, tuple[Any, list[str]]]()
        for path, module in modules:
            for name in module._source._tensors:
                value = getattr(module, name)
                tied.setdefault(id(value), (value, []))[1].append(f"{path}.{name}".lstrip("."))
        by_name, tensors = dict[str, Array](), []
        for value, names in tied.values():
            (array,) = arrays(value)
            by_name |= dict.fromkeys(names, array)
            tensors.append((tuple(names), _example(array)))
        training = tuple((path, module.training) for path, module in modules)
        return by_name, ModelState(training, tuple(tensors))

    def _with_original(self, state: ModelState, use: Callable[[], Any]) -> Any:
        snapshots = [module._source._snapshot for _, module in self._mirrored()]
        return outside_capture(partial(in_state, state, snapshots, use))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the torch module takes, with NumPy, torch or device arrays for tensors."""
        given: list[Any] = []
        arguments = map_nest(partial(_with_slot, given), (args, dict(sorted(kwargs.items()))))
        weights, state = self._state()
        placed = [*weights.values(), *(x for x in given if isinstance(x, Operators))]
        backend = backend_for(placed) if placed else backend_behind(self._source._home)
        inputs = [as_array(backend, x) for x in given]
        program = self._program(state, arguments, [*map(_example, inputs, given)])
        return program.run(backend, weights, inputs)

    def _program(self, state: ModelState, arguments: Any, examples: list[Example]) -> Program:
        model, traces = self._source._module, self._source._traces
        # By its text, 1 is not 1.0 or True, and NaN is NaN.
        signature = state, repr(arguments), [(len(x.shape), *x[1:]) for x in examples]
        shapes, alike = [x.shape for x in examples], [x for x in traces if x.signature == signature]
        for traced in alike:
            if traced.program.fits(shapes):
                return traced.program
        tensors = [x for _, own in self._mirrored() for x in own._source._tensors.values()]
        originals = {*map(memory_of, tensors)} - {None}
        free = free_axes(shapes, [x.shapes for x in alike])
        program: Program = self._with_original(
            state, lambda: Program(model, trace(model, originals, arguments, examples, free))
        )
        traces.appendleft(_Traced(signature, shapes, program))
        if len(traces) == _MOST_PROGRAMS:
            warn_once(
                f"{type(model).__name__} has been traced {_MOST_PROGRAMS} times. Pass numbers that "
                "change as arrays, write x.shape[0] for len(x), and pad inputs to fewer shapes."
            )
        return program

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        if source and name in source._snapshot.attributes and name not in _OURS:
            raise AttributeError(
                f"the forward pass would not see a new {name}; set it on the torch model, and "
                "convert that"
            )
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        """As the torch module's own, which may freeze some parts, or keep them in evaluation."""
        original, mode = self._source._module, flag("mode", mode)
        if all(type(x).train is torch.nn.Module.train for x in original.modules()):
            return super().train(mode)

        def effects() -> tuple[dict[str, bool], dict[str, bool]]:
            modules = dict(original.named_modules(remove_duplicate=False))
            before = {path: Snapshot(module) for path, module in modules.items()}
            original.train(mode)
            for path, snapshot in before.items():
                for name, _ in snapshot.changes():
                    raise Error(
                        f"train({mode}) changes {f'{path}.{name}'.lstrip('.')}, which the forward "
                        "pass would not see; call it on the torch model, and convert that"
                    )
            trained = {name: p.requires_grad for name, p in original.named_parameters()}
            return {path: module.training for path, module in modules.items()}, trained

        training, trained = self._with_original(self._state()[1], effects)
        for path, module in self._mirrored():
            module.training = training[path]
        for name, parameter in self.named_parameters():
            parameter.requires_grad = trained.get(name, parameter.requires_grad)
        return self

    def state_dict(self) -> dict[str, HostArray]:
        """bfloat16 comes as float32, which loses nothing, since torch cannot take NumPy's."""
        state = super().state_dict()
        return {name: widened(x) if x.dtype.name == "bfloat16" else x for name, x in state.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        _weights.save(super().state_dict(), path)

    def __getitem__(self, key: int | str) -> Any:
        """As in a Sequential, ModuleList or ModuleDict."""
        names = [*(self._source._children or self._source._tensors)]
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


def convert(module: torch.nn.Module, device: str | DeviceInfo | Compute | None = None) -> Module:
    """An `nn.Module` on the device that computes as the torch module does, with copied weights.

    It has the same names, and starts in the same mode. The first call traces the forward pass, and
    refuses it if any part cannot run on the device.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(module).__name__}")
    compute = named_compute(device)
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

    converted = mirror(module, "")
    if problems := [*problems_of_weights(module)]:
        raise Refusal(module, problems)
    return converted
