"""Train a small network to read handwritten digits.

NumPy computes the gradients, and vkcompute's Adam updates the weights: as an optimizer, or with
--direct through `adam_update`. The data is the UCI set of E. Alpaydin and C. Kaynak, as shipped
with scikit-learn.
It needs: pip install ".[demo]"
"""

import argparse
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import vkcompute as vkc
from vkcompute import Parameter, optim

HIDDEN = 128
BATCH = 64
RATE = 5e-3


class Network:
    def __init__(self, rng):
        def dense(inputs, outputs):
            weights = rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs))
            return Parameter(weights.astype(np.float32)), Parameter(np.zeros(outputs, np.float32))

        self.w1, self.b1 = dense(64, HIDDEN)
        self.w2, self.b2 = dense(HIDDEN, 10)
        self.parameters = [self.w1, self.b1, self.w2, self.b2]

    def forward(self, images):
        hidden = np.maximum(images @ self.w1.data + self.b1.data, 0)
        return hidden, hidden @ self.w2.data + self.b2.data

    def backward(self, images, labels):
        """Set every gradient, and return the mean cross-entropy."""
        hidden, logits = self.forward(images)
        logits -= logits.max(axis=1, keepdims=True)
        log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        targets = np.eye(10, dtype=np.float32)[labels]
        delta = (np.exp(log_probabilities) - targets) / len(labels)
        self.w2.grad, self.b2.grad = hidden.T @ delta, delta.sum(axis=0)
        delta = (delta @ self.w2.data.T) * (hidden > 0)
        self.w1.grad, self.b1.grad = images.T @ delta, delta.sum(axis=0)
        return -(log_probabilities * targets).sum() / len(labels)

    def accuracy(self, images, labels):
        return (self.forward(images)[1].argmax(axis=1) == labels).mean()


class DirectAdam:
    """The caller of `adam_update` keeps the moments and counts the steps."""

    def __init__(self, parameters, lr, device):
        self.compute = vkc.Compute(device)
        self.moments = [(p, *(self.compute.zeros(p.data.shape) for _ in "mv")) for p in parameters]
        self.lr, self.steps = lr, 0

    def step(self):
        self.steps += 1
        for p, m, v in self.moments:
            self.compute.learning.adam_update(p.data, p.grad, m, v, self.lr, step=self.steps)


def train(device, epochs, direct):
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.2, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    network = Network(rng)
    optimizer = (DirectAdam if direct else optim.Adam)(network.parameters, lr=RATE, device=device)

    seconds = []
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in np.array_split(rng.permutation(len(train_x)), len(train_x) // BATCH):
            start = time.perf_counter()
            losses.append(network.backward(train_x[batch], train_y[batch]))
            middle = time.perf_counter()
            optimizer.step()
            end = time.perf_counter()
            seconds.append((end - start, end - middle))
        print(f"epoch {epoch:2}/{epochs}  loss {np.mean(losses):.4f}", flush=True)

    compute = optimizer.compute
    whole, update = 1000 * np.median(seconds, axis=0)
    print(f"\nDevice: {compute.name} ({compute.device}), {compute.stats().dispatches} dispatches")
    print(f"Held-out accuracy: {network.accuracy(test_x, test_y):.1%} on {len(test_y)} digits")
    print(f"Time per step: {whole:.2f} ms, of which {update:.2f} ms in the optimizer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="auto, cpu, vulkan, vulkan:1 or part of a device's name")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--direct", action="store_true", help="call adam_update for each tensor")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train(arguments.device, arguments.epochs, arguments.direct)
    except vkc.Error as error:
        raise SystemExit(error) from None
