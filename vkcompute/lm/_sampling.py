"""The choice of each next token, which is made on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from .. import Array, Compute, ops
from ._errors import InputError

NOT_FINITE = -1  # in the place of a token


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
        for name, is_right, expected in [
            (
                "max_tokens",
                isinstance(self.max_tokens, int) and self.max_tokens > 0,
                "a whole number above 0",
            ),
            ("temperature", 0 <= self.temperature < inf, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            (
                "top_k",
                isinstance(self.top_k or 0, int) and (self.top_k or 0) >= 0,
                "a whole number, or 0 for all",
            ),
            ("repetition_penalty", 0 < self.repetition_penalty < inf, "above 0"),
            ("stop", all(isinstance(x, str) and x for x in self.stops), "text that is not empty"),
            ("seed", (self.seed or 0) >= 0, "0 or more"),
        ]:
            if not is_right:
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)!r}")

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
            logits, order = ops.topk(logits, min(sampling.top_k or 2**31, logits.shape[1]))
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
