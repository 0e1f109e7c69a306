"""Sampling, stop strings, whole characters and chats."""

import io

import numpy as np
import pytest
import tiny_models as tiny
import tiny_tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from vkcompute import lm
from vkcompute.lm._generation import Generator, Sampling

pytestmark = pytest.mark.any_driver


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return lm.load(tiny.save(tmp_path_factory.mktemp("model"), eos_token_id=1), "cpu")


def written(model, tokenizer, prompt, tokens, **options):
    """The text, if the model writes these tokens."""
    pieces = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generator, "_tokens", lambda *_: iter(tokens))
        text = lm.generate(model, tokenizer, prompt, on_text=pieces.append, **options)
    assert text == "".join(pieces)
    return text


def test_the_odds_of_each_token_are_those_of_transformers():
    logits, rng, earlier = (
        np.float32([2, -1, 1.5, 0.4, 1, -0.2, 0.1]),
        np.random.default_rng(0),
        [0, 5, 0],
    )
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(4),
        transformers.TopPLogitsWarper(0.8),
    ]
    theirs = transformers.LogitsProcessorList(steps)(
        torch.tensor([earlier]), torch.tensor(logits[None])
    )
    sampling = Sampling(temperature=1.5, top_p=0.8, top_k=4, repetition_penalty=3.0)
    drawn = [sampling.choose(logits, earlier, rng) for _ in range(3000)]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=7) / 3000, theirs[0].softmax(0), atol=0.03
    )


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
    counts, real = [], type(model.embedding).page_in
    monkeypatch.setattr(
        type(model.embedding), "page_in", lambda self, x: counts.append(len(x)) or real(self, x)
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
