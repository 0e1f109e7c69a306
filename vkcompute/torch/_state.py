"""`optimizer.state` as torch users know it: a dict of dicts of tensors."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from .. import optim
from ._tensors import as_tensors


def _marks(state: dict[str, Any]) -> dict[str, Any]:
    return {key: (id(value), getattr(value, "_version", value)) for key, value in state.items()}


class State(MutableMapping[torch.Tensor, Any]):
    """The real state is on the device. This lends out copies, and takes edited ones back."""

    def __init__(self, core: optim.Optimizer) -> None:
        self._core = core
        self._lent: dict[torch.Tensor, tuple[dict[str, Any], Any]] = {}

    def __getitem__(self, parameter: torch.Tensor) -> dict[str, Any]:
        if parameter not in self._lent:
            copies = as_tensors(dict(self._core.state[parameter]))
            # The originals are kept, so that no new tensor can take one's id.
            self._lent[parameter] = copies, (_marks(copies), [*copies.values()])
        return self._lent[parameter][0]

    def __setitem__(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        self._core.state[parameter]  # It raises for a stranger.
        self._lent[parameter] = state, (None, None)

    def __delitem__(self, parameter: torch.Tensor) -> None:
        self._lent.pop(parameter, None)
        del self._core.state[parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._core.state or bool(self._lent.get(parameter, [None])[0])

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([p for group in self._core.param_groups for p in group["params"] if p in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        self._lent.clear()
        self._core.state.clear()

    def take_back(self) -> None:
        edited = {
            p: state for p, (state, (marks, _)) in self._lent.items() if _marks(state) != marks
        }
        if edited:
            snapshot = self._core.state_dict()
            params = (p for group in self._core.param_groups for p in group["params"])
            snapshot["state"] |= {i: edited[p] for i, p in enumerate(params) if p in edited}
            self._core.load_state_dict(snapshot)
        self._lent.clear()
