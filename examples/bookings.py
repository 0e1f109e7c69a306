"""Teach SmolLM2 to turn requests for a table into JSON, and score it on requests it has not seen.

It makes up the data, runs `vkcompute finetune`, counts the exactly right answers before and after,
and exports the result for llama.cpp. It needs: pip install ".[lm]". Other arguments go to
`vkcompute finetune`.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import vkcompute as vkc
from vkcompute import lm

SYSTEM = "Answer in JSON with name, guests, day and time."
NAMES = "Ada Bruno Chen Dara Elif Femi Greta Hugo Ines Jonas Kofi Lena Mateo Nora Omar Priya"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
COUNTS = "two three four five six seven eight"
REQUESTS = [
    "A table for {guests} on {day} at {time}, please. The name is {name}.",
    "This is {name}. Can you seat {guests} of us at {time} on {day}?",
    "{day}, {time}, {guests} people, under {name}.",
    "Hi, I'm {name} and I'd like to book {day} at {time} for {guests}.",
]


def booking(rng):
    name, day = rng.choice(NAMES.split()), rng.choice(DAYS.split())
    guests, time = rng.randint(2, 8), f"{rng.randint(5, 9)}pm"
    answer = dict(name=name, guests=guests, day=day, time=time)
    words = answer | dict(guests=COUNTS.split()[guests - 2])
    return rng.choice(REQUESTS).format(**words), json.dumps(answer)


def conversations(count):
    """No two have the same request."""
    rng, answers = random.Random(0), {}
    while len(answers) < count:
        answers.setdefault(*booking(rng))
    roles = "system", "user", "assistant"
    return [
        [dict(role=role, content=x) for role, x in zip(roles, (SYSTEM, *pair), strict=True)]
        for pair in answers.items()
    ]


def is_right(text, expected):
    try:
        return json.loads(text) == json.loads(expected)
    except ValueError:
        return False


def score(model_name, adapter, tests):
    has_gpu = any(device.kind != "software" for device in vkc.devices())
    model, tokenizer = lm.load(model_name, "vulkan" if has_gpu else "cpu", adapter=adapter)
    texts = [lm.generate(model, tokenizer, messages[:-1], max_tokens=36) for messages in tests]
    right = sum(is_right(text, x[-1]["content"]) for text, x in zip(texts, tests, strict=True))
    print(f"{tests[0][1]['content']}\n  {texts[0]!r}")
    print(
        f"Exactly right {'after' if adapter else 'before'}: {right} of {len(tests)}\n", flush=True
    )


def run(command):
    print("$", *command, flush=True)
    if status := subprocess.call([sys.executable, "-m", *command]):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("bookings"))
    parser.add_argument("--examples", type=int, default=160, help="to train on")
    parser.add_argument("--tests", type=int, default=20, help="to hold out")
    arguments, others = parser.parse_known_args()

    rows, folder = conversations(arguments.tests + arguments.examples), arguments.folder
    tests, training = rows[: arguments.tests], rows[arguments.tests :]
    folder.mkdir(exist_ok=True)
    for name, own in (("train", training), ("test", tests)):
        lines = "".join(json.dumps(dict(messages=messages)) + "\n" for messages in own)
        (folder / f"{name}.jsonl").write_text(lines, "utf-8")

    score(arguments.model, None, tests)
    command = ["vkcompute", "finetune", arguments.model, folder / "train.jsonl"]
    command += ["--held-out", folder / "test.jsonl", "--out", folder / "adapter"]
    command += ["--epochs", "1", "--batch-size", "4", "--learning-rate", "1e-3", *others]
    run(command)
    score(arguments.model, folder / "adapter", tests)
    (folder / "model.gguf").unlink(missing_ok=True)
    run(["vkcompute", "export", folder / "adapter", "--out", folder / "model.gguf"])


if __name__ == "__main__":
    main()
