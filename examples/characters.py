"""Train a small transformer to predict the next character of a text.

Stop it with Ctrl-C and run it again: it resumes exactly. By default the text is the manual that
comes with Python.
It needs: pip install ".[demo]"
"""

import argparse
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute.optim import schedules

CONTEXT, WIDTH, HEADS, BATCH = 32, 64, 4, 16


class Block(nn.Module):
    def __init__(self):
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.05),
        )

    def forward(self, x):
        batch, length, _ = x.shape
        normed = self.norm(x)
        q, k, v = (
            layer(normed).reshape(batch, length, HEADS, -1).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, characters):
        self.characters = nn.Embedding(characters, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, tokens):
        return self.layers(self.characters(tokens) + self.positions(np.arange(tokens.shape[1])))


def save(folder, model, optimizer, losses):
    """A checkpoint counts only once its last file is there."""
    target = folder / f"step-{len(losses):07}"
    target.mkdir(parents=True, exist_ok=True)
    np.save(target / "losses.npy", losses)
    model.save(target / "model.safetensors")
    optimizer.save(target / "optimizer.safetensors")


def resume(folder, model, optimizer):
    latest = max(folder.glob("step-*/optimizer.safetensors"), default=None)
    if latest is None:
        return []
    model.load(latest.with_name("model.safetensors"))
    optimizer.load(latest)
    print(f"Resuming at step {optimizer.steps_taken}")
    return np.load(latest.with_name("losses.npy")).tolist()


def plot(losses, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, linewidth=0.7)
    axes.set(xlabel="step", ylabel="loss, nats per character")
    figure.savefig(path)


def sample(gpu, model, tokens, length):
    next_odds = gpu.capture(lambda window: nn.softmax(model(window)[0, -1]))
    rng, tokens = np.random.default_rng(0), list(tokens)
    with nn.no_grad():
        for _ in range(length):
            odds = next_odds(np.array([tokens[-CONTEXT:]])).numpy().astype(float)
            tokens.append(rng.choice(len(odds), p=odds / odds.sum()))
    return tokens


def train(text, folder, device, steps, stop_at):
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    gpu = vkc.Compute(device)
    nn.manual_seed(0)
    model = Model(len(alphabet)).to(gpu)
    rate = schedules.warmup(schedules.cosine(0.01, steps - steps // 10), steps // 10)
    optimizer = optim.AdamW(model.named_parameters(), lr=rate, max_grad_norm=1.0)
    losses = resume(folder, model, optimizer)

    @gpu.capture
    def train_step(windows):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(windows[:, :-1]), windows[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    interrupts = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    with tqdm(initial=len(losses), total=steps) as progress:
        while (step := len(losses)) < min(steps, stop_at) and not interrupts:
            # The step's number seeds its batch and its dropout, so a resume needs nothing more.
            nn.manual_seed(step)
            starts = np.random.default_rng(step).integers(len(tokens) - CONTEXT, size=(BATCH, 1))
            losses.append(float(train_step(tokens[starts + np.arange(CONTEXT + 1)])))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            progress.update()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    save(folder, model, optimizer, losses)
    plot(losses, folder / "loss.png")
    print(f"Saved {len(losses)} steps and loss.png in {folder}")
    if len(losses) >= steps:
        print("".join(alphabet[sample(gpu, model.eval(), tokens[:CONTEXT], min(steps, 200))]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--folder", type=Path, default=Path("characters-run"))
    parser.add_argument("--device", default=os.environ.get("VKCOMPUTE_DEVICE") or "auto")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--stop-at", type=int, default=np.inf, help="save and stop at this step")
    given = parser.parse_args()
    try:
        text = given.text.read_text("utf-8") if given.text else "".join(topics.values())
        if len(text) <= CONTEXT or given.steps < 1:
            parser.error(f"it needs at least one step, and a text of over {CONTEXT} characters")
        train(text, given.folder, given.device, given.steps, given.stop_at)
    except (vkc.Error, OSError, UnicodeError) as error:
        raise SystemExit(error) from None
