"""Text from a model, a token at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile, tee
from operator import itemgetter
from typing import Any

import numpy as np

from .. import Array, Error, no_grad
from ._data.tokenizing import Tokenizing
from ._errors import InputError
from ._models.caches import PIECE, Positions
from ._models.causal_lm import CausalLM
from ._reporting import log
from ._sampling import NOT_FINITE, Sampler, Sampling

Prompt = str | Sequence[Mapping[str, Any]]

_MOST_PROMPT_TOKENS = 1024  # of a batch at once, which bounds the memory that long prompts take
_BROKEN = "\N{REPLACEMENT CHARACTER}"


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


class _Memory:
    """A model's caches, and the tokens that are in them."""

    def __init__(self, model: CausalLM) -> None:
        self._model, self._steps = model, 0
        self.caches: list[Any] = []
        self._tokens: list[int] = []  # of a single sequence. A batch always starts afresh.
        self._is_long = False

    def prepare(self, sequences: Sequence[list[int]], steps: int) -> int:
        """Makes room for so many steps. Returns the number that need not be taken again."""
        model, (first, *others) = self._model, sequences
        # The last token is run in any case, for its logits.
        pairs = zip(self._tokens, first[:-1], strict=False)
        known = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        taken, is_long = len(self._tokens), len(first) > model.longest_short
        can_go_back = known == taken or all(x.can_go_back(taken) for x in self.caches)
        if others or is_long != self._is_long or not can_go_back:
            known = 0
        earlier, self._tokens, self._is_long = self.caches if known else [], [], is_long
        if not known or self._steps < steps:
            # It grows by half at least, so that a long chat is seldom copied.
            grown = min(self._steps * 3 // 2, model.longest) if known else 0
            self.caches, self._steps = [], max(steps, grown)
            self.caches = model.new_caches(len(sequences), self._steps)
            for new, old in zip(self.caches, earlier, strict=False):
                new.take_over(old)
        self._tokens = first[:known]
        return known

    def add(self, run: Callable[..., Array], tokens: Any, start: int, lengths: Any) -> Array:
        """Calls `run` with the tokens of these steps. `lengths` are those of whole sequences."""
        steps = start + np.arange(tokens.shape[1])
        positions = self._model.positions(steps, lengths.max() - lengths, lengths, self.caches)
        self._model.page_in(tokens)
        known, self._tokens = self._tokens, []  # If this is interrupted, nothing is known.
        result = run(tokens, positions)
        if len(tokens) == 1:
            known += tokens[0].tolist()
            self._tokens = known
        return result


class Generator:
    """It keeps the caches of the last prompt and answer, for a next that starts alike."""

    def __init__(self, model: CausalLM, tokenizer: Any, sampling: Sampling) -> None:
        self._model, self._sampling, self.tokenizing = model, sampling, Tokenizing(tokenizer)
        self._rng, self._memory = np.random.default_rng(sampling.seed), _Memory(model)

    def check(self, prompt: list[int]) -> None:
        longest = self._model.longest
        if not 0 < len(prompt) <= longest:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens; this model takes 1 to {longest:,}"
            )

    def text(
        self, prompt: list[int], is_chat: bool, on_text: Callable[[str], object] | None = None
    ) -> str:
        """What follows these tokens."""
        self.check(prompt)
        return self.texts([prompt], [is_chat], on_text)[0]

    def texts(
        self,
        prompts: Sequence[list[int]],
        are_chats: Sequence[bool],
        on_text: Callable[[str], object] | None = None,
    ) -> list[str]:
        """The batch takes steps for as long as any text needs more tokens."""
        model, tokenizing, texts = self._model, self.tokenizing, list[str]()
        counts = [min(self._sampling.max_tokens, model.longest + 1 - len(x)) for x in prompts]
        with inference(model):
            for row, steps in enumerate(tee(self._tokens(prompts, max(counts)), len(prompts))):
                ends = tokenizing.ends(are_chats[row], model.end_tokens())
                tokens = _before(ends, map(itemgetter(row), islice(steps, counts[row])))
                before = [] if are_chats[row] else prompts[row]
                pieces = []
                for piece in _until(
                    self._sampling.stops, _decoded(tokenizing.tokenizer, before, tokens)
                ):
                    pieces.append(piece)
                    if on_text:
                        on_text(piece)
                texts.append("".join(pieces))
        return texts

    def _tokens(self, prompts: Sequence[list[int]], count: int) -> Iterator[list[int]]:
        """At each step, a token for each prompt."""
        model, memory, sequences = self._model, self._memory, [[*x] for x in prompts]
        sample = Sampler(self._sampling, model.compute, prompts, model.config.vocab_size)
        lengths = np.array([*map(len, prompts)])
        steps = int(lengths.max()) + count - 1

        def next_tokens(tokens: Array, positions: Positions, draws: Any) -> Array:
            return sample(model.next_logits(tokens, positions, memory.caches), draws)

        for number in range(count):
            draws = 1 - self._rng.random((len(prompts), 1), np.float32)
            # With LongRoPE, a sequence that turns long is run again from its start.
            if not number or (lengths == model.longest_short + 1).any():
                step = model.compute.capture(next_tokens, static=True)
                chosen = sample(self._start(sequences, steps), draws)
            else:
                last = np.array([x[-1:] for x in sequences], np.int32)
                chosen = memory.add(partial(step, draws=draws), last, lengths.max() - 1, lengths)
            yield (tokens := chosen.numpy()[:, 0].tolist())
            lengths += 1
            for sequence, token in zip(sequences, tokens, strict=True):
                sequence.append(max(0, token))

    def _start(self, sequences: Sequence[list[int]], steps: int) -> Array:
        """Runs what the caches lack of these sequences. Returns the logits after them."""
        memory, lengths = self._memory, np.array([*map(len, sequences)])
        known, longest = memory.prepare(sequences, steps), lengths.max()
        padded = np.array([[0] * (longest - len(x)) + x for x in sequences], np.int32)
        piece = min(PIECE, max(16, _MOST_PROMPT_TOKENS // len(sequences)))
        run = partial(self._model.next_logits, caches=memory.caches)
        for start in range(known, longest, piece):
            logits = memory.add(run, padded[:, start : start + piece], start, lengths)
        return logits


def _before(ends: Sequence[int], tokens: Iterator[int]) -> Iterator[int]:
    for token in takewhile(lambda token: token not in ends, tokens):
        if token == NOT_FINITE:
            raise Error("the model's logits are not finite, so its weights or adapter are damaged")
        yield token


class Chat:
    """A conversation, whose history stays in the model's cache."""

    def __init__(
        self, model: CausalLM, tokenizer: Any, sampling: Sampling, system: str | None
    ) -> None:
        self._generator, longest = Generator(model, tokenizer, sampling), model.longest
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
    prompt: Prompt,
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


def generate_batch(
    model: CausalLM,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    max_tokens: int = 100,
    temperature: float = 0.0,
    *,
    top_p: float = 1.0,
    top_k: int | None = None,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    tools: list[Any] | None = None,
    batch_size: int = 16,
) -> list[str]:
    """As `generate`, a text for each prompt, in their order.

    Prompts of similar lengths run together, up to `batch_size` of them.
    """
    if isinstance(prompts, str | Mapping):
        raise InputError("generate_batch takes a list of prompts; for one, use generate")
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size must be a whole number above 0, not {batch_size!r}")
    sampling = Sampling(max_tokens, temperature, top_p, top_k, repetition_penalty, stop, seed)
    generator, given, encoded = Generator(model, tokenizer, sampling), [*prompts], list[list[int]]()
    for index, prompt in enumerate(given):
        try:
            encoded.append(generator.tokenizing.prompt(prompt, tools))
            generator.check(encoded[-1])
        except InputError as error:
            raise InputError(f"prompts[{index}]: {error}") from None
    order, texts = sorted(range(len(given)), key=lambda i: len(encoded[i])), dict[int, str]()
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        are_chats = [not isinstance(given[i], str) for i in batch]
        texts |= zip(batch, generator.texts([encoded[i] for i in batch], are_chats), strict=True)
    return [texts[i] for i in range(len(given))]
