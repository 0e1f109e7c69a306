"""torch's operations in terms of its others, where its own decomposition is missing or slow."""

from collections.abc import Callable
from functools import partial
from math import inf
from threading import RLock
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import _replication_pad, multilabel_margin_loss_forward

from ..._array.modes import mode
from ..._base.errors import Error
from .._tensors import has_foreign_memory, map_tensors, plainly, tensors_in
from . import tensor
from .tensor import download, host_view, is_constant, set_data, writable

aten: Any = torch.ops.aten
RESHAPING = "contiguous", "reshape", "reshape_as", "flatten", "ravel"
CASTING = "to", "type", "type_as", "float", "long"
_onednn_lock = RLock()  # Its switch is the whole process's.


def _has_mask(indices: Any) -> bool:
    return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)


def _positions(indices: Any) -> list[Any]:
    """Only the masks go to the host."""
    return [z for x in indices for z in (x.nonzero().unbind(1) if _has_mask([x]) else [x])]


def _index(x: Any, indices: Any) -> Any:
    return aten.index(x, _positions(indices)) if _has_mask(indices) else NotImplemented


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not _has_mask(indices):
        return NotImplemented
    (axis, mask), *others = [(i, index) for i, index in enumerate(indices) if index is not None]
    after = x.ndim - axis - mask.ndim
    if others or values.numel() != values.shape[values.ndim - after :].numel():
        return aten.index_put(x, _positions(indices), values, accumulate)
    # All its places get the same values, so their number need not be known.
    mask, values = mask.reshape(*mask.shape, *[1] * after).bool(), values.to(x.dtype)
    return torch.where(mask, x + values if accumulate else values, x).reshape(x.shape)


def _solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """Through the inverse, whose diagonal blocks double in size at each turn."""
    a, steps = a.triu() if upper else a.tril(), torch.arange(size := a.shape[-1])
    inverse = torch.eye(size) if unitriangular else a.diagonal(0, -2, -1).reciprocal().diag_embed()
    for level in range((size - 1).bit_length()):
        between = a * ((steps[:, None] ^ steps) >> level == 1)
        inverse = inverse - inverse @ between @ inverse
    return inverse @ b if left else b @ inverse


def _ranked(x: Any, rank: Any, dim: int, keepdim: bool) -> Any:
    ordered = torch.atleast_1d(x).sort(dim=dim, stable=True)
    found = [z.gather(dim, rank.expand_as(z.narrow(dim, 0, 1))) for z in ordered]
    return tuple(z if keepdim and x.ndim else z.squeeze(dim) for z in found)


def _median(skips_nan: bool, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(skips_nan, x.reshape(-1), 0)[0]
    count = (x == x).sum(dim, True)
    middle = (count - 1).clamp(0) // 2
    rank = middle if skips_nan else count.where((x != x).any(dim, True), middle)  # NaN sorts last.
    return _ranked(x, rank, dim, keepdim)


def _histogram(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:
        min, max = x.min().item(), x.max().item()
    min, max = (min - 1, max + 1) if min == max else (min, max)
    places = ((x - min) * bins / (max - min)).clamp(0, bins - 1).long().reshape(-1)
    counts = ((x >= min) & (x <= max)).to(x.dtype).reshape(-1)
    return x.new_zeros(bins).index_add(0, places, counts)


def _multinomial(x: Any, count: int, replacement: bool = False, generator: Any = None) -> Any:
    """The winners of a race of exponential clocks, as torch draws them without replacement."""
    if replacement and count > 1:
        totals, draws = x.cumsum(-1), torch.rand(*x.shape[:-1], count)
        return torch.searchsorted(totals, draws * totals[..., -1:], right=True)
    return (x / torch.empty_like(x).exponential_()).topk(count).indices


def _scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True
) -> Any:
    shape, (x, index, src) = x.shape, torch.atleast_1d(x, index, src)
    # Each value takes in the earlier ones for its place, and the last is the one that stays.
    combine = getattr(torch, dict(prod="mul", amax="maximum", amin="minimum").get(reduce, "add"))
    (index, order), length = index.sort(dim), index.shape[dim]
    src, steps = src.gather(dim, order), torch.arange(length).view(-1, *[1] * (~dim % x.ndim))
    for step in (2**i for i in range((length - 1).bit_length())):
        is_same = (index == index.roll(step, dim)) & (steps >= step)
        src = combine(src, src.roll(step, dim)).where(is_same, src)
    x = x.scatter(dim, index, combine(src, x.gather(dim, index)) if include_self else src)
    if reduce == "mean":
        counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(src))
        x = x / counts.clamp(1) if x.is_floating_point() else x // counts.clamp(1)
    return x.view(shape)


def _index_reduce(x: Any, dim: int, index: Any, source: Any, *args: Any, **options: Any) -> Any:
    index = index.view(-1, *[1] * (~dim % x.ndim)) if x.ndim else index.view(source.shape)
    return _scatter_reduce(x, dim, index.long().expand_as(source), source, *args, **options)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    values = torch.cat([x.new_zeros(1), source.reshape(-1)])
    return values[mask.reshape(-1).cumsum(0)].view(x.shape).where(mask, x)


# They are below autograd, by the names of operations. One may decline with NotImplemented.
FORMULAS: dict[str, Callable[..., Any]] = {
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": lambda *args: aten.index_put(*args[:4]),
    "put": lambda x, at, values, *adds: (
        x.reshape(-1).index_put([at], values.reshape(at.shape), *adds).view(x.shape)
    ),
    "masked_select": lambda *both: (pair := torch.broadcast_tensors(*both))[0][pair[1]],
    "masked_scatter": _masked_scatter,
    "scatter_reduce": _scatter_reduce,
    "index_reduce": _index_reduce,
    "index_add": lambda x, dim, index, *args, **options: (
        NotImplemented if index.ndim else x.index_add(dim, index[None], *args, **options)
    ),
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "normal_functional": lambda x, mean=0, std=1: mean + std * torch.randn_like(x),
    "addbmm": lambda x, a, b, **k: x.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), **k),
    "linalg_solve_triangular": _solve_triangular,
    "kthvalue": lambda x, k, dim=-1, keepdim=False: _ranked(x, torch.tensor(k - 1), dim, keepdim),
    "median": partial(_median, False),
    "nanmedian": partial(_median, True),
    "histc": _histogram,
    "multinomial": _multinomial,
}


def _attention(run: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    """In a capture, transformers spells out causal masks. Without one, half the work goes."""
    options |= zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)
    mask, lengths = options.get("attn_mask"), (query.shape[-2], key.shape[-2])
    if mask is not None and is_constant(mask) and mask.dtype == torch.bool:
        with torch._C._DisableTorchDispatch():
            if (mask := host_view(mask)).all():
                options |= dict(attn_mask=None)
            elif (mask == mask.new_ones(lengths).tril()).all():
                options |= dict(attn_mask=None, is_causal=True)
    if (mask := options.get("attn_mask")) is not None and mask.dtype == torch.bool:
        # All layers share its float form. Else each would keep its own for the backward pass.
        state = mask.memory, mask.memory.writes
        if mask.additive[0] != state or has_foreign_memory(mask.memory.host):
            mask.additive = state, torch.where(mask, 0.0, -inf)
        options["attn_mask"] = mask.additive[1]
    return run(query, key, value, **options)


def _batch_norm(run: Any, *args: Any) -> Any:
    mean, var, training = args[3:6]
    if training and mean is not None:
        writable(mean), writable(var)
    return run(*args)


def _embedding(run: Any, weight: Any, *args: Any) -> Any:
    weight.memory.is_sparse |= any(args[3:])
    return run(weight, *args[:3])


def _recurrent(run: Any, x: Any, second: Any, *args: Any) -> Any:
    """oneDNN's LSTM has a derivative that only it can work out."""
    is_packed = isinstance(second, torch.Tensor) and not second.is_floating_point()
    with _onednn_lock, torch.backends.mkldnn.flags(False, allow_tf32=None):
        return run(x, download(second) if is_packed else second, *args)


def _pack_sequences(run: Any, x: Any, lengths: Any, batch_first: bool) -> Any:
    """torch packs the numbers of the rows, on the host."""
    numbers = plainly(lambda: torch.arange(x.shape[:2].numel()).view(x.shape[:2]))()
    rows, sizes = plainly(run)(numbers, download(lengths), batch_first)
    return x.flatten(0, 1)[rows], sizes


def _pad_sequences(run: Any, x: Any, sizes: Any, batch_first: bool, value: Any, length: int) -> Any:
    numbers = plainly(torch.arange)(len(x))
    rows, lengths = plainly(run)(numbers, download(sizes), batch_first, len(x), length)
    return torch.cat([x, x.new_full((1, *x.shape[1:]), value)])[rows], lengths


def _embedding_bag(_: Any, weight: Any, indices: Any, offsets: Any, *args: Any) -> Any:
    by_frequency, mode, sparse, factors, has_last, padding = args
    if by_frequency or sparse:
        raise Error("vkcompute has no EmbeddingBag with sparse or scale_grad_by_freq")
    bags = torch.searchsorted(offsets, torch.arange(len(indices)), right=True) - 1
    count, rows, reduce = len(offsets) - has_last, weight[indices], ("sum", "mean", "amax")[mode]
    bags = bags if padding is None else bags.where(indices != padding % len(weight), count)
    rows = rows if factors is None else rows * factors[:, None]
    empty, bags = weight.new_zeros(count + 1, weight.shape[1]), bags[:, None].expand_as(rows)
    return empty.scatter_reduce(0, bags, rows, reduce, include_self=False)[:count], None, None, None


def _distances(run: Any, a: Any, b: Any, p: float = 2, compute_mode: str = "if_necessary") -> Any:
    if p == 2 and max(a.shape[-2], b.shape[-2]) > 25 and not compute_mode.startswith("donot"):
        return run(a, b)  # as a matrix product
    differences = a[..., None, :] - b[..., None, :, :]
    return differences.norm(p if differences.numel() else 2, -1)


def _set_data(_: Any, x: Any, values: Any) -> None:
    if (x.shape, x.dtype) != (values.shape, values.dtype):
        raise Error("a forward pass on the device cannot give .data another shape or type")
    set_data(x, values)


def _copying(name: str, run: Any, x: Any, *args: Any, **options: Any) -> Any:
    """Where torch would have copied an input, a write to the result must not reach that."""
    moves = name == "to" and not tensors_in((args, options), torch.dtype | torch.Tensor)
    return run(x.clone() if name in x.memory.copied_by and not moves else x, *args, **options)


def _cpu(_: Any, x: Any, **options: Any) -> Any:
    """As from any GPU, it frees the device's memory, as for features that a hook collects."""
    stays = x.requires_grad or is_constant(x) or mode.capture
    return x if stays else tensor.constant(x.memory.backend, download(x))


def _by_decomposition(operation: Any, run: Any, x: Any, *args: Any, **options: Any) -> Any:
    """For one whose derivative has no decomposition. None of them takes volumes."""
    return (run if x.ndim == 5 else decomposition_table[operation.default])(x, *args, **options)


# By the names of torch's functions. Each takes that function, and then its arguments.
ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "batch_norm": _batch_norm,
    "embedding": _embedding,
    "softmax": lambda run, x, dim, dtype=None: run(x.to(dtype or x.dtype), dim),
    "log_softmax": lambda run, x, dim, dtype=None: run(x.to(dtype or x.dtype), dim),
    "dropout": lambda run, x, p, train: run(x, p, train) if train and p else x,
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _recurrent),
    "_pack_padded_sequence": _pack_sequences,
    "_pad_packed_sequence": _pad_sequences,
    "pad": lambda run, x, pad, mode="constant", value=None: (
        _replication_pad(x, [*map(int, pad)]) if mode == "replicate" else run(x, pad, mode, value)
    ),
    "embedding_bag": _embedding_bag,
    "set_data": _set_data,
    **{name: partial(_copying, name) for name in RESHAPING + CASTING},
    "cpu": _cpu,
    "_weight_norm": lambda _, v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)),
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,  # No nested tensor is made then.
    "multilabel_margin_loss": lambda _, *args: multilabel_margin_loss_forward(*args)[0],
    "tensor_split": lambda run, x, *args, **options: run(
        x, *map_tensors(download, args), **options
    ),
    "bilinear": lambda _, a, b, w, bias=None: (
        torch.einsum("...i,oij,...j->...o", a, w, b) + (0 if bias is None else bias)
    ),
    "grid_sampler": partial(_by_decomposition, aten.grid_sampler_2d),
    "grid_sampler_2d": partial(_by_decomposition, aten.grid_sampler_2d),
    "multi_margin_loss": partial(_by_decomposition, aten.multi_margin_loss),
    "cdist": _distances,
    "pdist": lambda _, x, p=2: torch.sub(*x[torch.triu_indices(len(x), len(x), 1)]).norm(p, -1),
}
