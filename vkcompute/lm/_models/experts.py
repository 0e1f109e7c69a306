"""A mixture of experts. The routing stays on the device, so a step is one static recording."""

from typing import Any

import numpy as np

from ... import Array, nn, ops
from .layers import Linear, Router, zeros_like
from .llama import Design, gated


class Experts(nn.Module):
    """Each of its two layers has the rows of one expert's weight after another's."""

    def __init__(self, design: Design, count: int, mlp_width: int) -> None:
        self.design, self.count = design, count
        self.gate_up_proj = Linear(design.width, count * 2 * mlp_width, bias=False, groups=count)
        self.down_proj = Linear(mlp_width, count * design.width, bias=False, groups=count)

    def forward(self, x: Array, chosen: Array, shares: Array, residual: Array | None) -> Array:
        """The sum of each token's chosen experts, each times its share."""
        shape, x = x.shape, x.reshape(-1, x.shape[-1])
        order = ops.argsort(chosen.reshape(-1))
        tokens = ops.take(np.arange(chosen.size, dtype=np.int32) // chosen.shape[-1], order)
        offsets = (chosen.reshape(1, -1) <= np.arange(self.count, dtype=np.int32)[:, None]).sum(1)
        inner = self.gate_up_proj.grouped(ops.take(x, tokens), offsets)
        results = self.down_proj.grouped(gated(self.design, *ops.split(inner, 2, 1)), offsets)
        results = results * ops.take(shares.reshape(-1, 1), order)
        start = zeros_like(x) if residual is None else residual
        return ops.scatter_add(start.reshape(x.shape), tokens[:, None], results, 0).reshape(shape)


def choose(scores: Array, count: int, sums_to_1: bool = True) -> tuple[Array, Array]:
    """Each token's experts, and their shares."""
    shares, chosen = ops.topk(nn.softmax(scores), count)
    return chosen, shares / shares.sum(-1, keepdims=True) if sums_to_1 else shares


class MixtureOfExperts(nn.Module):
    """Qwen3's: a router, and the experts that it chooses among."""

    def __init__(self, design: Design, config: Any) -> None:
        self.experts = Experts(design, config.num_experts, config.moe_intermediate_size)
        self.gate = Router(design.width, config.num_experts, bias=False)
        self.active, self.sums_to_1 = config.num_experts_per_tok, config.norm_topk_prob

    def forward(self, x: Array, residual: Array | None) -> Any:
        return self.experts(x, *choose(self.gate(x), self.active, self.sums_to_1), residual)
