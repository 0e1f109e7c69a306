"""Sampling, stop strings, whole characters and chats."""

import io

import numpy as np
import pytest
import tiny_models as tiny
import tiny_tokenizers
import torch
import transformers
from helpers import counted
from hypothesis import given
from hypothesis import strategies as st

from vkcompute import lm
from vkcompute.lm._generation import Generator
from vkcompute.lm._models import caches
from vkcompute.lm._sampling import Sampler, Sampling

pytestmark = pytest.mark.any_driver


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return lm.load(tiny.save(tmp_path_factory.mktemp("model"), eos_token_id=1), "cpu")


def written(model, tokenizer, prompt, tokens, **options):
    """The text, if the model writes these tokens."""
    pieces = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generator, "_tokens", lambda *_: ([x] for x in tokens))
        text = lm.generate(model, tokenizer, prompt, on_text=pieces.append, **options)
    assert text == "".join(pieces)
    return text


@pytest.mark.parametrize(("top_k", "top_p"), [(4, 0.8), (None, 0.8), (3, 1), (None, 1)])
def test_the_odds_of_each_token_are_those_of_transformers(compute, top_k, top_p):
    logits, earlier, count = np.float32([[2, -1, 1.5, 0.4, 1, -0.2, 0.1]]), [0, 5, 0], 500
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(top_k or 7),
        transformers.TopPLogitsWarper(top_p),
    ]
    theirs = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), torch.tensor(logits))
    sampling = Sampling(temperature=1.5, top_p=top_p, top_k=top_k, repetition_penalty=3.0)
    draws = np.linspace(1 / count, 1, count, dtype=np.float32)[:, None]
    drawn = Sampler(sampling, compute, [earlier] * count, 7)(
        compute.array(logits.repeat(count, 0)), draws
    )
    shares = np.bincount(drawn.numpy()[:, 0], minlength=7) / count
    np.testing.assert_allclose(shares, theirs[0].softmax(0), atol=1.5 / count)


def test_a_seed_repeats_a_batch_whose_equal_prompts_get_different_texts(loaded):
    one, again, other = (lm.generate_batch(*loaded, ["Hi"] * 3, 9, 1.0, seed=x) for x in (1, 1, 2))
    assert one == again != other
    assert len({*one}) == 3


@pytest.mark.parametrize("family", ["gpt2", "qwen3.5"])
def test_each_text_of_a_batch_ends_by_itself(tmp_path, family):
    changes = dict(n_positions=40) if family == "gpt2" else {}
    loaded = lm.load(tiny.save(tmp_path, family, **changes), "cpu")
    prompts = ["x" * 38, "A", [dict(role="user", content="B")], "Three", "y" * 17]
    options = dict(max_tokens=20, repetition_penalty=1.3, stop=[*"abcdefgh"])
    expected = [lm.generate(*loaded, prompt, **options) for prompt in prompts]
    assert len({*map(len, expected)}) > 1
    for size in (2, 16):
        assert lm.generate_batch(*loaded, iter(prompts), **options, batch_size=size) == expected
    assert lm.generate_batch(*loaded, []) == []
    for wrong, message in [("Hi", "list of prompts"), (["Hi", ""], r"prompts\[1\].*0 tokens")]:
        with pytest.raises(ValueError, match=message):
            lm.generate_batch(*loaded, wrong)


def test_one_recording_of_10_dispatches_a_block_serves_all_positions(gpu, model, monkeypatch):
    (model, tokenizer), calls = lm.load(model, gpu), []
    real = type(model).next_logits
    monkeypatch.setattr(
        type(model), "next_logits", lambda *x, **k: calls.append(1) or real(*x, **k)
    )
    short, long = (
        counted(gpu, lambda n=n: lm.generate(model, tokenizer, "Good", n)) for n in (2, 12)
    )
    assert len(calls) == 5  # Each call runs it for the prompt, and for up to two tokens.
    assert 0 < long.dispatches - short.dispatches <= 10 * (2 * 10 + 12)
    assert long.bytes_downloaded - short.bytes_downloaded == 10 * 4


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "phi3"])
def test_a_cache_that_cannot_go_back_starts_again(tmp_path_factory, family, monkeypatch):
    for module in (caches, lm._generation):
        monkeypatch.setattr(module, "PIECE", 4)
    model, tokenizer = lm.load(tiny.shared(tmp_path_factory, family), "cpu")
    generator, start = Generator(model, tokenizer, Sampling(max_tokens=3)), [*range(10, 20)]
    for prompt in (start[:6], start, start + [7] * 9, start + [8] * 12, start[:8]):
        fresh = Generator(model, tokenizer, Sampling(max_tokens=3))
        assert generator.text(prompt, False) == fresh.text(prompt, False)
        longer = [*generator._memory._tokens, 5, 6]  # This goes on from all that it holds.
        assert generator.text(longer, False) == fresh.text(longer, False)


def test_a_repetition_penalty_gives_the_text_of_transformers(model):
    ours, tokenizer = lm.load(model, "cpu")
    ids = tokenizer("Good day", return_tensors="pt").input_ids
    new = tiny.theirs(model).generate(
        ids, max_new_tokens=20, repetition_penalty=1.8, pad_token_id=0
    )
    text = lm.generate(ours, tokenizer, "Good day", 20, repetition_penalty=1.8)
    assert text == tokenizer.decode(new[0, 8:], skip_special_tokens=True)
    assert text != lm.generate(ours, tokenizer, "Good day", 20)


@given(st.text("ab日", max_size=12), st.lists(st.text("ab日", min_size=2, max_size=2), max_size=2))
def test_the_text_ends_before_a_stop_string(loaded, text, stops):
    end = min((text.find(stop) for stop in stops if stop in text), default=None)
    assert written(*loaded, "x", loaded[1](text).input_ids, stop=stops) == text[:end]


@pytest.mark.parametrize("kind", ["sentencepiece", "smollm"])
@given(st.text("日月星 a", min_size=1, max_size=5), st.text("山川🙂! \n", max_size=8))
def test_characters_of_several_tokens_stay_whole(loaded, kind, prompt, text):
    tokenizer = tiny_tokenizers.new(kind, None)
    before, both = (tokenizer(x).input_ids for x in (f"{prompt}星", f"{prompt}星{text}"))
    assert written(loaded[0], tokenizer, f"{prompt}星", both[len(before) :]) == text
    cut = tokenizer("星🙂").input_ids[len(tokenizer("星").input_ids) : -1]
    assert set(
        written(loaded[0], tokenizer, prompt, both[len(before) :] + cut).removeprefix(text)
    ) == {"\ufffd"}


def test_a_chat_runs_each_token_of_its_history_once(compute, command, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "model", "mistral")
    model, tokenizer = lm.load(folder, "cpu")
    messages, answers = [dict(role="system", content="S")], []
    for question in ("A rather long question", "Two", "Three"):
        messages.append(dict(role="user", content=question))
        answers.append(lm.generate(model, tokenizer, messages, 4))
        messages.append(dict(role="assistant", content=answers[-1]))
    counts, real = [], type(model).page_in
    monkeypatch.setattr(
        type(model), "page_in", lambda self, x: counts.append(x.size) or real(self, x)
    )
    flags = "--system", "S", "--max-tokens", 4, "--device", compute.device
    monkeypatch.setattr("sys.stdin", io.StringIO("A rather long question\nTwo\n\nThree\n"))
    assert command("chat", folder, *flags) == "".join(f"{x}\n" for x in answers)
    # An answer's tokens are run again where its text has other tokens, as random bytes do.
    assert sum(counts) < len(tokenizer.apply_chat_template(messages)["input_ids"]) + 3 * 4
    monkeypatch.setattr("sys.stdin", io.StringIO("Two\n/clear\nA rather long question\n/exit\nTwo"))
    assert command("chat", folder, *flags).endswith(f"\n{answers[0]}\n")


def test_a_chat_that_outgrows_the_model_drops_its_oldest_turns(command, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(("a" * 200 + "\n") * 3))
    assert command("chat", model, "--max-tokens", 2, "--device", "cpu").count("oldest turns") == 1
