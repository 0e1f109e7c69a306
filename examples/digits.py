"""Train a small network to read handwritten digits, all on the device.

Each step is one replay: a batch goes up, and its loss comes down. The data is the UCI set of
E. Alpaydin and C. Kaynak, as shipped with scikit-learn.
It needs: pip install ".[demo]"
"""

import argparse
import os
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import vkcompute as vkc
from vkcompute import nn, optim

BATCH = 64


def train(device, epochs):
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.2, stratify=labels, random_state=0
    )
    gpu, rng = vkc.Compute(device), np.random.default_rng(0)
    nn.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)).to(
        gpu
    )
    starts = range(0, len(train_x), BATCH)
    rate = optim.schedules.cosine(0.02, epochs * len(starts))
    optimizer = optim.AdamW(model.parameters(), lr=rate)

    @gpu.capture
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    seconds, before = [], gpu.stats()
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in np.split(rng.permutation(len(train_x)), starts[1:]):
            start = time.perf_counter()
            losses.append(float(step(train_x[batch], train_y[batch])))
            seconds.append(time.perf_counter() - start)
        print(f"epoch {epoch:2}/{epochs}  loss {np.mean(losses):.4f}", flush=True)
    after = gpu.stats()

    with nn.no_grad():
        accuracy = float((model.eval()(test_x).argmax(1) == test_y).mean())
    print(f"\nDevice: {gpu.name} ({gpu.device})")
    print(f"Held-out accuracy: {accuracy:.1%} on {len(test_y)} digits")
    print(f"Time per step: {1000 * np.median(seconds):.2f} ms")
    if gpu.backend == "vulkan":
        print(
            f"{len(seconds)} steps: {after.submits - before.submits} submits, "
            f"{after.bytes_uploaded - before.bytes_uploaded} bytes up, "
            f"{after.bytes_downloaded - before.bytes_downloaded} bytes down"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        default=os.environ.get("VKCOMPUTE_DEVICE") or "auto",
        help="auto, cpu, vulkan, vulkan:1 or part of a device's name",
    )
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train(arguments.device, arguments.epochs)
    except vkc.Error as error:
        raise SystemExit(error) from None
