"""Text from a model, a token at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from math import inf
from typing import Any

import numpy as np

from .. import Error, no_grad
from ._data.tokenizing import Tokenizing
from ._errors import InputError
from ._models.causal_lm import CausalLM, KeyValueCache
from ._reporting import log

_PROMPT_PIECE = 256  # tokens at once, which bounds the memory that a long prompt takes
_BROKEN = "\N{REPLACEMENT CHARACTER}"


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

    def choose(self, logits: Any, earlier: Sequence[int], rng: np.random.Generator) -> int:
        """With the steps in transformers' order."""
        if not np.isfinite(logits).all():
            raise Error("the model's logits are not finite, so its weights or adapter are damaged")
        if (penalty := self.repetition_penalty) != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(seen > 0, seen / penalty, seen * penalty)
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        mass = np.exp((logits[order] - np.float64(logits.max())) / self.temperature).cumsum()
        kept = mass[np.searchsorted(mass, self.top_p * mass[-1])]
        return int(order[np.searchsorted(mass, rng.random() * kept)])


@contextmanager
def inference(model: CausalLM) -> Iterator[None]:
    """Without dropout or gradients. Afterwards each module is in the mode that it was in."""
    modes = [(module, module.training) for _, module in model.named_modules()]
    try:
        model.eval()
        with no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _decoded(tokenizer: Any, before: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """In pieces of whole characters. Without the tokens before it, one could lose a space."""
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    known, waiting, piece = decode(before), list[int](), ""
    for token in tokens:
        waiting.append(token)
        text = decode(before + waiting)
        # One wrong byte token spoils all those beside it, even the ones of earlier characters.
        piece = text[len(known) :] if text.startswith(known) else decode(waiting)
        if piece and not piece.endswith(_BROKEN):
            yield piece
            before, known, waiting, piece = waiting, decode(waiting), [], ""
    if piece:
        yield piece


def _until(stops: Sequence[str], pieces: Iterator[str]) -> Iterator[str]:
    """It holds back what may turn out to be the start of a stop string."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


class Generator:
    """It keeps the keys and values of the last prompt and answer, for a next that starts alike."""

    def __init__(self, model: CausalLM, tokenizer: Any, sampling: Sampling) -> None:
        self._model, self._sampling, self.tokenizing = model, sampling, Tokenizing(tokenizer)
        self._rng = np.random.default_rng(sampling.seed)
        self._cache: KeyValueCache | None = None
        self._cached: list[int] = []

    def text(
        self, prompt: list[int], is_chat: bool, on_text: Callable[[str], object] | None = None
    ) -> str:
        """What follows these tokens."""
        model, tokenizing = self._model, self.tokenizing
        longest = model.dimensions.longest
        if not 0 < len(prompt) <= longest:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens; this model takes 1 to {longest:,}"
            )
        ends = tokenizing.ends(is_chat, model.end_tokens())
        count = min(self._sampling.max_tokens, longest + 1 - len(prompt))
        tokens = takewhile(lambda token: token not in ends, self._tokens(prompt, count))
        pieces = []
        with inference(model):
            decoded = _decoded(tokenizing.tokenizer, [] if is_chat else prompt, tokens)
            for piece in _until(self._sampling.stops, decoded):
                pieces.append(piece)
                if on_text:
                    on_text(piece)
        return "".join(pieces)

    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        model, cache, needed = self._model, self._cache, len(prompt) + count - 1
        if cache is None or len(cache.position_table) < needed:
            # Attention reads all of the cache, so it grows only by half.
            grown = (
                0
                if cache is None
                else min(len(cache.position_table) * 3 // 2, model.dimensions.longest)
            )
            cache = self._cache = model.new_cache(max(needed, grown), cache)
        next_logits = partial(model.next_logits, cache=cache)

        def add(tokens: list[int], compute: Callable[..., Any]) -> Any:
            positions = len(self._cached) + np.arange(len(tokens))
            logits = compute(model.embedding.page_in(np.array(tokens)), positions)
            self._cached += tokens
            return logits

        # The last token is run in any case, for its logits.
        pairs = zip(self._cached, prompt[:-1], strict=False)
        self._cached = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        for start in range(len(self._cached), len(prompt), _PROMPT_PIECE):
            logits = add(prompt[start : start + _PROMPT_PIECE], next_logits)
        # The position is an array, so that one recording serves them all.
        step = model.compute.capture(next_logits, static=True)
        for left in reversed(range(count)):
            yield (token := self._sampling.choose(logits.numpy(), self._cached, self._rng))
            if left:
                logits = add([token], step)


class Chat:
    """A conversation, whose history stays in the model's cache."""

    def __init__(
        self, model: CausalLM, tokenizer: Any, sampling: Sampling, system: str | None
    ) -> None:
        self._generator, longest = Generator(model, tokenizer, sampling), model.dimensions.longest
        self._longest_prompt = longest - min(sampling.max_tokens, longest // 2)
        self._system = [] if system is None else [dict(role="system", content=system)]
        self.history: list[dict[str, str]] = []

    def answer(self, question: str, on_text: Callable[[str], object]) -> None:
        """If it is interrupted, the question is forgotten."""
        history = [*self.history, dict(role="user", content=question)]
        encode = self._generator.tokenizing.prompt
        while len(prompt := encode(self._system + history)) > self._longest_prompt and history[2:]:
            history = history[2:]
        if len(history) <= len(self.history) and len(prompt) <= self._longest_prompt:
            log.warning("The model has no room for the oldest turns, so they are dropped.")
        text = self._generator.text(prompt, True, on_text)
        self.history = [*history, dict(role="assistant", content=text)]


def generate(
    model: CausalLM,
    tokenizer: Any,
    prompt: str | Sequence[Mapping[str, Any]],
    max_tokens: int = 100,
    temperature: float = 0.0,
    *,
    top_p: float = 1.0,
    top_k: int | None = None,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    tools: list[Any] | None = None,
    on_text: Callable[[str], object] | None = None,
) -> str:
    """The text that continues a prompt, or the assistant's answer to a list of messages.

    At a temperature of 0 it takes the likeliest token. Above that it draws from the `top_k`
    likeliest, and of those from the ones that together have the probability `top_p`. A
    `repetition_penalty` above 1 makes the tokens so far less likely. The text ends before any of
    the strings in `stop`. `tools` go to the chat template. `on_text` gets each piece as it comes.
    """
    sampling = Sampling(max_tokens, temperature, top_p, top_k, repetition_penalty, stop, seed)
    generator = Generator(model, tokenizer, sampling)
    return generator.text(
        generator.tokenizing.prompt(prompt, tools), not isinstance(prompt, str), on_text
    )
