"""One small GPT, written once for our `nn` and for torch's."""

from typing import NamedTuple

from vkcompute import nn

_MATRICES = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
_VECTORS = [(768,)] * 6 + [(2304,), (3072,)]
GPT2_MATRICES = _MATRICES * 12
GPT2_SHAPES = [(50257, 768), (1024, 768), *(_MATRICES + _VECTORS) * 12, (768,), (768,)]


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    batch: int
    length: int
    vocabulary: int

    def __str__(self):
        return f"{self.layers} layers of {self.width}, batch {self.batch} x {self.length}"


def our_attention(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def torch_attention(q, k, v):
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(q, k, v, is_causal=True)


def model(m, size):
    """`m` is either library's `nn`. The logits have a row for each token."""
    width, attention = size.width, our_attention if m is nn else torch_attention

    class Block(m.Module):
        def __init__(self):
            super().__init__()
            self.norm = m.LayerNorm(width)
            self.query, self.key, self.value, self.out = (m.Linear(width, width) for _ in range(4))
            self.mlp = m.Sequential(
                m.LayerNorm(width), m.Linear(width, 4 * width), m.GELU(), m.Linear(4 * width, width)
            )

        def forward(self, x):
            normed = self.norm(x)
            q, k, v = (
                layer(normed).reshape(*x.shape[:2], size.heads, -1).swapaxes(1, 2)
                for layer in (self.query, self.key, self.value)
            )
            x = x + self.out(attention(q, k, v).swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(x)

    class Transformer(m.Module):
        def __init__(self):
            super().__init__()
            self.tokens = m.Embedding(size.vocabulary, width)
            self.positions = m.Embedding(size.length, width)
            self.blocks = m.Sequential(*(Block() for _ in range(size.layers)))
            self.head = m.Sequential(m.LayerNorm(width), m.Linear(width, size.vocabulary))

        def forward(self, tokens):
            x = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
            return self.head(x).reshape(-1, size.vocabulary)

    return Transformer()
