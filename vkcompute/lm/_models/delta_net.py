"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), the linear attention of Qwen3.5.

Each head has a memory S, a matrix from keys to values. A token fades it by a, corrects what it says
of the token's key, and reads it with the query:

    S ← a S;    S ← S + k ⊗ β (v − Sᵀ k);    result = Sᵀ q
"""

from typing import Any

import numpy as np

from ... import Array, Compute, autocast, nn, ops
from .caches import Positions, RecurrentState
from .causal_lm import split_heads
from .layers import Linear, placeholder, zeros_like

_CHUNK = 64


def _invert(lower: Array) -> Any:
    """(I + what is below the diagonal)⁻¹. Each turn joins pairs of inverted diagonal blocks."""
    rows, columns = np.indices(lower.shape[-2:])

    def corners(size: int) -> Any:
        """Minus the blocks that lie between those pairs."""
        is_corner = (rows // size % 2 == 1) & (columns // size == rows // size - 1)
        return lower * -is_corner.astype(np.float32)

    inverse, size = corners(1) + np.eye(len(rows), dtype=np.float32), 2
    while size < len(rows):
        inverse, size = ops.matmul(inverse @ corners(size), inverse, residual=inverse), 2 * size
    return inverse


def _invert_backward(g: Array, inverse: Array, lower: Array) -> Array:
    flipped = inverse.swapaxes(-1, -2)
    return flipped @ g @ flipped * -np.tri(g.shape[-1], k=-1, dtype=np.float32)


_inverted = ops.custom(_invert, _invert_backward)


def _in_chunks(q: Array, k: Array, v: Array, log_a: Array, beta: Array, memory: Any) -> Any:
    """The results and the last memory. The tokens of a chunk are solved for together.

    The arrays are (batch, length, heads, features). The memory may be None, for zeros.
    """
    batch, length, heads, _ = q.shape
    size = min(_CHUNK, length)

    def chunked(x: Array) -> Array:
        """To (chunks, batch, heads, size, features). Padding leaves the memory as it is."""
        x = ops.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)]) if length % size else x
        return x.reshape(batch, -1, size, heads, x.shape[3]).transpose(1, 0, 3, 2, 4)

    q, k, v, log_a, beta = map(chunked, (q, k, v, log_a, beta))
    is_earlier = np.tri(size, dtype=bool)
    faded = is_earlier.astype(np.float32) @ log_a  # since the chunk's start, as a logarithm
    between = ops.exp(ops.where(is_earlier, faded - faded.swapaxes(3, 4), -np.inf))
    from_start, to_end = ops.exp(faded), ops.exp(faded[..., -1:, :] - faded)

    # With the chunk's first memory S, its corrections β (v − Sᵀ k) are own + from_memory @ S.
    solver = _inverted(k @ k.swapaxes(3, 4) * beta * between) * beta.swapaxes(3, 4)
    own, from_memory = solver @ v, solver @ (k * -from_start)
    # So the next chunk's memory is kept @ S + written, and only that product is done in turn.
    keys = (k * to_end).swapaxes(3, 4)
    fading = from_start[..., -1:, :] * np.eye(k.shape[4], dtype=np.float32)
    kept, written = ops.matmul(keys, from_memory, residual=fading), keys @ own
    memories = [zeros_like(written[0]) if memory is None else memory]
    for chunk in range(len(q)):
        memories.append(ops.matmul(kept[chunk], memories[-1], residual=written[chunk]))

    first = ops.stack(memories[:-1])
    corrections = ops.matmul(from_memory, first, residual=own)
    within = q @ k.swapaxes(3, 4) * between
    results = ops.matmul(within, corrections, residual=(q * from_start) @ first)
    results = results.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[4])
    return results[:, :length], memories[-1]


def _one_token(q: Array, k: Array, v: Array, log_a: Array, beta: Array, memory: Any) -> Any:
    q, k, v, log_a, beta = (x.swapaxes(1, 2) for x in (q, k, v, log_a, beta))
    memory = memory * ops.exp(log_a)
    memory = ops.matmul(k.swapaxes(2, 3), (v - k @ memory) * beta, residual=memory)
    return (q @ memory).swapaxes(1, 2), memory


def _softplus(x: Array) -> Array:
    """log(1 + eˣ), which is this loss for a target of 0."""
    return nn.binary_cross_entropy_with_logits(x, zeros_like(x), reduction="none")


class GatedDeltaNet(nn.Module):
    def __init__(self, config: Any) -> None:
        width, self.heads = config.hidden_size, config.linear_num_value_heads
        self.key_size, self.value_size = config.linear_key_head_dim, config.linear_value_head_dim
        self.key_heads = config.linear_num_key_heads
        values = self.heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + values
        self.dt_bias, self.A_log = placeholder(self.heads), placeholder(self.heads)
        taps = config.linear_conv_kernel_dim
        self.conv1d = nn.Conv1d(channels, channels, taps, groups=channels, bias=False)
        self.norm = nn.RMSNorm(self.value_size, config.rms_norm_eps)
        self.out_proj = Linear(values, width, bias=False)
        self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a = (
            Linear(width, size, bias=False) for size in (channels, values, self.heads, self.heads)
        )
        # This gives a length of √size, where the rule wants 1.
        self.key_norm = nn.RMSNorm(self.key_size, 1e-6 / self.key_size, elementwise_affine=False)

    def new_cache(self, compute: Compute, batch: int, steps: int) -> RecurrentState:
        channels, _, taps = self.conv1d.weight.shape
        memory = compute.zeros((batch, self.heads, self.key_size, self.value_size))
        return RecurrentState(compute.zeros((batch, channels, taps - 1)), memory)

    def forward(self, x: Array, positions: Positions, cache: Any, residual: Array | None) -> Any:
        state = cache if isinstance(cache, RecurrentState) else None
        # Padding comes first, and zeros leave an empty memory so.
        x = x if positions.is_token is None else ops.where(positions.is_token, x, 0.0)
        mixed = self._convolved(self.in_proj_qkv(x), state)
        a, b, gate = self.in_proj_a(x), self.in_proj_b(x), self.in_proj_z(x)
        with autocast(enabled=False):  # In 16 bits, errors would add up along the sequence.
            keys = self.key_heads * self.key_size
            q, k, v = ops.split(mixed, [keys, 2 * keys], 2)
            q, k = self._as_keys(q, 1 / self.key_size), self._as_keys(k, self.key_size**-0.5)
            log_a = (_softplus(a + self.dt_bias) * -ops.exp(self.A_log))[..., None]
            rule = _one_token if state and x.shape[1] == 1 else _in_chunks
            v, beta = split_heads(v, self.value_size), nn.sigmoid(b)[..., None]
            results, memory = rule(q, k, v, log_a, beta, state and state.memory)
        if state:
            state.memory[...] = memory
        results = self.norm(results, for_products=True).reshape(gate.shape)
        return self.out_proj(nn.swiglu(gate, results), residual)

    def _convolved(self, x: Array, state: RecurrentState | None) -> Array:
        """Each channel with its own last few tokens."""
        x, earlier = x.swapaxes(1, 2), self.conv1d.weight.shape[2] - 1
        if state is None:
            x = ops.pad(x, [(0, 0), (0, 0), (earlier, 0)])
        else:
            x = ops.concatenate([state.last_inputs, x], 2)
            state.last_inputs[...] = x[..., x.shape[2] - earlier :]
        return nn.silu(self.conv1d(x).swapaxes(1, 2))

    def _as_keys(self, x: Array, scale: float) -> Array:
        """Normalized, and once for each of the value heads that share it."""
        x = self.key_norm(split_heads(x, self.key_size))[:, :, :, None]
        shape = (*x.shape[:3], self.heads // self.key_heads, self.key_size)
        return split_heads(ops.broadcast_to(x, shape) * scale, self.key_size)
