"""What it takes to open data that earlier releases saved."""

import sys
from collections.abc import Iterator
from typing import Any

# Each current module, and the old names under which pickles refer to it.
_OLD_MODULES = {
    "_base.device_info": ["_backend"],
    "_base.errors": ["_errors"],
    "_array.array": ["_parameter"],
    "learning": ["learning._learning_namespace"],
    "optim._schedule": ["optim._loss_scale", "optim._plateau"],
    "optim._adam": ["optim._adam_variants", "optim._schedule_free"],
    "optim._elementwise": [f"optim._{x}" for x in ("adagrad", "lion", "rmsprop", "rprop", "sgd")],
}


def keep_old_modules() -> None:
    """Call once the package is imported."""
    for new, olds in _OLD_MODULES.items():
        for old in olds:
            sys.modules[f"{__package__}.{old}"] = sys.modules[f"{__package__}.{new}"]


def migrate_checkpoint_from_1(document: dict[str, Any]) -> None:
    for saved in (saved for group in document["groups"] for saved in group["parameters"]):
        product = saved.pop("mu_product")
        saved["numbers"] = {} if product is None else {"mu_product": product}


def iterators_of_0_1_0(groups: Any, saved_groups: Any, names: Any) -> Iterator[tuple[Any, float]]:
    """Each iterator among a pickled torch optimizer's settings, with its value for the next step.

    That is all that release 0.1.0 saved of it.
    """
    for group, shown in zip(groups, saved_groups, strict=True):
        shown = shown | {"lr": shown["lr"] / (shown["lr_scale"] or 1)}
        pairs = [(group[name], shown[name]) for name in names]
        pairs += zip(group.get("betas", ()), shown.get("betas", ()), strict=True)
        yield from (pair for pair in pairs if isinstance(pair[0], Iterator))
