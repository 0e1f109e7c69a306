"""What a run minimizes: the loss of each target token, or that of each pair of answers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ... import Array, autocast, nn, ops
from .._data.batches import micro_batch_groups, micro_batches, padded
from .._data.dataset import target_count
from .._data.tokenizing import Example
from .._models.causal_lm import CausalLM
from .settings import Settings


def _in_precision(precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "float32" else autocast(precision)


class NextToken:
    """Supervised fine-tuning. Each target has the same weight, whichever example has it."""

    names: tuple[str, ...] = ("loss",)  # of what `sums` gives
    sequences = 1  # in an example
    uses_dropout = True

    def count(self, examples: Sequence[Example]) -> int:
        """What the sums are divided by."""
        return target_count(examples)

    def micro_batches(self, examples: Sequence[Example], *limits: int) -> Iterator[tuple[Any, ...]]:
        """The arrays that `sums` takes. The first has the tokens."""
        return micro_batches(examples, *limits)

    def like_a_micro_batch(self, rows: int, length: int) -> tuple[Any, ...]:
        return (np.zeros((rows, length), np.int32),) * 2

    def sums(self, model: CausalLM, precision: str, *arrays: Any) -> tuple[Array, ...]:
        with _in_precision(precision):
            return (model.loss(arrays[0], arrays[1], reduction="sum"),)


class Preference(NextToken):
    """DPO (Rafailov and others, 2023), with TRL's default loss: −log sigmoid(margin).

    A pair's *score* is the log-probability of its chosen answer less that of its rejected one. Its
    *margin* is beta times how far that has risen since the run began.
    """

    names = "loss", "margin", "accuracy"
    sequences = 2
    uses_dropout = False

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self.reference: dict[int, float] = {}  # the first score of each pair, by its id

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def pairs(self, examples: Sequence[Example], *limits: int) -> Iterator[tuple[Any, Any, Any]]:
        """Some of the pairs, with their tokens and labels. Each rejected row follows its chosen."""
        batch_size, most_tokens, longest = limits
        for pairs, rows, length in micro_batch_groups(
            examples, batch_size, most_tokens // 2, longest
        ):
            sequences = [x for pair in pairs for x in pair.sequences]
            yield pairs, *padded(sequences, 2 * rows, length)

    def micro_batches(self, examples: Sequence[Example], *limits: int) -> Iterator[tuple[Any, ...]]:
        for pairs, tokens, labels in self.pairs(examples, *limits):
            reference, weights = np.zeros((2, len(tokens) // 2), np.float32)
            reference[: len(pairs)] = [self.reference[id(pair)] for pair in pairs]
            weights[: len(pairs)] = 1
            yield tokens, labels, reference, weights

    def like_a_micro_batch(self, rows: int, length: int) -> tuple[Any, ...]:
        return *super().like_a_micro_batch(2 * rows, length), *np.zeros((2, rows), np.float32)

    def scores(self, model: CausalLM, precision: str, tokens: Any, labels: Any) -> Array:
        with _in_precision(precision):
            losses = model.loss(tokens, labels, reduction="none").sum(1)
        return losses[1::2] - losses[::2]

    def sums(self, model: CausalLM, precision: str, *arrays: Any) -> tuple[Array, ...]:
        tokens, labels, reference, weights = arrays
        margins = self.beta * (self.scores(model, precision, tokens, labels) - reference)
        # A row that only fills the micro-batch has a margin of 0, and a weight of 0 too.
        loss = nn.binary_cross_entropy_with_logits(margins, weights, weights, reduction="sum")
        return loss, margins.detach().sum(), ops.where(margins > 0, 1.0, 0.0).sum()


def objective_of(settings: Settings) -> NextToken:
    return NextToken() if settings.beta is None else Preference(settings.beta)
