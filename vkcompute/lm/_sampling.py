"""The choice of each next token, which is made on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from .. import Array, Compute, ops
from ._errors import InputError

NOT_FINITE = -1  # in the place of a token


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


@dataclass(frozen=True)
class Sampling:
    """The arguments of `generate` that decide which tokens come, and how many."""

    max_tokens: int = 100
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        rules: list[tuple[str, Any, Callable[[Any], bool], str]] = [
            ("max_tokens", Integral, lambda x: x > 0, "a whole number above 0"),
            ("temperature", Real, lambda x: 0 <= x < inf, "0 or more"),
            ("top_p", Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
            ("top_k", Integral | None, lambda x: (x or 0) >= 0, "a whole number, or 0 for all"),
            ("repetition_penalty", Real, lambda x: 0 < x < inf, "above 0"),
            ("stop", object, lambda _: all(map(_is_text, self.stops)), "text that is not empty"),
            ("seed", Integral | None, lambda x: (x or 0) >= 0, "a whole number, 0 or more"),
        ]
        for name, kind, is_right, expected in rules:
            if not isinstance(value := getattr(self, name), kind) or not is_right(value):
                raise InputError(f"{name} must be {expected}, not {value!r}")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


class Sampler:
    """For one batch of sequences. It takes the steps in transformers' order."""

    def __init__(
        self, sampling: Sampling, compute: Compute, prompts: Sequence[list[int]], vocabulary: int
    ) -> None:
        self._sampling, self._seen = sampling, None
        if sampling.repetition_penalty != 1:
            seen = np.zeros((len(prompts), vocabulary), np.float32)
            for row, prompt in zip(seen, prompts, strict=True):
                row[prompt] = 1
            self._seen = compute.array(seen)

    def __call__(self, logits: Array, draws: Any) -> Array:
        """A column of tokens. `draws` is a column of random numbers, above 0 and up to 1."""
        sampling, seen = self._sampling, self._seen
        if seen is not None:
            penalty = sampling.repetition_penalty
            lowered = ops.where(logits > 0, logits / penalty, logits * penalty)
            logits = ops.where(seen > 0, lowered, logits)
        if not sampling.temperature:
            largest, tokens = ops.topk(logits, 1)
        elif sampling.top_k or sampling.top_p < 1:
            logits, order = ops.topk(logits, min(int(sampling.top_k or 2**31), logits.shape[1]))
            largest = logits[:, :1]
            tokens = ops.take_along_axis(order, self._drawn(logits - largest, draws))
        else:
            largest = logits.max(1, keepdims=True)
            tokens = self._drawn(logits - largest, draws)
        if seen is not None:
            seen[...] = ops.scatter_add(seen, tokens, 1.0, 1)
        return ops.where(abs(largest) < inf, tokens, NOT_FINITE)

    def _drawn(self, margins: Array, draws: Any) -> Any:
        """The place in each row. With `top_p` the rows must be sorted."""
        sharpness = min(1 / self._sampling.temperature, 1e30)  # so that it is finite in float32
        mass = ops.cumsum(ops.exp(margins * sharpness), 1)
        kept = mass[:, -1:]
        if (top_p := self._sampling.top_p) < 1:
            kept = ops.where(mass >= kept * top_p, mass, kept).min(1, keepdims=True)
        return (mass < kept * draws).sum(1, keepdims=True)
