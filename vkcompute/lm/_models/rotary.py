"""Rotary positions: how fast each pair of a head's features turns."""

from collections.abc import Callable
from math import ceil, floor, inf, log, sqrt
from typing import Any

import numpy as np

from .._errors import require_setting

Settings = dict[str, Any]  # transformers' rope_parameters


def _llama3(rope: Settings, frequencies: Any) -> Any:
    """Pairs that turn only a few times in the original context are slowed by the factor."""
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return kept + (1 - kept) / rope["factor"]


def _yarn(rope: Settings, frequencies: Any) -> Any:
    """The same idea, with a ramp over the pairs' numbers (Peng and others, 2023)."""
    pairs, context = len(frequencies), rope["original_max_position_embeddings"]
    fast, slow = (
        pairs * log(context / (2 * np.pi * turns)) / log(rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        fast, slow = floor(fast), ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
    return 1 - slowed + slowed / rope["factor"]


def _proportional(rope: Settings, frequencies: Any) -> Any:
    """Only the first pairs turn, as fast as they would if all did."""
    pairs = len(frequencies)
    turns = np.arange(pairs) < int(rope.get("partial_rotary_factor", 1) * pairs)
    return turns / rope["factor"]


# By rope_type, what multiplies each frequency.
_FACTORS: dict[str, Callable[[Settings, Any], Any]] = {
    "default": lambda rope, _: 1,
    "linear": lambda rope, _: 1 / rope["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": lambda rope, _: 1 / np.array(rope["short_factor"]),
    "proportional": _proportional,
}


def _magnitude(rope: Settings) -> float:
    """Of the cosines and sines. Above 1, it sharpens attention over a stretched context."""
    kind, growth = rope["rope_type"], log(max(1, rope["factor"]))
    if kind not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if kind == "longrope":
        return sqrt(1 + growth / log(rope["original_max_position_embeddings"]))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    above, below = (above, below) if above and below else (1, 0)
    return float((1 + 0.1 * above * growth) / (1 + 0.1 * below * growth))


class Rotary:
    def __init__(self, settings: Settings, head_size: int, longest: int) -> None:
        require_setting("rope_type", kind := settings.get("rope_type"), *_FACTORS)
        original = settings.get("original_max_position_embeddings") or longest
        self.settings = rope = settings | dict(factor=settings.get("factor") or longest / original)
        share = 1 if kind == "proportional" else rope.get("partial_rotary_factor") or 1
        self.size = int(head_size * share)  # of the features that are in pairs
        self.unscaled = rope["rope_theta"] ** (-np.arange(0, self.size, 2) / self.size)
        self.frequencies = self.unscaled * _FACTORS[str(kind)](rope, self.unscaled)
        self.magnitude = _magnitude(rope)
        # Qwen's recipe for YaRN leaves max_position_embeddings as it was.
        self.longest = int(original * rope["factor"]) if kind == "yarn" else longest
        # With LongRoPE, all the positions of a longer sequence turn at other speeds.
        self.longest_short = original if kind == "longrope" else inf

    def table(self, positions: Any, lengths: Any) -> Any:
        """The cosines and sines, as (batch, length, 2, pairs). `lengths` are the sequences'."""
        frequencies = self.frequencies
        if self.longest_short < inf:
            is_long = lengths[:, None, None] > self.longest_short
            frequencies = np.where(
                is_long, self.unscaled / self.settings["long_factor"], frequencies
            )
        # The angles are rounded to float32, as they were in pre-training.
        angles = positions[..., None].astype(np.float32) * frequencies.astype(np.float32)
        return np.stack([np.cos(angles), np.sin(angles)], 2) * np.float32(self.magnitude)
