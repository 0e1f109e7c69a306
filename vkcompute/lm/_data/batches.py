"""Each step's batch of examples, and its micro-batches of padded tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._models.causal_lm import IGNORED
from .tokenizing import Example

_BATCHES_SORTED_TOGETHER = 50


def batches(
    examples: Sequence[Example], size: int, seed: int, first: int
) -> Iterator[list[Example]]:
    """From step `first` on, without end. The examples of a batch have similar lengths."""
    epoch, skipped = divmod(first, -(-len(examples) // size))
    lengths, pool = np.array([x.length for x in examples]), size * _BATCHES_SORTED_TOGETHER
    while True:
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(len(examples))
        order = order[np.lexsort((lengths[order], np.arange(len(order)) // pool))]
        for start in rng.permutation(np.arange(0, len(order), size))[skipped:]:
            yield [examples[i] for i in order[start : start + size]]
        epoch, skipped = epoch + 1, 0


def bucket(length: int, longest: int) -> int:
    """The padded length of a sequence. There are four to each doubling, so recordings are few."""
    step = max(8, 1 << max(0, (length - 1).bit_length() - 3))
    return min(-(-length // step) * step, longest)


def micro_batch_rows(batch_size: int, length: int, most_tokens: int) -> int:
    """The rows of a micro-batch: for the fewest micro-batches, and then the least padding."""
    count = -(-batch_size // max(1, most_tokens // length))
    return -(-batch_size // count)


def micro_batch_groups(
    examples: Sequence[Example], batch_size: int, most_tokens: int, longest: int
) -> Iterator[tuple[list[Example], int, int]]:
    """Each micro-batch's examples, rows and length. There is one shape for each bucket."""
    waiting = sorted(examples, key=lambda x: x.length)
    while waiting:
        length = bucket(waiting[-1].length, longest)
        rows = micro_batch_rows(batch_size, length, most_tokens)
        yield [waiting.pop() for _ in range(min(rows, len(waiting)))], rows, length


def padded(examples: Sequence[Example], rows: int, length: int) -> tuple[Any, Any]:
    """Tokens and labels. The padding follows the tokens, where causal attention needs no mask."""
    tokens = np.zeros((rows, length), np.int32)
    labels = np.full_like(tokens, IGNORED)
    for row, example in enumerate(examples):
        end = len(example.tokens)
        tokens[row, :end], labels[row, :end] = example.tokens, example.labels
    return tokens, labels


def micro_batches(examples: Sequence[Example], *limits: int) -> Iterator[tuple[Any, Any]]:
    """The limits are those of `micro_batch_groups`."""
    return (padded(*group) for group in micro_batch_groups(examples, *limits))
