"""The examples of a run: those to train on, and those that are held out."""

from typing import Any, NamedTuple

from .._data.dataset import Dataset, Reading, check_vocabulary, joined
from .._data.sources import locate, locate_held_out
from .._data.template import PLAIN_TEMPLATE, read_template
from .._data.tokenizing import Example
from .._errors import InputError
from .._models.causal_lm import CausalLM
from .._reporting import log
from . import format_1
from .settings import Options


class Examples(NamedTuple):
    training: list[Example]
    held_out: list[Example]
    max_length: int
    is_chat: bool
    are_pairs: bool
    has_known_digest: bool  # False where a run of format 1 made other tokens of the same rows


def prepare_examples(
    model: CausalLM,
    tokenizer: Any,
    options: Options,
    reading: Reading,
    seed: int,
    is_format_1: bool,
) -> Examples:
    """It reports on them, and gives the model and its tokenizer the template that they use."""
    if options.chat_template is not None:
        model.chat_template = tokenizer.chat_template = read_template(
            options.chat_template, tokenizer
        )
    source, validation = locate(options.data)
    if options.held_out is not None:
        validation = locate_held_out(options.held_out)
    reading = reading.for_source(source, model.longest)
    columns = format_1.columns(reading) if is_format_1 else None
    datasets = [dataset := Dataset(source, tokenizer, reading, columns)]
    dataset.report()
    if dataset.uses_chat_template and not tokenizer.chat_template:
        log.warning(
            "The model has no chat template, so it gets a plain one, which is saved with it."
        )
        model.chat_template = tokenizer.chat_template = PLAIN_TEMPLATE
    if validation is None:
        training, held_out = format_1.split(dataset, seed) if is_format_1 else dataset.split(seed)
    else:
        datasets.append(Dataset(validation, tokenizer, reading, columns))
        datasets[1].report()
        if datasets[1].has_pairs != dataset.has_pairs:
            raise InputError(
                "the training data and the held-out data must both have chosen and rejected "
                "answers, or neither"
            )
        training, held_out = (joined(x.rows) for x in datasets)
        seen = {x.tokens.tobytes() for x in training}
        if both := sum(x.tokens.tobytes() in seen for x in held_out):
            log.warning("  Also in the training data, so not really held out: %d examples.", both)
    check_vocabulary(training + held_out, model.config.vocab_size)
    has_changed = is_format_1 and any(format_1.had_other_tokens(x, tokenizer) for x in datasets)
    return Examples(
        training,
        held_out,
        reading.max_length or 0,
        dataset.uses_chat_template,
        dataset.has_pairs,
        not has_changed,
    )
