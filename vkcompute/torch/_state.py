"""`optimizer.state` as torch users know it: a dict of dicts of tensors."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from .. import optim
from .._base.nests import leaves_of
from ..optim._optimizer import core_of
from ..optim._state import AVERAGE
from ._compiling import untraced
from ._tensors import as_tensors


def plain_numbers(inner: optim.Optimizer) -> tuple[str, ...]:
    """The state that torch's class does not keep as tensors."""
    if isinstance(inner, optim.SparseAdam):
        return ("step",)
    return optim.LBFGS.numbers if isinstance(inner, optim.LBFGS) else ()


def _same(lent: dict[str, Any], current: dict[str, Any]) -> bool:
    if lent.keys() != current.keys():
        return False
    given, own = ([*leaves_of([state[key] for key in current])] for state in (lent, current))
    pairs = zip(map(torch.as_tensor, given), map(torch.as_tensor, own), strict=False)
    return len(given) == len(own) and all(torch.equal(*pair) for pair in pairs)


class State(MutableMapping[torch.Tensor, Any]):
    """The real state is on the device. This lends out copies, and takes edited ones back."""

    def __init__(self, inner: optim.Optimizer) -> None:
        self._inner = inner
        self._lent: dict[torch.Tensor, dict[str, Any]] = {}
        self._foreign: dict[torch.Tensor, dict[str, Any]] = {}  # what wrappers keep here
        algorithm = core_of(inner).algorithm
        self._known = {"step", AVERAGE, *algorithm.numbers, *(x.name for x in algorithm.states)}
        if isinstance(inner, optim.LBFGS):
            self._known |= {"old_dirs", "old_stps", "d", "prev_flat_grad", "ro", "al"}

    def _copies(self, parameter: torch.Tensor) -> dict[str, Any]:
        return as_tensors(dict(self._inner.state[parameter]), plain_numbers(self._inner))

    @untraced
    def __getitem__(self, parameter: torch.Tensor) -> dict[str, Any]:
        if parameter not in self._lent:
            self._lent[parameter] = self._copies(parameter) | self._foreign.get(parameter, {})
        return self._lent[parameter]

    @untraced
    def __setitem__(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        self._inner.state[parameter]  # It raises for a stranger.
        self._lent[parameter] = state

    @untraced
    def __delitem__(self, parameter: torch.Tensor) -> None:
        self._lent.pop(parameter, None)
        self._foreign.pop(parameter, None)
        del self._inner.state[parameter]

    @untraced
    def __contains__(self, parameter: Any) -> bool:
        held = self._lent.get(parameter) or self._foreign.get(parameter)
        return parameter in self._inner.state or bool(held)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([p for group in self._inner.param_groups for p in group["params"] if p in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    @untraced
    def clear(self) -> None:
        self._lent.clear()
        self._foreign.clear()
        self._inner.state.clear()

    def take_back(self) -> None:
        edited = {}
        for parameter, lent in self._lent.items():
            ours = {key: v for key, v in lent.items() if key.partition(".")[0] in self._known}
            self._foreign[parameter] = {key: v for key, v in lent.items() if key not in ours}
            if not _same(ours, self._copies(parameter)):
                edited[parameter] = ours
        if edited:
            snapshot = self._inner.state_dict()
            params = (p for group in self._inner.param_groups for p in group["params"])
            snapshot["state"] |= {i: edited[p] for i, p in enumerate(params) if p in edited}
            self._inner.load_state_dict(snapshot)
        self._lent.clear()
