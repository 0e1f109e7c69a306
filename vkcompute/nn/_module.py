"""The base of layers and models."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._array.array import Array, Parameter, backend_of
from .._array.compute import Compute, compute_on, named_compute, prepare_move
from .._array.modes import mode, no_grad, note_assignment
from .._base.checks import flag
from .._base.device_info import DeviceInfo
from .._base.dtypes import HostArray, is_trainable, named_type
from .._base.interrupts import held
from .._base.nests import leaves_of, walk
from .._engine.cpu import CPU
from . import _weights

if TYPE_CHECKING:
    from typing_extensions import Self


def _members(module: Module) -> list[tuple[str, Any]]:
    """Its own modules and parameters. Lists and dicts name them as torch's ModuleList does."""
    found = walk(vars(module))
    return [(".".join(map(str, path)), x) for path, x in found if isinstance(x, Module | Parameter)]


class LoadResult(NamedTuple):
    """The names that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it and define `forward`.

    Its parameters and submodules are its attributes, or are in lists or dicts that are. Plain
    device arrays there move with it, and are saved only if they are registered as buffers.
    """

    training = True
    _buffers: tuple[str, ...] = ()  # the names of those that are saved
    _unsaved_buffers: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if vars(self).get(name, getattr(type(self), name, self)) is not value:
                self._before_change(name)
            object.__setattr__(self, name, value)

        def __delattr__(self, name):
            self._before_change(name)
            object.__delattr__(self, name)

    def _before_change(self, name: str) -> None:
        note_assignment(self, name)
        if mode.checkpoint is not None:
            mode.checkpoint.note_assignment(vars(self), name)

    def _walk(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Any]]:
        """It and its modules and parameters, under each of their names. Its own come first."""
        members = [(prefix + name, value) for name, value in _members(self)]
        yield prefix[:-1], self
        yield from ((name, value) for name, value in members if not isinstance(value, Module))
        for name, value in members:
            if isinstance(value, Module) and value is not self and value not in above:
                yield from value._walk(f"{name}.", (*above, self))

    def _once_each(self, kind: type) -> list[tuple[str, Any]]:
        first: dict[int, tuple[str, Any]] = {}
        for name, value in self._walk():
            if isinstance(value, kind):
                first.setdefault(id(value), (name, value))
        return list(first.values())

    def _saved(self) -> dict[str, Any]:
        """The weights and buffers, under each of their names and in torch's order."""
        saved: dict[str, Any] = {}
        for path, module in self._walk():
            if isinstance(module, Module):
                own = [(name, p.data) for name, p in _members(module) if isinstance(p, Parameter)]
                own += [(name, getattr(module, name, None)) for name in module._buffers]
                saved |= {f"{path}.{name}".removeprefix("."): x for name, x in own if x is not None}
        return saved

    def named_modules(self) -> list[tuple[str, Module]]:
        """Itself, with the name "", and all the modules within, each once."""
        return self._once_each(Module)

    def register_buffer(self, name: str, array: Any, persistent: bool = True) -> None:
        """Make the attribute `name` an array that is saved and loaded, but not trained.

        Without `persistent` it is not saved. Host values go to the device that the module is on,
        float64 as float32.
        """
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"a buffer's name must be that of an attribute, not {name!r}")
        if hasattr(self, name) and name not in self._buffers + self._unsaved_buffers:
            raise ValueError(f"{type(self).__name__} already has an attribute {name!r}")
        if isinstance(array, Parameter):
            raise TypeError(f"buffer {name} got a Parameter; assign that as an attribute instead")
        if array is not None and not isinstance(array, Array):
            resident = [p.data for p in self.parameters() if isinstance(p.data, Array)]
            dtype = np.float32 if np.asarray(array).dtype == np.float64 else None
            array = compute_on(backend_of(resident[0]) if resident else CPU).array(array, dtype)
        saved, unsaved = (
            tuple(n for n in names if n != name) for names in (self._buffers, self._unsaved_buffers)
        )
        self._buffers = (*saved, name) if flag("persistent", persistent) else saved
        self._unsaved_buffers = unsaved if persistent else (*unsaved, name)
        setattr(self, name, array)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """A parameter that is shared appears once, under its first name."""
        return self._once_each(Parameter)

    def parameters(self) -> list[Parameter]:
        """Its own and those of the modules within, each once."""
        return [parameter for _, parameter in self.named_parameters()]

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in all modules within. Dropout follows it."""
        mode = flag("mode", mode)
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, required: bool = True) -> Self:
        """With False, freeze all its parameters: they get no gradient, and cost no work for one."""
        for parameter in self.parameters():
            parameter.requires_grad = required
        return self

    def zero_grad(self) -> None:
        """Set each parameter's `grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str | DeviceInfo | Compute) -> Self:
        """Move it, in place, with its gradients. Do this before making its optimizer."""
        compute, parameters = named_compute(device), self.parameters()
        data = [p.data if isinstance(p.data, Array) else compute.array(p.data) for p in parameters]
        values = [x for _, module in self.named_modules() for x in leaves_of(vars(module))]
        move = prepare_move([*data, *(p.grad for p in parameters), *values], compute)
        with held:
            for parameter, array in zip(parameters, data, strict=True):
                parameter.data = array
            move()
        return self

    def astype(self, dtype: Any) -> Self:
        """Convert its weights and its buffers of floats, in place, to float32, float16 or bfloat16.

        Gradients stay float32. Do this before making its optimizer.
        """
        if not (type_ := named_type(dtype)).is_shader_float:
            raise TypeError(f"a module's weights can be float32, float16 or bfloat16, not {type_}")
        converted: dict[int, tuple[Any, Any]] = {}  # What is shared stays so.

        def convert(x: Any) -> Any:
            if x is None or not is_trainable(x.dtype) or x.dtype == type_.dtype:
                return x
            if id(x) not in converted or converted[id(x)][0]() is not x:
                converted[id(x)] = weakref.ref(x), x.astype(type_.dtype)
            return converted[id(x)][1]

        with no_grad():
            for parameter in self.parameters():
                parameter.data = convert(parameter.data)
            for _, module in self.named_modules():
                for name in module._buffers + module._unsaved_buffers:
                    setattr(module, name, convert(getattr(module, name, None)))
        return self

    def state_dict(self) -> dict[str, HostArray]:
        """A copy of the weights and buffers in NumPy, with torch's names and shapes."""
        return {name: np.array(values) for name, values in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> LoadResult:
        """Take weights, ours or torch's. Without `strict`, names may be missing on either side.

        Everything is checked before anything changes. It returns the names that had no match.
        """
        result = LoadResult(*_weights.restore(self._saved(), state, strict))
        for _, module in self.named_modules():
            module._after_loading()
        return result

    def _after_loading(self) -> None:
        pass

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights to a safetensors file, atomically."""
        _weights.save(self.state_dict(), path)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> LoadResult:
        """Take the weights in a safetensors file, ours or torch's."""
        return self.load_state_dict(_weights.read(path), strict)

    def _arguments(self) -> str:
        """What its repr shows in brackets, as torch's `extra_repr`."""
        return ""

    def __repr__(self) -> str:
        children = [(name, m) for name, m in self._walk() if name and isinstance(m, Module)]
        parents = tuple(f"{name}." for name, _ in children)
        lines = "".join(f"\n{name}: {m!r}" for name, m in children if not name.startswith(parents))
        body = lines.replace("\n", "\n  ") + "\n" if lines else self._arguments()
        return f"{type(self).__name__}({body})"
