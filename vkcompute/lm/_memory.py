"""The device memory that training takes, worked out from a model's outline."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ._batches import micro_batch_rows
from ._errors import InputError
from ._gpt2 import GPT2
from ._lora import target_layers
from ._model import CausalLM
from ._settings import Machine, Plan, Settings

_NF4_BYTES = 36 / 64
_INT8_STATE_BYTES = 2.03
# Larger micro-batches are no faster.
_MOST_TOKENS_ON_A_GPU, _MOST_TOKENS = 8192, 1024
_LAST_PROJECTIONS = "o_proj", "down_proj", "c_proj"  # The others of a module share one input.


class Estimate(NamedTuple):
    weights: float
    gradients_and_state: float
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


def readable(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


class Memory:
    """Of one run. `lengths` are the buckets of its examples."""

    def __init__(
        self, model: CausalLM, settings: Settings, machine: Machine, lengths: Collection[int]
    ) -> None:
        self._model, self._settings, self._machine = model, settings, machine
        self._lengths, self._layers = lengths, target_layers(model)
        self._examples = settings.share_size(machine.ranks)
        self._trained = target_layers(
            model, "all-linear" if settings.full else settings.target_names
        )
        self._is_16_bit = "16" in str(model.config.dtype)

    def plan(self, must_checkpoint: bool, earlier: Plan | None = None) -> Plan:
        """The first that fits, or else the smallest. A resumed run keeps its own, to be exact."""
        plans = [x for x in [earlier, *self._plans()] if x]
        plans = [x for x in plans if x.gradient_checkpointing >= must_checkpoint]
        return next((x for x in plans if self._fits(x)), plans[-1])

    def _fits(self, plan: Plan) -> bool:
        return self.estimate(plan).total <= self._machine.memory

    def _plans(self) -> Iterator[Plan]:
        """From the fastest to the smallest."""
        longest, most = max(self._lengths), _MOST_TOKENS
        most = _MOST_TOKENS_ON_A_GPU if self._machine.is_gpu else most
        for checkpointing in (False, True):
            if self._settings.minimize:  # It cannot add up the gradients of several micro-batches.
                yield Plan(longest * self._examples, checkpointing)
                continue
            tokens = min(most, longest * self._examples)
            while tokens > longest:
                yield Plan(tokens, checkpointing)
                tokens //= 2
            yield Plan(longest, checkpointing)

    def check(self, plan: Plan) -> None:
        """Raises if it does not fit, with the first flags that would make it."""
        if self._fits(plan):
            return
        settings, lengths = self._settings, self._lengths
        lora = settings._replace(full=False, minimize=False)
        without = "leave out --full" * settings.full + " and --minimize" * settings.minimize
        nf4 = [without, "add --quantize nf4" * (not settings.quantize)]
        quantized = lora._replace(quantize="nf4")
        remedies = [([without], lora, lengths), (nf4, quantized, lengths)]
        if settings.full and self._machine.ranks == 1:
            lean = settings._replace(minimize=True)
            one = ["add --minimize" * (not settings.minimize), "set --batch-size 1"]
            remedies[:0] = [(one[:1], lean, lengths), (one, lean._replace(batch_size=1), lengths)]
        for length in (n for n in (4096, 2048, 1024, 512, 256, 128) if n < max(lengths)):
            remedies.append(([f"set --max-length {length}"], settings, [length]))
            remedies.append(([*nf4, f"set --max-length {length}"], quantized, [length]))
        advice = (
            "No flag makes it fit; choose a smaller model, another --device or more --max-memory"
        )
        for flags, own, own_lengths in remedies:
            other = Memory(self._model, own, self._machine, own_lengths)
            if other._fits(other.plan(must_checkpoint=True)):
                advice = "To make it fit, " + " and ".join(filter(None, flags))
                break
        raise InputError(
            f"even with the smallest micro-batch this needs {readable(self.estimate(plan).total)}, "
            f"and {readable(self._machine.memory)} is to be had. {advice}."
        )

    def estimate(self, plan: Plan) -> Estimate:
        settings, layers = self._settings, self._layers.values()
        count = sum(parameter.size for parameter in self._model.parameters())
        quantized = sum(x.weight.size for x in layers) if settings.quantize else 0
        is_narrowed = self._machine.float16 and not settings.full
        weights = (count - quantized) * (2 if self._is_16_bit or is_narrowed else 4)
        ends = sum(x.in_features + x.out_features for x in self._trained.values())
        adapter = 0 if settings.full else 4 * settings.rank * ends
        kept_gradients = 0 if settings.minimize else 4
        shapes = [
            (micro_batch_rows(self._examples, n, plan.micro_batch_tokens), n) for n in self._lengths
        ]
        return Estimate(
            weights + quantized * _NF4_BYTES + adapter,
            (kept_gradients + _INT8_STATE_BYTES) * count if settings.full else 3 * adapter,
            4 * max(self._activations(*shape, plan.gradient_checkpointing) for shape in shapes),
        )

    def _kept_for_a_token(self) -> float:
        """The floats that one block keeps for the backward pass."""
        size, settings, config = self._model.dimensions, self._settings, self._model.config
        queries, keys = size.heads * size.head_size, size.key_heads * size.head_size
        share, trained = 0.5 if self._machine.float16 else 1, self._trained
        kept = 2 * size.width + share * (queries + 2 * keys)
        if isinstance(self._model, GPT2):
            kept += size.mlp_width + 2 * size.width * (config.resid_pdrop > 0)
        else:
            kept += 2 * size.mlp_width + (queries + keys) * (config.model_type == "qwen3")
        has_dropout = settings.dropout > 0 and not settings.full
        if self._machine.float16 or has_dropout:  # Each product has a copy of its own.
            inputs = sum(x.in_features for x in trained.values()) * (share + has_dropout)
            kept += queries * self._is_fused()
        else:
            shared = {
                (name.rpartition(".")[0], name.endswith(_LAST_PROJECTIONS)): x.in_features
                for name, x in trained.items()
            }
            inputs = sum(shared.values())
        inputs += 0 if settings.full else share * settings.rank * len(trained)
        return float(kept + inputs / len(size.windows))

    def _is_fused(self) -> bool:
        return self._model.dimensions.head_size <= self._machine.largest_fused_head

    def _activations(self, rows: int, length: int, checkpointing: bool) -> float:
        """In floats: what the forward pass keeps, and the most that is needed beside that."""
        size, settings, float16 = self._model.dimensions, self._settings, self._machine.float16
        tokens, depth, table = rows * length, len(size.windows), self._model.lm_head.weight
        config = self._model.config
        matrices = [x.weight.size for x in self._layers.values()]
        copies = 0.5 * (settings.full and float16)  # of weights, which autocast makes
        block = tokens * self._kept_for_a_token() + copies * sum(matrices) / depth
        kept = depth * (tokens * size.width if checkpointing else block)

        # As in `linear_cross_entropy`: a piece of the logits, and its gradient.
        piece = min(tokens, max(128, min(2**24 // table.shape[0], tokens // 8)))
        loss = (2 + 0.5 * float16) * piece * table.shape[0] + 3 * tokens * size.width
        # In the backward pass of a block, by the time of attention the MLP's values are gone.
        is_gpt2 = isinstance(self._model, GPT2)
        mlp = tokens * (size.mlp_width + size.width) * (1 if is_gpt2 else 2)
        scores = 0 if self._is_fused() else rows * size.heads * min(length, 256) * length
        has_dropout = (config.attn_pdrop if is_gpt2 else config.attention_dropout) > 0
        attention = (3 + 2 * has_dropout) * scores + 3 * tokens * (size.width - size.mlp_width)
        backward = max(attention, mlp) + block * checkpointing
        if settings.full:  # A gradient is whole before it is added to the step's.
            loss += (1 + copies) * table.size
            backward += max(matrices) + table.size * config.tie_word_embeddings
        return float(kept + max(loss, backward))
