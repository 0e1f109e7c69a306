"""What we write, read by llama.cpp and by transformers 4.57. `make test-drivers` installs them."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny
import tiny_tokenizers
from autodiff import assert_near
from helpers import run

from vkcompute import lm

PROGRAMS = Path(os.environ.get("OTHER_PROGRAMS", ""))
pytestmark = [
    pytest.mark.any_driver,
    pytest.mark.skipif(not PROGRAMS.name, reason="make test-drivers runs it"),
]
TEXTS = [
    "It's the object's 1234567th attribute, ISN'T it?",
    "def f(x):\n    if x:\n\t\treturn  'a/b'\r\n\n\n",
    "naïve café, 日本語 and 🙂 <|im_end|> then<|im_start|>the end ",
]
INSTRUCT = "<s>{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + '</s>' }}{% endfor %}"  # noqa: E501
ZEPHYR = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}assistant:\n"
TRAINED = "llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2"
MROPE = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
ANSWERS = {"One?": "The class.", "Two?": "No object"}


def save(folder, family, kind, template=tiny.CHATML, **changes):
    sizes = dict(vocab_size=tiny_tokenizers.SIZE, eos_token_id=1)
    sizes |= dict(n_embd=64) if family == "gpt2" else dict(hidden_size=64, intermediate_size=96)
    tiny.save(folder, family, **sizes | changes)
    (folder / "chat_template.jinja").unlink()
    tiny_tokenizers.new(kind, template).save_pretrained(folder)
    return tiny.as_transformers_4_wrote_it(folder)


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()
        )
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -dev none -ctk f32 -ctv f32 -fa off"
    log = path.with_suffix(".log")
    with (
        log.open("w") as file,
        subprocess.Popen(
            [PROGRAMS / "bin/llama-server", "-m", path, *flags.split()], stdout=file, stderr=file
        ) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text(errors="replace")
                with suppress(OSError):
                    ask("tokenize", content="")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


def assert_same_chat(ask, model, tokenizer, question, tolerance):
    """Returns llama.cpp's answer."""
    messages = [dict(role="user", content=question)]
    options = dict(temperature=0, max_tokens=12, logprobs=True, top_logprobs=5)
    reply = ask("v1/chat/completions", messages=messages, **options)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    logits = model([tokens]).numpy()[0, -1].astype(float)
    ours = logits - np.logaddexp.reduce(logits)
    for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
        assert entry["logprob"] == pytest.approx(ours[entry["id"]], abs=tolerance)
    return reply["choices"][0]


@pytest.mark.parametrize(
    ("family", "kind", "template", "flags", "quantize"),
    [
        ("llama", "smollm", tiny.CHATML, ["--targets", "all-linear,lm_head"], None),
        ("llama3", "llama3", "<s>" + tiny.CHATML, [], "q8_0"),
        ("llama3", "olmo", tiny.CHATML, ["--full"], None),
        ("mistral", "sentencepiece", INSTRUCT, [], None),
        ("qwen2", "qwen", tiny.CHATML, ["--quantize", "nf4"], "bf16"),
        ("qwen3", "qwen", tiny.CHATML, [], None),
        ("qwen3", "qwen", tiny.CHATML, [], "q4_0"),
        ("gpt2", "gpt2", None, [], None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_llama_cpp_gives_our_answers(
    finetune, command, tmp_path, family, kind, template, flags, quantize
):
    window = dict(sliding_window=256) if family in ("mistral", "qwen2") else {}
    folder = save(tmp_path / "model", family, kind, template, **window)
    rows = [json.dumps(dict(instruction=a, output=b)) for a, b in ANSWERS.items()]
    Path("rows.jsonl").write_text("\n".join(rows))
    finetune(folder, "--steps", 80, "--held-out", "rows.jsonl", "--eval-every", 80, *flags)
    command("export", "out", "--out", "model.gguf", *(["--quantize", quantize] if quantize else []))
    model, tokenizer = lm.load("out", "cpu")
    tolerance = {None: 0.02, "bf16": 0.15, "q8_0": 0.2, "q4_0": 2}[quantize]
    with llama_server(tmp_path / "model.gguf") as ask:
        for question, answer in ANSWERS.items():
            assert lm.generate(model, tokenizer, [dict(role="user", content=question)]) == answer
            choice = assert_same_chat(ask, model, tokenizer, question, tolerance)
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
        # An answer that is not known by heart depends on every weight and position.
        assert_same_chat(ask, model, tokenizer, TEXTS[0], tolerance)


@pytest.mark.parametrize("family", [x for x in tiny.FAMILIES if x not in TRAINED])
def test_llama_cpp_gives_the_logits_of_the_other_families(tmp_path, family):
    kind = "gemma sentencepiece" if "gemma" in family else "gpt2"
    changes = dict(ministral=dict(sliding_window=256), phi3=dict(num_attention_heads=8))
    changes["qwen3.5"] = dict(rope_parameters=MROPE)
    model, tokenizer = lm.load(
        save(tmp_path / "model", family, kind, None, **changes.get(family, {})), "cpu"
    )
    lm.save_gguf(model, tokenizer, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as ask:
        tokens = tokenizer(text := TEXTS[0] + TEXTS[1]).input_ids
        assert ask("tokenize", content=text, add_special=True)["tokens"] == tokens
        # It reports only on a token that is whole text.
        options = dict(n_predict=1, n_probs=20, logit_bias=[[tokens[1], 100]], temperature=0)
        (found,) = ask("completion", prompt=tokens, **options)["completion_probabilities"]
    logits = model([tokens]).numpy()[0, -1].astype(float)
    ids, theirs = zip(*((x["id"], x["logprob"]) for x in found["top_logprobs"]), strict=True)
    np.testing.assert_allclose(theirs, logits[[*ids]] - np.logaddexp.reduce(logits), atol=0.03)


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        *((kind, None) for kind in tiny_tokenizers.KINDS),
        ("sentencepiece", ZEPHYR),
        ("legacy sentencepiece", INSTRUCT),
    ],
    ids=lambda value: str(value)[:20],
)
def test_llama_cpp_gives_our_tokens(tmp_path, kind, template):
    model, tokenizer = lm.load(save(tmp_path / "model", "llama", kind, template), "cpu")
    lm.save_gguf(model, tokenizer, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as ask:
        for text in [*TEXTS, tiny_tokenizers.TEXT[:3000]]:
            if kind == "sentencepiece" and not template:  # The docs say so.
                text = text.partition("<|")[0]
            expected = tokenizer(text).input_ids
            if template:
                messages = [dict(role="user", content=text)]
                expected = tokenizer.apply_chat_template(messages)["input_ids"]
                text = ask("apply-template", messages=messages)["prompt"]
            assert ask("tokenize", content=text, add_special=True)["tokens"] == expected


def test_transformers_4_and_5_give_a_merged_models_logits(finetune, command, tmp_path):
    ids, expected = tiny.tokens(length=40), {}
    for family in TRAINED:
        theta = dict(rope_theta=50.0) if family in ("llama", "qwen3") else {}
        kind = "qwen" if "qwen" in family else "gpt2"
        folder = save(tmp_path / f"{family}-base", family, kind, **theta)
        finetune(folder, "--steps", 3, "--targets", "all-linear,lm_head", out=f"{family}-adapter")
        command("merge", f"{family}-adapter", "--out", family)
        model, tokenizer = lm.load(f"{family}-adapter", "cpu")
        chat = tokenizer.apply_chat_template([dict(role="user", content=TEXTS[0])])["input_ids"]
        expected[family] = model(ids).numpy(), chat
        assert_near(tiny.logits(tiny.theirs(family), ids).numpy(), expected[family][0], 1e-4)
    code = f"""if True:
        import numpy, torch, transformers
        assert transformers.__version__.startswith("4.57")
        for name in {[*expected]}:
            options = dict(attn_implementation="eager")  # Its other kind ignores GPT-2's scales.
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            chat = tokenizer.apply_chat_template([dict(role="user", content={TEXTS[0]!r})])
            logits = model(torch.tensor({ids.tolist()})).logits.detach()
            numpy.savez(name, logits=logits.numpy(), chat=chat)
    """
    run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=str(PROGRAMS / "old-transformers"))
    for family, (logits, chat) in expected.items():
        with np.load(f"{family}.npz") as theirs:
            assert_near(theirs["logits"], logits, 1e-4)
            assert theirs["chat"].tolist() == chat
