"""Lets a pickled or copied optimizer go on with iterators that were partly used before."""

from collections.abc import Iterator
from typing import Any

from .. import optim
from ..optim._timeline import Drawn


def continue_iterators(core: optim.Optimizer, state: dict[str, Any]) -> None:
    """`state` is what the optimizer's `__getstate__` gave."""
    core._timeline.continue_from(state["drawn"] if "drawn" in state else _inferred(core, state))


def _inferred(core: optim.Optimizer, state: dict[str, Any]) -> Iterator[Drawn]:
    """Release 0.1.0 saved only each iterator's last value, as the number for the next step."""
    for group, shown in zip(core.param_groups, state["saved"]["param_groups"], strict=True):
        shown = shown | {"lr": shown["lr"] / (shown["lr_scale"] or 1)}
        pairs = [(group[name], shown[name]) for name in core.defaults]
        pairs += zip(group.get("betas", ()), shown.get("betas", ()), strict=True)
        for setting, number in pairs:
            if isinstance(setting, Iterator):
                drawn = Drawn(setting, [number])
                drawn.start = core.steps_taken
                yield drawn
