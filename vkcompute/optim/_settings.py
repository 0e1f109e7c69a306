"""The settings of a parameter group, and the check of each by name."""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import numpy as np

from ..learning._numbers import below_one, flag, non_negative, up_to_one

Settings = dict[str, Any]


def _betas(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list | np.ndarray) or np.shape(value)[:1] != (2,):
        raise TypeError(f"{name} must be a pair, not {value!r}")
    return below_one("betas[0]", value[0]), below_one("betas[1]", value[1])


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": non_negative,
    "eps": non_negative,
    "weight_decay": non_negative,
    "momentum": non_negative,
    "dampening": up_to_one,
    "alpha": up_to_one,
    "beta": below_one,
    "betas": _betas,
    "amsgrad": flag,
    "centered": flag,
    "decoupled_weight_decay": flag,
    "nesterov": flag,
    "maximize": flag,
    "clear_grad": flag,
}

# Settings that every optimizer has, with their defaults.
COMMON: Settings = {"maximize": False, "clear_grad": False}

# What other libraries call them.
_SYNONYMS = {"learning_rate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas"}


@lru_cache(maxsize=256)
def intended(key: str, known: tuple[str, ...]) -> str | None:
    """The known name that `key` is probably a slip for."""
    from difflib import get_close_matches

    plain = key.lower().replace("-", "_")
    if _SYNONYMS.get(plain) in known:
        return _SYNONYMS[plain]
    # A name that is longer by a word, like a scheduler's max_momentum, is another name.
    near = [name for name in known if abs(len(name) - len(plain)) <= 2]
    shuffled = (name for name in near if sorted(name) == sorted(plain))
    return next(shuffled, None) or next(iter(get_close_matches(plain, near, 1, 0.8)), None)


def refuse_unknown_options(owner: str, options: Collection[str], known: tuple[str, ...]) -> None:
    for key in options:
        if key not in known:
            guess = intended(key, known)
            hint = f"; did you mean {guess!r}?" if guess else ""
            raise TypeError(f"{owner} has no option {key!r}{hint}")


def refuse_misspelt_keys(group: Settings, known: tuple[str, ...]) -> None:
    """Other extra keys are the caller's own, and are kept."""
    for key in group.keys() - known:
        if isinstance(key, str) and (guess := intended(key, known)):
            raise ValueError(f"a parameter group has the key {key!r}; did you mean {guess!r}?")
