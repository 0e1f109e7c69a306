"""The base of layers and models."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._array import Array, prepare_move
from .._backend import DeviceInfo
from .._checks import flag
from .._compute import Compute, named_compute
from .._dtypes import HostArray
from .._interrupts import held
from .._parameter import Parameter
from .._tape import Tape, local
from . import _weights

if TYPE_CHECKING:
    from typing_extensions import Self

_SETTINGS = (bool, int, float, str, type(None))


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Lists and dicts give names as torch's ModuleList and ModuleDict do."""
    if isinstance(value, Module | Parameter | Array):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


class Module:
    """Subclass it and define `forward`.

    Its parameters and submodules are its attributes, or are in lists or dicts that are. Plain
    device arrays there move with it, and are not saved.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if local.tape is not None:
            self._guard(local.tape)
        return self.forward(*args, **kwargs)

    def _guard(self, tape: Tape) -> None:
        """A replay is good only while the settings and members that it used are in their places."""
        tape.watch(
            self, "training", *(k for k, v in vars(self).items() if isinstance(v, _SETTINGS))
        )

        def members() -> dict[str, Any]:
            return {
                name: m for key, value in vars(self).items() for name, m in _members(key, value)
            }

        def matters(member: Any) -> bool:
            """An array that `forward` only leaves behind does not."""
            return not isinstance(member, Array) or capture.uses(member._strided.memory)

        def unchanged() -> bool:
            now = members()
            if any(now.get(name) is not old and matters(old) for name, old in before.items()):
                return False
            return all(isinstance(now[name], Array) for name in now.keys() - before.keys())

        before, capture = members(), tape.capture
        tape.guards.append(unchanged)

    def _walk(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Any]]:
        """Everything in it, under each of its names. A module's own come before its children's."""
        members = [pair for name, v in vars(self).items() for pair in _members(prefix + name, v)]
        yield from ((name, value) for name, value in members if not isinstance(value, Module))
        for name, value in members:
            if isinstance(value, Module) and value is not self and value not in above:
                yield name, value
                yield from value._walk(f"{name}.", (*above, self))

    def _all(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in self._walk() if isinstance(value, kind)}

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """A parameter that is shared appears once, under its first name."""
        first: dict[int, tuple[str, Parameter]] = {}
        for name, parameter in self._all(Parameter).items():
            first.setdefault(id(parameter), (name, parameter))
        return list(first.values())

    def parameters(self) -> list[Parameter]:
        """Its own and those of the modules within, each once."""
        return [parameter for _, parameter in self.named_parameters()]

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in all modules within. Dropout follows it."""
        mode = flag("mode", mode)
        for module in (self, *self._all(Module).values()):
            if local.tape is not None:
                local.tape.will_assign(module, "training")
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, required: bool = True) -> Self:
        """With False, freeze all its parameters: they get no gradient, and cost no work for one."""
        for parameter in self.parameters():
            if local.tape is not None:
                local.tape.will_assign(parameter, "requires_grad")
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
        held_arrays = (*data, *(p.grad for p in parameters), *self._all(Array).values())
        move = prepare_move(held_arrays, compute)
        with held:
            for parameter, array in zip(parameters, data, strict=True):
                parameter.data = array
            move()
        return self

    def state_dict(self) -> dict[str, HostArray]:
        """A copy of the weights in NumPy, with torch's names and shapes."""
        return {name: np.array(p.data) for name, p in self._all(Parameter).items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take weights, ours or torch's. Without `strict`, names may be missing on either side.

        Everything is checked before anything changes.
        """
        _weights.restore(self._all(Parameter), state, strict)
        for module in (self, *self._all(Module).values()):
            module._after_loading()

    def _after_loading(self) -> None:
        pass

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights to a safetensors file, atomically."""
        _weights.save(self.state_dict(), path)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> None:
        """Take the weights in a safetensors file, ours or torch's."""
        self.load_state_dict(_weights.read(path), strict)

    def _arguments(self) -> str:
        return ""

    def __repr__(self) -> str:
        children = self._all(Module).items()
        parents = tuple(f"{name}." for name, _ in children)
        lines = "".join(f"\n{name}: {m!r}" for name, m in children if not name.startswith(parents))
        body = lines.replace("\n", "\n  ") + "\n" if lines else self._arguments()
        return f"{type(self).__name__}({body})"
