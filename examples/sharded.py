"""Train on several processes, each with a share of the optimizer's state:

    torchrun --nproc-per-node 2 examples/sharded.py

Run with plain python, it gives the same weights. Halfway, it resumes from a checkpoint.
It needs: pip install ".[torch]"
"""

import argparse
import io
import os

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from vkcompute.torch import AdamW

SETTINGS = dict(lr=0.01, max_grad_norm=0.1, skip_nonfinite=True)
STEPS, BATCH = 12, 16


def make_optimizer(model):
    if dist.is_initialized():
        return ZeroRedundancyOptimizer(model.parameters(), AdamW, **SETTINGS)
    return AdamW(model.parameters(), **SETTINGS)


def through_a_checkpoint(optimizer, model):
    file = [io.BytesIO()]
    if dist.is_initialized():
        optimizer.consolidate_state_dict(to=0)
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), file[0])
    if dist.is_initialized():
        dist.broadcast_object_list(file)  # as a shared disk would
    resumed = make_optimizer(model)
    resumed.load_state_dict(torch.load(io.BytesIO(file[0].getvalue()), weights_only=True))
    return resumed


def train(spoil_step=None):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = torch.nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        x = torch.randn(BATCH, 8)[rank::ranks]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2]).backward()
        if step == spoil_step:
            net[2].bias.grad[0] = torch.inf  # Only one rank has this tensor, and all must skip.
        optimizer.step()
        if step == STEPS // 2:
            optimizer = through_a_checkpoint(optimizer, model)
    return torch.nn.utils.parameters_to_vector(net.parameters()).detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="write the final weights here")
    path = parser.parse_args().save
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    weights = train(spoil_step=3)
    if os.environ.get("RANK", "0") == "0":
        print(f"The weights sum to {weights.sum():.4f}")
        if path:
            torch.save(weights, path)
    if dist.is_initialized():
        dist.destroy_process_group()
