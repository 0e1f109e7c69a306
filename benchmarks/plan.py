"""Count what one micro-batch of fine-tuning would dispatch on a card. Nothing is compiled or run.

It traces the step with no weights, so it needs no Vulkan device and an 8B model takes seconds. The
figures are counts, not speeds. An operation's bytes are those of its operands, each once, and of
its scratch memory, twice. FLOPs that are run include ragged tiles and scores that are found again.
"""

import argparse
from collections import Counter, defaultdict
from functools import partial
from math import prod
from types import SimpleNamespace

import numpy as np
from transformers import AutoConfig

from vkcompute._array.dry_run import DryRun
from vkcompute._base.device_info import DeviceInfo, MatrixShape
from vkcompute._engine.schedule import Schedule
from vkcompute._engine.workspace import plan_memory
from vkcompute._kernels import matmul
from vkcompute._kernels.attention import Attend, AttendGradients
from vkcompute._kernels.index import Gather
from vkcompute._vulkan import features
from vkcompute._vulkan.api import VERSION_1_3
from vkcompute._vulkan.blocks import Span
from vkcompute._vulkan.commands import barriers_before
from vkcompute._vulkan.description import Description, Limits
from vkcompute._vulkan.pools import Allocation, split
from vkcompute.lm._loading import outline
from vkcompute.lm._machine import Machine
from vkcompute.lm._models.gpt2 import GPT2
from vkcompute.lm._models.llama import Llama
from vkcompute.lm._training.memory import Memory, dry_model, readable
from vkcompute.lm._training.objectives import NextToken
from vkcompute.lm._training.settings import Plan, Settings
from vkcompute.lm._training.trainer import prepare

SQUARE = [(16, 16, 16, "float16")]
# Each has its VkDriverId, its subgroup size and its matrices, or else Valve's dot product.
CARDS = {
    "rx7600": (3, 64, SQUARE),
    "rx7600-windows": (1, 64, SQUARE),
    "rx9070": (3, 64, [*SQUARE, (16, 16, 16, "bfloat16")]),
    "rx6600": (3, 64, "dot"),
    "rtx3060": (4, 32, [*SQUARE, (16, 8, 16, "float16"), (16, 16, 16, "bfloat16")]),
    "b580": (6, 32, [(8, 16, 16, "float16"), (8, 16, 16, "bfloat16")]),
    "m2": (14, 32, []),
}
SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
MODELS = {
    "llama3-8b": ("llama", (4096, 14336, 32, 32, 8), 128256, False),
    "qwen3-1.7b": ("qwen3", (2048, 6144, 28, 16, 8), 151936, True),
}
LARGE_PRODUCTS = "products of the blocks", "products of the output layer", "attention"


def card(name):
    driver_id, lanes, matrices = CARDS[name]
    offered = ["shaderFloat16", features.FLOAT16_ROUNDING]
    if matrices == "dot":
        offered, matrices = [*offered, features.FLOAT16_DOT_PRODUCT], []
    shapes = tuple(MatrixShape(*shape, "float32") for shape in matrices)
    info = DeviceInfo(0, name, "discrete", 2**33, "", "", tuple(offered), lanes, shapes)
    limits = Limits(
        workgroup_size=(1024, 1024, 64),
        invocations=1024,
        shared_bytes=2**15,
        storage_range=2**32 - 1,
        allocation_size=2**31,
    )
    memory, queue = ((), ()), (0, False, False, 0, 0, 0.0)
    return Description(None, info, VERSION_1_3, limits, *memory, *queue, driver_id, b"")


def model_outline(name):
    if name == "gpt2":
        return GPT2(AutoConfig.for_model("gpt2"))
    if name not in MODELS:
        return outline(name)
    family, sizes, vocabulary, is_tied = MODELS[name]
    settings = dict(zip(SIZES.split(), sizes, strict=True), head_dim=128, vocab_size=vocabulary)
    settings |= dict(tie_word_embeddings=is_tied, max_position_embeddings=8192, dtype="bfloat16")
    return Llama(AutoConfig.for_model(family, **settings))


def size_of(layout):
    """Without its repeats."""
    count = prod(n for n, stride in zip(layout.shape, layout.strides, strict=True) if stride)
    return layout.type.bytes_for(count)


def describe(op, layouts, vocabulary, rank):
    """An operation's kind, its useful FLOPs and its operands' bytes."""
    size = sum(size_of(x) for x in layouts if x)
    if isinstance(op, matmul.Matmul):
        result, a, _, _, low, *_ = *layouts, None, None
        lengths = {*result.shape[-2:], a.shape[-1]}
        kind = "LoRA's narrow products" if rank in lengths else "products of the blocks"
        kind = "products of the output layer" if vocabulary in lengths else kind
        kind = "attention" if result.ndim > 2 else kind
        return kind, 2 * result.size * (a.shape[-1] + (low.shape[-1] if low else 0)), size
    if isinstance(op, Attend | AttendGradients):
        # Each product covers half of the scores. Two are needed forward, and five backward.
        q = layouts[2 if isinstance(op, Attend) else 3]
        return "attention", (2 if isinstance(op, Attend) else 5) * q.size * q.shape[2], size
    if isinstance(op, Gather):
        size = 2 * size_of(layouts[0])
    kind = type(op).__name__.removesuffix("Gradient")
    return kind if kind in ("Normalize", "Rope", "CrossEntropy") else "the rest", 0, size


class Block(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__
    seconds_per_byte, across_the_bus, serial_number = 0.0, False, 0


def commands_of(trace, schedule, largest):
    """Those of each call, with the temporaries where a recording would put them."""
    lifetimes, slabs = schedule.lifetimes, defaultdict(Block)
    places = [divmod(x, 1 << 40) for x in plan_memory(lifetimes, [], 0, 2**30)]
    spans = [Span(slabs[i], at, x.size) for (i, at), x in zip(places, lifetimes, strict=True)]
    memories = {slot: Allocation(spans[own]) for slot, own in schedule.ranges.items()}
    for slot, storage in trace.externals.items():
        memories[slot] = Allocation([Span(Block(), 0, n) for n in split(storage.nbytes, largest)])
    memories |= schedule.numbers
    for plan, slots in schedule.calls:
        operands = [*map(memories.get, slots)]
        yield [command for emit in plan.emitters for command in emit(operands)]


def count(source, description, settings, plan, shape, precision):
    """A Counter for each kind of kernel."""
    dry_run = DryRun(description)
    model, backend = dry_model(source, dry_run.compute, settings, plan, precision), dry_run.backend
    prepare(model, settings, plan)
    tokens = np.zeros(shape, np.int32)
    trace = dry_run.trace(lambda: NextToken().sums(model, precision, tokens, tokens)[0])
    schedule = Schedule(trace, backend.plan, backend.largest_binding)
    by_call = [*commands_of(trace, schedule, backend.largest_binding)]
    barriers = barriers_before([command for own in by_call for command in own])
    table, position = defaultdict(Counter), 0
    for call, (planned, _), commands in zip(
        trace.calls_needed_for([]), schedule.calls, by_call, strict=True
    ):
        layouts = [x[1] if type(x) is tuple else None for x in call[3]]
        kind, useful, size = describe(call[1], layouts, model.config.vocab_size, settings.rank)
        on_units = any("cooperative" in name and "dot" not in name for name in planned.flop)
        table[kind].update(
            commands=len(commands),
            barriers=len(barriers.intersection(range(position, position + len(commands)))),
            bytes=size + 2 * sum(planned.scratch),
            run=sum(planned.flop.values()),
            useful=useful,
            on_units=useful * on_units,
        )
        position += len(commands)
    return dict(table)


def show(table):
    print(f"{'':30}{'commands':>9}{'barriers':>9}{'GB':>8}{'TFLOP run':>10}{'useful':>8}  on units")
    for kind, x in [*sorted(table.items()), ("all", sum(table.values(), Counter()))]:
        share = f"{x['on_units'] / x['useful']:10.1%}" if x["useful"] else ""
        print(
            f"{kind:30}{x['commands']:9,}{x['barriers']:9,}{x['bytes'] / 1e9:8.1f}"
            f"{x['run'] / 1e12:10.2f}{x['useful'] / 1e12:8.2f}{share}"
        )
    others = sum(x["bytes"] for kind, x in table.items() if kind not in LARGE_PRODUCTS)
    print(f"Moved outside the large products and attention: {others / 1e9:.1f} GB.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="llama3-8b", help=f"{', '.join(MODELS)}, gpt2, a folder or a hub name")
    add("--card", choices=CARDS, default="rx7600")
    add("--quantize", choices=["nf4", "none"], default="nf4")
    add("--full", action="store_true", help="train all weights, instead of LoRA")
    add("--rank", type=int, default=16)
    add("--rows", type=int, default=1)
    add("--length", type=int, help="default: 2048, or the most that the model takes")
    add("--no-checkpointing", action="store_true")
    add("--precision", choices=["float16", "bfloat16", "float32"], help="default: finetune's")
    arguments = parser.parse_args(argv)
    source, description = model_outline(arguments.model), card(arguments.card)
    quantize = None if arguments.full or arguments.quantize == "none" else "nf4"
    length = arguments.length or min(2048, source.longest)
    shape = (rows := arguments.rows), length
    settings = Settings(
        batch_size=rows, full=arguments.full, quantize=quantize, rank=arguments.rank
    )
    plan = Plan(rows * length, not arguments.no_checkpointing)
    has_units = DryRun(description).backend.chosen(matmul.IN_16_BITS["float16"]).is_on_units
    precision = arguments.precision or ("float16" if has_units else "float32")
    print(
        f"{arguments.model}, {quantize or 'not quantized'}, {rows} x {length:,} tokens"
        f"{', checkpointed' if plan.gradient_checkpointing else ''}, in {precision}, "
        f"for {arguments.card}"
    )
    show(count(source, description, settings, plan, shape, precision))
    machine = Machine(None, 0, precision, True, partial(DryRun, description))
    memory = Memory(source, settings, machine, [length])
    least = memory.estimate(memory.plan(must_checkpoint=False))
    print(f"Memory: {readable(memory.estimate(plan).total)}, and at least {readable(least.total)}.")


if __name__ == "__main__":
    main()
