"""The device memory that training takes, found by a dry run, and the plan that makes it fit."""

from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ... import Compute, nn
from .._data.batches import micro_batch_rows
from .._errors import InputError
from .._loading import nf4_layers
from .._machine import Machine
from .._models.causal_lm import CausalLM
from .._models.layers import Linear, LinearNF4, LoRA, replace
from .._models.lora import install, target_layers
from .objectives import objective_of
from .settings import Plan, Settings
from .trainer import frozen_dtype, prepare, state_dtype

# Larger micro-batches are no faster.
_MOST_TOKENS_ON_A_GPU, _MOST_TOKENS = 8192, 1024
_LEAST_IN_8_BITS, _SHARING_A_SCALE = 4096, 256  # elements of an optimizer's state
_ATTENTION = "q_proj,k_proj,v_proj,o_proj"  # An adapter for each of many experts is large.


class Estimate(NamedTuple):
    weights: int
    gradients_and_state: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def readable(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def dry_model(
    outline: CausalLM, compute: Compute, settings: Settings, plan: Plan, precision: str
) -> CausalLM:
    """As a run would have it, but with zeros that take no memory on a dry run's device."""
    model = type(outline)(outline.config)
    model.compute, model.source = compute, outline.source
    model.stored_config = outline.stored_config
    count, words = nn.LinearNF4(np.zeros((1, 256)), packed_scales=plan.packed_scales).blocks.shape
    for name, old in nf4_layers(model).items() if settings.quantize else ():
        blocks = compute.zeros((-(-old.weight.size * count // 256), words), np.int32)
        replace(model, name, LinearNF4(old, blocks))
    for table in model.lookup_tables if plan.embedding_on_host else ():
        table.keep_on_host(np.zeros, plan.micro_batch_tokens)
    stored = str(outline.whole_config.dtype or model.config.dtype or "float32")
    stored = stored.removeprefix("torch.")
    for parameter in model.parameters():
        dtype = frozen_dtype(settings, precision) if parameter.ndim > 1 else None
        parameter.data = compute.zeros(parameter.shape, dtype or stored)
    if not settings.full:
        layers = target_layers(model, settings.target_names)
        options = settings.rank, settings.alpha, settings.dropout, Linear
        adapted = {name: LoRA(layer, *options) for name, layer in layers.items()}
        for lora in adapted.values():
            for parameter in (lora.lora_A.weight, lora.lora_B.weight):
                parameter.data = compute.zeros(parameter.shape)
        install(model, adapted)
    return model.train()


def _state_bytes(size: int, dtype: str) -> int:
    """Of AdamW's two states for a weight of this size."""
    in_8_bits = dtype == "int8" and size >= _LEAST_IN_8_BITS
    return 2 * (size + 4 * -(-size // _SHARING_A_SCALE) if in_8_bits else 4 * size)


class Memory:
    """Of one run. `lengths` are the buckets of its examples."""

    def __init__(
        self, model: CausalLM, settings: Settings, machine: Machine, lengths: Collection[int]
    ) -> None:
        self._model, self._settings, self._machine = model, settings, machine
        self._lengths, self._examples = lengths, settings.share_size(machine.ranks)
        self._objective = objective_of(settings)
        self.estimate = cache(self._estimate)

    def plan(
        self, must_checkpoint: bool, earlier: Plan | None = None, packs: bool | None = None
    ) -> Plan:
        """The first that fits, or else the smallest. A resumed run keeps its own, to be exact.

        `packs` fixes whether scales are packed, for an adapter that has learnt to go with those.
        """
        plans, packs = [*self._plans()], earlier.packed_scales if earlier else packs
        if packs is not None:
            plans = [x._replace(packed_scales=packs) for x in plans]
        if earlier is not None:
            plans.insert(0, earlier)
        plans = [x for x in plans if x.gradient_checkpointing or not must_checkpoint]
        if self._fits(plans[0]):
            return plans[0]
        if not any(map(self._fits, plans[-2:])):
            return min(plans[-2:], key=lambda plan: self.estimate(plan).total)
        # Each try is a trace. Where the smallest micro-batch does not fit, the others need none.
        least = plans[-1].micro_batch_tokens
        hopeful = (x for x in plans if self._fits(x._replace(micro_batch_tokens=least)))
        return next(filter(self._fits, hopeful))

    def _fits(self, plan: Plan) -> bool:
        return self.estimate(plan).total <= self._machine.memory

    def _plans(self) -> Iterator[Plan]:
        """From the fastest to the smallest. Only the last may take more than the one before."""
        settings, longest = self._settings, self._objective.sequences * max(self._lengths)
        whole = longest * self._examples
        # With `minimize`, the gradients of several micro-batches cannot be added up.
        least = whole if settings.minimize else longest
        for checkpointing in (False, True):
            tokens = min(whole, _MOST_TOKENS_ON_A_GPU if self._machine.is_gpu else _MOST_TOKENS)
            while tokens > least:
                yield Plan(tokens, checkpointing)
                tokens //= 2
            yield (plan := Plan(least, checkpointing))
        if (
            not settings.full
            and self._model.lookup_tables
            and self._model.config.vocab_size > least
        ):
            yield (plan := plan._replace(embedding_on_host=True))
        if settings.quantize:
            yield (plan := plan._replace(packed_scales=True))
        if not settings.full:
            yield (plan := plan._replace(int8_state=True))
        yield plan._replace(blocks_per_checkpoint=2)

    def describe(self, plan: Plan, precision: str, is_resumed: bool) -> Iterator[str]:
        longest, size = max(self._lengths), self.estimate(plan)
        rows = self._objective.sequences * self._rows(plan, longest)
        details = ", with gradient checkpointing" if plan.gradient_checkpointing else ""
        details += "" if precision == "float32" else f", in {precision}"
        yield f"The longest micro-batch is {rows} x {longest:,} tokens{details}."
        if savings := plan.savings():
            listed = " and ".join(filter(None, [", ".join(savings[:-1]), savings[-1]]))
            yield f"{'As before' if is_resumed else 'To fit'}, it {listed}."
        yield (
            f"Memory needed: {readable(size.total)} of {readable(self._machine.memory)} (weights "
            f"{readable(size.weights)}, gradients and optimizer "
            f"{readable(size.gradients_and_state)}, activations {readable(size.activations)})."
        )

    def _rows(self, plan: Plan, length: int) -> int:
        """The examples in a micro-batch."""
        most = plan.micro_batch_tokens // self._objective.sequences
        return micro_batch_rows(self._examples, length, most)

    def check(self, plan: Plan) -> None:
        """Raises if it does not fit, with the first flags that would make it."""
        if not self._fits(plan):
            needed, there = map(readable, (self.estimate(plan).total, self._machine.memory))
            raise InputError(
                f"even with the smallest micro-batch this needs {needed}, and {there} is to be "
                f"had. {self._advice()}."
            )

    def _advice(self) -> str:
        settings, lengths = self._settings, self._lengths
        lora = settings._replace(full=False, minimize=False)
        without = "leave out --full" if settings.full else ""
        without += " and --minimize" if settings.minimize else ""
        nf4 = [without, "" if settings.quantize else "add --quantize nf4"]
        quantized = lora._replace(quantize="nf4")
        remedies = [([without], lora, lengths), (nf4, quantized, lengths)]
        if settings.full and self._machine.ranks == 1:
            lean = settings._replace(minimize=True)
            one = ["" if settings.minimize else "add --minimize", "set --batch-size 1"]
            remedies[:0] = [(one[:1], lean, lengths), (one, lean._replace(batch_size=1), lengths)]
        if any(layer.groups for layer in target_layers(self._model, lora.target_names).values()):
            attention = quantized._replace(targets=_ATTENTION)
            remedies.append(([*nf4, f"set --targets {_ATTENTION}"], attention, lengths))
        for length in (n for n in (4096, 2048, 1024, 512, 256, 128) if n < max(lengths)):
            remedies.append(([f"set --max-length {length}"], settings, [length]))
            remedies.append(([*nf4, f"set --max-length {length}"], quantized, [length]))
        for flags, changed, changed_lengths in remedies:
            other = Memory(self._model, changed, self._machine, changed_lengths)
            if any(flags) and other._may_fit():
                return "To make it fit, " + " and ".join(filter(None, flags))
        return "Try a lower --rank, a smaller model, another --device or more --max-memory"

    def _may_fit(self) -> bool:
        smallest = [*self._plans()][-2:]
        # Tracing takes most of the time, and is needless if the arrays alone are too large.
        has_room = self._estimate(smallest[0], traces=False).total <= self._machine.memory
        return has_room and any(map(self._fits, smallest))

    def _estimate(self, plan: Plan, traces: bool = True) -> Estimate:
        settings, precision = self._settings, self._machine.precision
        dry_run = self._machine.dry_run()
        model = dry_model(self._model, dry_run.compute, settings, plan, precision)
        weights = dry_run.compute.stats().bytes_allocated
        trained = prepare(model, settings, plan).values()
        gradients = dry_run.compute.stats().bytes_allocated - weights
        state = sum(_state_bytes(x.size, state_dtype(settings, plan)) for x in trained)

        def loss(shape: tuple[int, int]) -> Any:
            arrays = map(dry_run.compute.array, self._objective.like_a_micro_batch(*shape))
            return self._objective.sums(model, precision, *arrays)[0]

        shapes = [(self._rows(plan, length), length) for length in self._lengths]
        largest = {
            max(shapes, key=lambda x: x[::-1]),
            max(shapes, key=lambda x: (x[0] * x[1], x[1])),
        }
        sizes = (dry_run.working_bytes(partial(loss, x), settings.minimize) for x in largest)
        return Estimate(weights, gradients + state, max(sizes) if traces else 0)
