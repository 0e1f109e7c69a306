"""Other libraries' trainers need one more line, and then give their own results."""

import datasets
import peft
import pytest
import sentence_transformers as sentences
import tiny_models as tiny
import torch
import transformers
import trl
from helpers import counted
from torch_models import close, same_state

from vkcompute._base import errors
from vkcompute.torch import on_device

pytestmark = [pytest.mark.slow, pytest.mark.any_driver, pytest.mark.filterwarnings("ignore")]

PAIRS = [
    dict(prompt=f"Say {i}" + "!" * i, chosen="yes " * (1 + i % 2), rejected="no" * (1 + i % 3))
    for i in range(8)
]
SETTINGS = dict(
    max_steps=4,
    per_device_train_batch_size=4,
    learning_rate=0.05,
    optim="sgd",
    logging_steps=1,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)


def losses(trainer):
    return [x["loss"] for x in trainer.state.log_history if "loss" in x]


def assert_same_training(gpu, train, caplog):
    """`train` takes a function for its model, and returns its trainer."""
    trainers = []
    for place in (lambda model: model, lambda model: on_device(model, gpu)):
        torch.manual_seed(0)
        work = counted(gpu, lambda place=place: trainers.append(train(place)))
    theirs, ours = trainers
    assert work.dispatches > 100 and "on the host" not in caplog.text
    close(losses(ours), losses(theirs), "the losses", 1e-3)
    same_state(ours.model, theirs.model, 1e-3)


def rows_of_tokens():
    return [dict(input_ids=x, labels=x) for x in torch.tensor(tiny.tokens(16))]


def test_trainer_with_peft(gpu, tmp_path, caplog):
    def train(place):
        settings = transformers.TrainingArguments(
            tmp_path, **SETTINGS, gradient_accumulation_steps=2
        )
        model = place(tiny.with_peft(folder))
        trainer = transformers.Trainer(model, settings, train_dataset=rows_of_tokens())
        trainer.train()
        return trainer

    folder = tiny.save(tmp_path / "model")
    assert_same_training(gpu, train, caplog)


def test_a_resumed_trainer_draws_the_same_dropout(gpu, tmp_path):
    def train(resume):
        changes = dict(save_strategy="steps", save_steps=2, optim="adamw_torch_fused")
        settings = transformers.TrainingArguments(tmp_path / "run", **SETTINGS | changes)
        model = on_device(tiny.with_peft(folder, lora_dropout=0.3), gpu)
        trainer = transformers.Trainer(model, settings, train_dataset=rows_of_tokens())
        trainer.train(resume_from_checkpoint=resume)
        return model

    folder = tiny.save(tmp_path / "model")
    before, whole = gpu.stats().dispatches, train(None)
    assert gpu.stats().dispatches > before + 100
    same_state(train(str(tmp_path / "run/checkpoint-2")), whole, 0)


def test_sentence_transformers(gpu, tmp_path, caplog):
    def train(place):
        model = place(sentences.SentenceTransformer(str(folder), device="cpu"))
        model.tokenizer.pad_token = model.tokenizer.eos_token
        trainer = sentences.SentenceTransformerTrainer(
            model,
            sentences.SentenceTransformerTrainingArguments(tmp_path / "run", **SETTINGS),
            datasets.Dataset.from_list(PAIRS),
            loss=sentences.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
        )
        trainer.train()
        vectors.append(model.encode(["Say yes", "no"]))
        return trainer

    folder, vectors = tiny.save(tmp_path / "model", template=None), []
    assert_same_training(gpu, train, caplog)
    close(*vectors, tolerance=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl(gpu, tmp_path, caplog, method, lora):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 5) for text in completions]

    def train(place):
        rows, options, changes = PAIRS, {}, {}
        if method == "SFT":
            rows = [dict(prompt=x["prompt"], completion=x["chosen"]) for x in PAIRS]
        if method == "GRPO":
            options = dict(reward_funcs=reward)
            changes = dict(num_generations=2, max_completion_length=4, beta=0.1)
        trainer = getattr(trl, f"{method}Trainer")(
            place(tiny.theirs(folder)),
            args=getattr(trl, f"{method}Config")(tmp_path / "run", **SETTINGS | changes),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tiny.new_tokenizer(None),
            peft_config=peft.LoraConfig(r=2, init_lora_weights="gaussian") if lora else None,
            **options,
        )
        trainer.train()
        return trainer

    folder = tiny.save(tmp_path / "model", template=None)
    assert_same_training(gpu, train, caplog)


def test_on_device_after_the_trainer_is_made_leaves_nothing_to_the_host(gpu, tmp_path, caplog):
    errors.warn_once.cache_clear()
    trainer = trl.SFTTrainer(
        tiny.theirs(tiny.save(tmp_path / "model", template=None)),
        args=trl.SFTConfig(tmp_path / "run", **SETTINGS | dict(max_steps=1)),
        train_dataset=datasets.Dataset.from_list(rows_of_tokens()),
        processing_class=tiny.new_tokenizer(None),
        peft_config=peft.LoraConfig(r=2),
    )
    on_device(trainer.model, gpu)
    assert counted(gpu, trainer.train).dispatches > 100
    assert "replaced" not in caplog.text
