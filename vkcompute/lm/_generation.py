"""Text from a model, a token at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import isfinite
from typing import Any

import numpy as np

from .. import Error, no_grad
from ._chat import Tokenizing
from ._errors import InputError
from ._model import CausalLM

_PROMPT_PIECE = 256  # tokens at once, which bounds the memory that a long prompt takes
_CONTEXT = 8


def _sample(logits: Any, temperature: float, top_p: float, rng: np.random.Generator) -> int:
    if not np.isfinite(logits).all():
        raise Error("the model's logits are not finite, so its weights or adapter are damaged")
    if not temperature:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")
    mass = np.exp((logits[order] - np.float64(logits.max())) / temperature).cumsum()
    kept = mass[np.searchsorted(mass, top_p * mass[-1])]
    return int(order[np.searchsorted(mass, rng.random() * kept)])


def _tokens(
    model: CausalLM, prompt: list[int], count: int, choose: Callable[[Any], int]
) -> Iterator[int]:
    cache = model.new_cache(len(prompt) + count - 1)

    def next_logits(tokens: Any, positions: Any) -> Any:
        return model.next_logits(tokens, positions, cache)

    for start in range(0, len(prompt), _PROMPT_PIECE):
        piece = np.array(prompt[start : start + _PROMPT_PIECE])
        logits = next_logits(piece, start + np.arange(len(piece)))
    # The position is an array, so that one recording serves them all.
    step = model.compute.capture(next_logits, static=True)
    yield (token := choose(logits.numpy()))
    for position in range(len(prompt), len(prompt) + count - 1):
        yield (token := choose(step(np.array([token]), np.array([position])).numpy()))


def generate(
    model: CausalLM,
    tokenizer: Any,
    prompt: str | Sequence[Mapping[str, str]],
    max_tokens: int = 100,
    temperature: float = 0.0,
    *,
    top_p: float = 1.0,
    seed: int | None = None,
    on_text: Callable[[str], object] | None = None,
) -> str:
    """The text that continues a prompt, or the assistant's answer to a list of messages.

    At a temperature of 0 it takes the likeliest token. Above that it draws from the likeliest ones
    that together have the probability `top_p`. `on_text` gets each piece as soon as it is known.
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise InputError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
    if not isfinite(temperature) or temperature < 0:
        raise InputError(f"the temperature must be 0 or more, not {temperature!r}")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    tokenizing, longest = Tokenizing(tokenizer), model.dimensions.longest
    ids, is_text = tokenizing.prompt(prompt), isinstance(prompt, str)
    if not 0 < len(ids) <= longest:
        raise InputError(f"the prompt has {len(ids):,} tokens; this model takes 1 to {longest:,}")
    stops = {*model.end_tokens(), *tokenizing.end, *([] if is_text else tokenizing.end_of_turn())}
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    # Without the tokens before it, a continuation would lose its first space.
    tokens = ids[-_CONTEXT:] if is_text else []
    skipped = len(decode(tokens))
    rng, count = np.random.default_rng(seed), min(max_tokens, longest + 1 - len(ids))
    modes = [(module, module.training) for _, module in model.named_modules()]
    text, shown = "", 0
    try:
        with no_grad():
            for token in _tokens(
                model.eval(), ids, count, lambda x: _sample(x, temperature, top_p, rng)
            ):
                if token in stops:
                    break
                tokens.append(token)
                text = decode(tokens)[skipped:]
                # A token may end in the middle of a character.
                if on_text and text[shown:] and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                    on_text(text[shown:])
                    shown = len(text)
    finally:
        for module, training in modes:
            module.training = training
    if on_text and text[shown:]:
        on_text(text[shown:])
    return text
