"""The loss of a model on data."""

from typing import Any

from ._data.batches import micro_batches
from ._data.dataset import Dataset, Reading, check_vocabulary, joined, target_count
from ._data.sources import Data, locate_held_out
from ._generation import inference
from ._models.causal_lm import CausalLM
from ._reporting import progress

_MOST_ROWS, _MOST_TOKENS = 8, 1024  # in a micro-batch


def evaluate(model: CausalLM, tokenizer: Any, data: Data, **options: Any) -> float:
    """The mean loss of the tokens that `finetune` would learn.

    Of data with a validation or test split, it takes that. Of a pair it takes the chosen answer.
    The options are `read_examples`'s.
    """
    source = locate_held_out(data)
    reading = Reading(**options).for_source(source, model.longest)
    dataset = Dataset(source, tokenizer, reading)
    dataset.report()
    examples, total = [x._replace(rejected=None) for x in joined(dataset.rows)], 0.0
    check_vocabulary(examples, model.config.vocab_size)
    batches = micro_batches(examples, min(_MOST_ROWS, len(examples)), _MOST_TOKENS, model.longest)
    with (
        inference(model),
        progress(total=len(examples), unit=" examples", delay=1, leave=False) as bar,
    ):
        for tokens, labels in batches:
            total += float(model.loss(tokens, labels, reduction="sum"))
            bar.update(min(len(tokens), len(examples) - bar.n))
    return total / target_count(examples)
