"""For tests of fine-tuning runs."""

import csv

from vkcompute.lm._training.trainer import Trainer


def column(folder, name="loss"):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def at_step(monkeypatch, number, action):
    def step(self, own, examples, real=Trainer.step):
        if own + 1 == number:
            monkeypatch.setattr(Trainer, "step", real)
            action()
        return real(self, own, examples)

    monkeypatch.setattr(Trainer, "step", step)
