"""DPO, against TRL."""

import json
import signal

import datasets
import numpy as np
import peft
import pytest
import tiny_models as tiny
import trl
from helpers import slow
from runs import at_step, column

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm._training.trainer import Trainer

pytestmark = pytest.mark.any_driver


def user(text):
    return dict(role="user", content=text)


def answer(text):
    return dict(role="assistant", content=text)


PAIRS = [
    dict(prompt=f"Say {i}" + "!" * i, chosen="yes " * (1 + i % 2), rejected="no" * (1 + i % 3))
    for i in range(4)
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("full", [False, slow(True)])
def test_ten_steps_have_trls_losses(compute, tmp_path, full):
    folder = tiny.save(tmp_path / "model", template=None)
    theirs, source = tiny.theirs(folder), folder
    if not full:  # Both then go on from this adapter, with it as their reference.
        tiny.with_peft(folder).save_pretrained(source := tmp_path / "adapter")
        theirs = peft.PeftModel.from_pretrained(theirs, source, is_trainable=True)
    options = dict(batch_size=4, learning_rate=1e-3, beta=0.2, precision="float32", full=full)
    lm.finetune(
        source, PAIRS, tmp_path / "out", steps=10, held_out=PAIRS, device=compute.device, **options
    )
    settings = trl.DPOConfig(
        tmp_path / "trl",
        max_steps=10,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs=dict(min_lr_rate=0.1),
        beta=0.2,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    rows, tokenizer = datasets.Dataset.from_list(PAIRS), tiny.new_tokenizer(None)
    reference = tiny.theirs(folder) if full else None
    trainer = trl.DPOTrainer(
        theirs, reference, settings, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    log = trainer.state.log_history[:10]
    for ours, name in dict(
        loss="loss", margin="rewards/margins", accuracy="rewards/accuracies"
    ).items():
        found, expected = column(tmp_path / "out", ours), [x[name] for x in log]
        np.testing.assert_allclose(
            found[ours == "accuracy" :], expected[ours == "accuracy" :], atol=1e-3
        )
    assert log[-1]["loss"] < 0.6


@pytest.mark.parametrize(
    "row",
    [
        dict(prompt=[user("Q")], chosen=[answer("good")], rejected=[answer("bad")]),
        dict(chosen=[user("Q"), answer("good")], rejected=[user("Q"), answer("bad")]),
        dict(
            prompt="Q",
            chosen=[user("Q"), answer("good")],
            rejected=json.dumps([user("Q"), answer("bad")]),
            messages=[user("Q"), answer("good")],
        ),
        dict(prompt="Q", chosen=[user("Q"), answer("good")], rejected="bad"),
        dict(prompt="Q", chosen=json.dumps(answer("good")), rejected=json.dumps(answer("bad"))),
        dict(messages=[user("Q"), answer("good")], chosen="good", rejected="bad"),
        dict(system="", question="Q", chosen="good", rejected="bad"),
        dict(Instruction="Q", Chosen_Response="good", Rejected_Response="bad"),
        dict(
            conversations=[{"from": "human", "value": "Q"}],
            chosen={"from": "gpt", "value": "good"},
            rejected={"from": "gpt", "value": "bad"},
        ),
    ],
)
def test_each_form_of_a_pair_gives_the_tokens_of_its_two_chats(row):
    tokenizer = tiny.new_tokenizer()
    (pair,) = lm.read_examples([row], tokenizer)
    chats = lm.read_examples([[user("Q"), answer(x)] for x in ("good", "bad")], tokenizer)
    for ours, expected in zip((pair, pair.rejected), chats, strict=True):
        np.testing.assert_equal((ours.tokens, ours.labels), (expected.tokens, expected.labels))


def test_a_prompts_history_comes_before_whole_conversations():
    history, tokenizer = [user("Hi"), answer("Hello")], tiny.new_tokenizer()
    rows = [
        dict(prompt=[*history, user("Q")], chosen="good", rejected="bad"),
        dict(
            prompt=history, chosen=[user("Q"), answer("good")], rejected=[user("Q"), answer("bad")]
        ),
    ]
    (plain,), (whole,) = (lm.read_examples([row], tokenizer) for row in rows)
    np.testing.assert_equal((whole.tokens, whole.labels), (plain.tokens, plain.labels))


def test_what_is_no_pair_is_named(model, tmp_path, caplog):
    chat, same = dict(prompt="a", completion="b"), dict(prompt="a", chosen="b", rejected="b")
    apart = dict(chosen=[user("a"), answer("b")], rejected=[user("c"), answer("b")])
    for rows, options, message in [
        ([*PAIRS, chat], {}, "row 5: it has no chosen and rejected"),
        ([*PAIRS, PAIRS[0] | dict(rejected=None)], {}, "rejected is empty"),
        ([dict(chosen="a", rejected="b")], {}, "no prompt"),
        ([same | dict(prompt=[user("a"), answer("c")])], {}, "ends with an answer"),
        ([apart], {}, "differ first in an answer"),
        ([same], {}, "two answers are the same"),
        ([chat], dict(beta=0.1), "--beta is for DPO"),
        (PAIRS, dict(beta=0), "--beta must be a number above 0"),
        (PAIRS, dict(dropout=0.1), "no --dropout"),
        (PAIRS, dict(held_out=[chat]), "or neither"),
    ]:
        with pytest.raises(vkc.Error, match=message):
            lm.finetune(model, rows, tmp_path / "out", device="cpu", **options)
    (example,) = lm.read_examples(PAIRS[:1], tiny.new_tokenizer(), columns="completion=chosen")
    (marked,) = lm.read_examples([chat | dict(chosen=True, rejected=False)], tiny.new_tokenizer())
    assert example.rejected is marked.rejected is None


def test_a_stopped_run_resumes_with_its_scores(finetune, model, tmp_path, monkeypatch):
    rows = [pair | dict(prompt=f"{i}: {pair['prompt']}") for i in range(5) for pair in PAIRS]
    run = model, "--steps", 6, "--max-memory", 0.001
    data = write(tmp_path / "pairs.jsonl", rows)
    printed = finetune(*run, data=data, out="whole")
    assert "by DPO with beta 0.1" in printed
    assert "Held-out loss before: 0.6931" in printed
    assert "margin" in printed.partition("Held-out loss after")[2].splitlines()[0]
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        finetune(*run, data=data, status=130)
    monkeypatch.delattr(Trainer, "scores")
    finetune(*run, data=data)
    for name in ("loss", "margin", "accuracy"):
        assert column(tmp_path / "out", name) == column(tmp_path / "whole", name)
    assert not (tmp_path / "out/reference.npz").exists()


def test_in_16_bits_the_first_margin_is_0(model, tmp_path):
    lm.finetune(model, PAIRS, tmp_path, steps=1, held_out=PAIRS, precision="bfloat16", device="cpu")
    assert column(tmp_path, "margin") == [0]
