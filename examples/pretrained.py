"""Fine-tune a pretrained PyTorch model on the device, and hand its weights back to torch.

"images" teaches ResNet-50 to read handwritten digits: the UCI set of E. Alpaydin and C. Kaynak, as
shipped with scikit-learn. "text" teaches MiniLM which of Python's packages a docstring comes from.
It needs: pip install ".[demo,torch]" transformers
"""

import argparse
import ast
import os
import sysconfig
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.datasets import load_digits
from tqdm import tqdm

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute.torch import convert

BATCH = 16
PACKAGES = "asyncio", "email", "importlib", "logging", "unittest", "xml"


def images(name):
    """Returns a torch model, its inputs by name, and a learning rate."""
    digits = load_digits()
    small = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
    pixels = torch.nn.functional.interpolate(small, 64, mode="bilinear").expand(-1, 3, -1, -1)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name or "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
    )
    return model, dict(pixel_values=pixels, labels=torch.tensor(digits.target)), 1e-3


def docstrings(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield ast.get_docstring(node)


def text(name):
    name = name or "sentence-transformers/all-MiniLM-L6-v2"
    labels = {x: label for label, package in enumerate(PACKAGES) for x in docstrings(package)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer([*labels], padding=True, truncation=True, max_length=32, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(PACKAGES)
    )
    return model, dict(inputs, labels=torch.tensor([*labels.values()])), 2e-4


def batches(data, rows):
    return [{name: x[part] for name, x in data.items()} for part in rows.split(BATCH)]


def accuracy(model, held_out):
    """Of either kind of model."""
    model.eval()
    with nn.no_grad(), torch.no_grad():
        guesses = [np.asarray(model(**batch).logits.argmax(-1)) for batch in held_out]
    return np.mean(np.concatenate(guesses) == np.concatenate([x["labels"] for x in held_out]))


def fine_tune(original, data, rate, device=None, epochs=2):
    """Returns the held-out accuracy on the device, and then in torch."""
    rows = torch.randperm(len(data["labels"]))
    held_out, rows = batches(data, rows[: len(rows) // 5]), rows[len(rows) // 5 :]
    rows = rows[: len(rows) // BATCH * BATCH]
    print(f"Held-out accuracy before: {accuracy(original, held_out):.1%}")

    gpu = vkc.Compute(device or os.environ.get("VKCOMPUTE_DEVICE") or "auto")
    model = convert(original, gpu).train()
    schedule = optim.schedules.cosine(rate, epochs * len(rows) // BATCH)
    optimizer = optim.AdamW(model.parameters(), lr=schedule, max_grad_norm=1.0)

    @gpu.capture
    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    for epoch in range(1, epochs + 1):
        progress = tqdm(batches(data, rows[torch.randperm(len(rows))]), f"epoch {epoch}/{epochs}")
        for batch in progress:
            progress.set_postfix(loss=f"{float(step(batch)):.3f}")

    original.load_state_dict({name: torch.as_tensor(x) for name, x in model.state_dict().items()})
    scores = accuracy(model, held_out), accuracy(original, held_out)
    print(f"Held-out accuracy after: {scores[0]:.1%} on {gpu.name}, {scores[1]:.1%} in torch")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["images", "text"])
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--device")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", help="a folder to save the trained model in")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0), nn.manual_seed(0)
    original, data, rate = (images if given.task == "images" else text)(given.model)
    fine_tune(original, data, rate, given.device, given.epochs)
    if given.out:
        original.save_pretrained(given.out)
