"""Time a step that touches 1,000 rows of an embedding, for two sizes of the table.

A step is the lookup, its gradient and the update. torch runs on the CPU.
"""

import argparse
from functools import partial
from itertools import cycle

import numpy as np
import torch
from training import known, race, show

import vkcompute as vkc
from vkcompute import nn, optim

WIDTH, TOUCHED = 64, 1000


def batches(rows):
    return cycle(np.random.default_rng(0).integers(rows, size=(50, TOUCHED)))


def our_step(gpu, rows, name):
    table, indices = nn.Embedding(rows, WIDTH, sparse=True).to(gpu), batches(rows)
    optimizer = optim.get(name, table.parameters())

    def step():
        optimizer.zero_grad()
        (loss := table(next(indices)).sum()).backward()
        optimizer.step()
        gpu.synchronize()
        return known(float(loss))

    return step


def torch_step(rows, name):
    table, indices = torch.nn.Embedding(rows, WIDTH, sparse=True), batches(rows)
    optimizer = getattr(torch.optim, name)(table.parameters())

    def step():
        optimizer.zero_grad()
        (loss := table(torch.from_numpy(next(indices))).sum()).backward()
        optimizer.step()
        return known(loss.item())

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller table")
    arguments = parser.parse_args()
    rows = arguments.rows
    print((gpu := vkc.Compute(arguments.device)).name)
    contenders = {
        "vkcompute": partial(our_step, gpu, rows),
        "~ten times the rows": partial(our_step, gpu, 10 * rows),
        "~torch, ten times the rows": partial(torch_step, 10 * rows),
    }
    for name in ("SGD", "Adagrad", "SparseAdam"):
        show(f"{name}, {rows:,} rows", race(contenders, [name], arguments.rounds))


if __name__ == "__main__":
    main()
