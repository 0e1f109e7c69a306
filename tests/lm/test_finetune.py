"""`lm.finetune`, and the ways to steer a run."""

import csv
import json
import shutil
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny_models as tiny
import torch
from autodiff import assert_near
from helpers import ROOT
from runs import at_step, column
from safetensors.numpy import load_file, save_file

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm._training.metrics import Metrics

pytestmark = pytest.mark.any_driver
ROWS = [dict(question=f"Say {i}", answer="ok " * (1 + i % 3)) for i in range(12)]
QUICK = dict(device="cpu", learning_rate=0.01, batch_size=4)


def test_the_function_trains_as_the_command_and_a_config_file_do(model, command, tmp_path):
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    result = lm.finetune(model, rows, "function", steps=3, targets=["q_proj", "v_proj"], **QUICK)
    assert result.folder.name == "function"
    assert result.loss_after < result.loss_before
    files = {
        "a.yaml": f"model: {model}\ndata: [rows.jsonl]\nlearning-rate: 1e-2\n"
        "batch_size: 9\nepochs: 2\nfull: true",
        "a.toml": f"model = '{model}'\ndata = 'rows.jsonl'\nlearning_rate = 1e-2\nsteps = 8",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-16")
        flags = "--steps 3 --batch-size 4 --no-full --targets q_proj,v_proj --device cpu"
        printed = command("finetune", "--config", name, "--out", f"out-{name}", *flags.split())
        assert f"Held-out loss after: {result.loss_after:.4f}" in printed
        assert column(tmp_path / f"out-{name}") == column(result.folder)
    assert (
        lm.finetune(model, "rows.jsonl", "function", steps=3, targets="q_proj,v_proj", **QUICK)
        == result
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(step=3), "no setting step; perhaps steps"),
        (dict(steps=2.5), "--steps must be a whole number"),
        (dict(steps=True), "--steps must be"),
        (dict(learning_rate=float("nan")), "--learning-rate must be"),
        (dict(full="no"), "--full must be true or false"),
        (dict(steps=1, epochs=1), "not both"),
        (dict(encoding="klingon"), "--encoding klingon"),
        (dict(columns="question=prompt"), "--columns has 'question=prompt'"),
        (dict(columns=dict(text="a", prompt="b")), "do not go together"),
        (dict(config="rows.jsonl"), "ends in one of .toml"),
        (dict(chat_template="rows.jsonl"), "no chat template"),
    ],
)
def test_a_wrong_setting_is_named(model, command, tmp_path, settings, message):
    with pytest.raises(vkc.Error, match=message):
        lm.finetune(model, ROWS, "out", device="cpu", **settings)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_marks_the_targets(command, model):
    assert "Say 0<|im_end|>\n<|im_start|>assistant\n«ok <|im_end|>»" in command(
        "finetune", model, "rows.jsonl", "--dry-run", "--device", "cpu", "--held-out", "rows.jsonl"
    )


def test_held_out_losses_are_logged_and_a_better_point_is_kept(
    finetune, command, model, tmp_path, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "other.csv").write_text("prompt,completion\nSay 1,ok ok no")
    flags = (
        "--steps",
        40,
        "--held-out",
        "other.csv",
        "--eval-every",
        4,
        "--checkpoint-minutes",
        0.001,
    )
    monkeypatch.setattr(Metrics, "plot", lambda self: None)
    at_step(monkeypatch, 23, sys.exit)
    with pytest.raises(SystemExit):
        finetune(model, *flags)
    printed = finetune(model, *flags[:-2])
    with (tmp_path / "out/metrics.csv").open() as file:
        losses = {
            int(x["step"]): float(x["held_out_loss"])
            for x in csv.DictReader(file)
            if x["held_out_loss"]
        }
    assert [*losses] == [*range(4, 41, 4)]
    best = min(losses, key=losses.get)
    assert f"It was better at step {best}, with {losses[best]:.4f}" in printed
    for folder, step in (("out/best", best), ("out", 40)):
        assert lm.evaluate(*lm.load(folder, "cpu"), "other.csv") == pytest.approx(
            losses[step], 1e-5
        )
    assert f"Loss: {losses[40]:.4f}" in command("eval", "out", "other.csv", "--device", "cpu")
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    assert [x.step for x in events.Scalars("held_out_loss")] == [0, *losses]
    np.testing.assert_allclose(
        [x.value for x in events.Scalars("loss")], column(tmp_path / "out"), 1e-6
    )
    question = [dict(role="user", content="Say 1")]
    for name, source in (("Before", model), ("After", "out")):
        assert f"{name + ':':10}{lm.generate(*lm.load(source, 'cpu'), question, 18)!r}" in printed
    assert "vkcompute chat out/best" in printed.replace("\\", "/")
    assert "\r" not in printed


def test_the_best_is_not_kept_if_it_is_the_last(model, tmp_path):
    result = lm.finetune(model, ROWS, tmp_path, steps=4, eval_every=1, held_out=ROWS, **QUICK)
    assert result.best_folder is None
    assert not (tmp_path / "best").exists()


def test_a_stopped_run_is_an_adapter_that_can_be_trained_on(model, tmp_path, monkeypatch):
    options = dict(held_out=ROWS[:3], **QUICK)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        lm.finetune(
            model,
            ROWS,
            tmp_path / "first",
            steps=9,
            eval_every=3,
            rank=2,
            quantize="nf4",
            **options,
        )
    loss = float((tmp_path / "first/metrics.csv").read_text().split(",")[-1])
    for folder in ("first", "first/resume-3", "first/best"):
        assert lm.evaluate(*lm.load(tmp_path / folder, "cpu"), ROWS[:3]) == pytest.approx(
            loss, 1e-5
        )
    unrounded = lm.load(tmp_path / "first", "cpu", "none")
    assert lm.evaluate(*unrounded, ROWS[:3]) != pytest.approx(loss, 1e-4)
    result = lm.finetune(tmp_path / "first", ROWS[3:], tmp_path / "second", steps=3, **options)
    assert result.loss_after < result.loss_before == pytest.approx(loss, 1e-5)
    assert lm.evaluate(*lm.load(result.folder, "cpu"), ROWS[:3]) == pytest.approx(
        result.loss_after, 1e-5
    )
    for settings, message in [
        (dict(rank=4), "has --rank 2"),
        (dict(targets="q_proj"), "other --targets"),
        (dict(full=True), "merge"),
    ]:
        with pytest.raises(vkc.Error, match=message):
            lm.finetune(tmp_path / "first", ROWS, tmp_path / "third", **settings, **options)


@pytest.mark.parametrize("held_out", [True, False])
def test_a_last_step_that_ruins_the_model_is_an_error(finetune, model, tmp_path, held_out):
    tiny.write_rows(tmp_path / "rows.jsonl", 24 if held_out else 1)
    assert "lower --learning-rate" in finetune(
        model, "--steps", 1, "--learning-rate", 1e30, status=1
    )
    assert not [*(tmp_path / "out").rglob("*.safetensors")]
    assert "NaN" not in (tmp_path / "out/run.json").read_text()


def test_an_end_token_that_was_never_trained_is_learnt(tmp_path, caplog):
    folder = tiny.save(tmp_path / "base", tie_word_embeddings=False)
    weights, spare = load_file(folder / "model.safetensors"), [2, *range(228, 260)]
    noise = 1e-4 * np.random.default_rng(0).standard_normal((33, 32))
    weights["lm_head.weight"][spare] = weights["lm_head.weight"][2] + noise
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    rows = [dict(prompt=f"Say {i}", completion="ok") for i in range(12)]
    lm.finetune(folder, rows, tmp_path / "out", steps=40, **QUICK)
    assert "also targets the output layer" in caplog.text
    theirs = peft.PeftModel.from_pretrained(tiny.theirs(folder), tmp_path / "out")
    (example,) = lm.read_examples(rows[:1], tiny.new_tokenizer())
    assert tiny.logits(theirs, example.tokens[None, :-1].tolist())[0, -1].softmax(0)[2] > 0.9


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers|fan_in_fan_out)")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_on_the_output_layer_has_pefts_gradients_and_merges(
    compute, tmp_path_factory, tmp_path, family
):
    folder, ids = tiny.shared(tmp_path_factory, family), tiny.tokens(length=70)
    torch.manual_seed(0)
    targets = ["lm_head", "c_fc" if family == "gpt2" else "up_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(tiny.theirs(folder), config).eval()
    theirs.save_pretrained(tmp_path / "peft")
    model, tokenizer = lm.load(tmp_path / "peft", compute)
    labels = np.where(ids % 3, ids, -100)
    model.loss(ids, labels).backward()
    theirs(torch.tensor(ids), labels=torch.tensor(labels)).loss.backward()
    expected = dict(theirs.named_parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert_near(
                parameter.grad, expected[f"base_model.model.{name[:-6]}default.weight"].grad
            )
    lm.save_merged(model, tokenizer, tmp_path / "merged")
    assert_near(
        tiny.logits(tiny.theirs(tmp_path / "merged"), ids).numpy(), tiny.logits(theirs, ids)
    )


def test_looking_up_the_padding_token_gives_it_no_gradient(compute, tmp_path):
    folder, ids = tiny.save(tmp_path, "qwen3", pad_token_id=5), np.array([[5, 6, 5, 7]])
    (ours, _), theirs = lm.load(folder, compute), tiny.theirs(folder)
    ours.loss(ids, ids).backward()
    theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    assert_near(ours.model.embed_tokens.weight.grad, theirs.model.embed_tokens.weight.grad)


def test_a_template_of_ones_own_is_saved_with_the_adapter(finetune, command, model, tmp_path):
    (tmp_path / "a.jinja").write_text("{% for m in messages %}{{ m.content }}>{% endfor %}")
    (tmp_path / "a.csv").write_text("question,answer\na,Yes")
    finetune(model, "--steps", 40, "--chat-template", "a.jinja", data="a.csv")
    command("merge", "out", "--out", "merged")
    for folder in ("out", "merged"):
        assert lm.load(folder, "cpu")[1].chat_template == (tmp_path / "a.jinja").read_text()
        assert command("generate", folder, "a", "--device", "cpu") == "Yes\n"


def test_an_adapter_of_another_trainer_brings_its_template_and_end(model, tmp_path):
    lm.save_adapter(lm.add_lora(lm.load(model, "cpu")[0]), tmp_path)
    settings = dict(chat_template="{{ messages }}", eos_token=dict(content="<|endoftext|>"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = lm.load(tmp_path, "cpu")[1]
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == ("{{ messages }}", 0)


def test_a_run_may_lie_in_its_datas_folder_and_one_that_failed_early_starts_again(
    finetune, model, monkeypatch
):
    at_step(monkeypatch, 3, sys.exit)
    with pytest.raises(SystemExit):
        finetune(model, "--steps", 4, "--eval-every", 1, data=".")
    finetune(model, "--steps", 2, "--eval-every", 1, "--full", data=".")


def test_a_base_that_has_changed_under_its_adapter_is_noticed(tmp_path, caplog):
    result = lm.finetune(tiny.save(tmp_path / "base"), ROWS, tmp_path / "out", steps=1, **QUICK)
    model, tokenizer = lm.load(result.folder, "cpu")
    assert "other weights" not in caplog.text
    lm.save_merged(model, tokenizer, tmp_path / "base")
    lm.load(result.folder, "cpu")
    assert "trained on other weights" in caplog.text


def test_what_a_kill_at_the_very_end_leaves_is_cleared(finetune, model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_: sys.exit())
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # A killed process clears nothing.
        with pytest.raises(SystemExit):
            finetune(model, "--steps", 2)
    assert [*(tmp_path / "out").glob(".vkcompute-*")]
    assert "Held-out loss after" in finetune(model, "--steps", 2)
    assert not [*(tmp_path / "out").glob(".vkcompute-*")]
    assert (tmp_path / "out/loss.png").exists()


def test_a_run_of_format_1_notices_other_data_unless_its_rows_are_now_read_differently(
    tmp_path, caplog
):
    fixtures = ROOT / "tests/fixtures/69a1db5"
    out = shutil.copytree(fixtures / "stopped", tmp_path / "out")
    identity = json.loads((out / "run.json").read_text())["identity"]
    tiny.edit_json(out / "run.json", identity=identity | {"model": str(fixtures / "model")})
    rows = [*map(json.loads, (fixtures / "rows.jsonl").read_text().splitlines())]
    options = dict(steps=6, rank=2, dropout=0.1, **QUICK)
    for changed in (rows[1:], [rows[0] | dict(label=False), *rows[2:]]):
        with pytest.raises(vkc.Error, match="the data's digest"):
            lm.finetune(fixtures / "model", changed, out, **options)
    # That release knew no marks.
    lm.finetune(fixtures / "model", [x | dict(label=0) for x in rows], out, dry_run=True, **options)
    assert "An earlier" not in caplog.text
    reasoned = [dict(role="user", content="a"), dict(role="assistant", content="b", reasoning="c")]
    lm.finetune(fixtures / "model", [reasoned, *rows[1:]], out, **options)
    assert "An earlier release began this run" in caplog.text
    assert len(column(out)) == 6


@pytest.mark.parametrize(
    ("carved_out", "ram", "free", "expected"), [(96, 32, 24, 104), (0.5, 32, 5, 5)]
)
def test_only_memory_that_comes_out_of_ram_is_capped_by_it(
    gpu, model, narrowed, description, monkeypatch, caplog, carved_out, ram, free, expected
):
    sizes = [int(2**30 * (carved_out + ram / 2))]
    apu = narrowed(info=replace(description.info, kind="integrated"), heap_sizes=sizes)
    monkeypatch.setattr("vkcompute._vulkan.blocks.Heaps._budget", lambda *_: 2**60)
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: SimpleNamespace(total=ram * 2**30, available=free * 2**30)
    )
    caplog.set_level("INFO", "vkcompute.lm")
    lm.finetune(model, ROWS, "unused", device=apu, dry_run=True)
    assert f"of {0.85 * expected * 2**30 / 1e9:.2f} GB" in caplog.text
