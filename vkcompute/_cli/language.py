"""The commands for language models: their arguments, and what they decide about the device."""

import argparse
import io
import os
import platform
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._array.compute import Compute, backend_behind
from .._base.errors import Error
from .._engine.devices import device_name, devices
from .._engine.vulkan import VulkanBackend
from .._kernels import matmul

if TYPE_CHECKING:
    from ..lm._ranks import Ranks
    from ..lm._settings import Machine

_MODEL = "a folder, or a name on the Hugging Face hub"
_SHARE_OF_FREE_MEMORY = 0.85  # The driver, and gaps between arrays, take some too.
_ONLY_FOR_LORA = "quantize", "rank", "alpha", "targets", "dropout"


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _compute(device: str | None, note: Callable[[str], None] = _note) -> Compute:
    name = device_name(device, default="auto")
    if name == "auto" and (found := devices()) and all(x.kind == "software" for x in found):
        note("The only Vulkan driver is a software one, so this runs on the CPU, which is faster.")
        name = "cpu"
    compute = Compute(name)
    backend = backend_behind(compute)
    if isinstance(backend, VulkanBackend) and _is_gpu(backend) and not backend.tuning.winners:
        note(f"{compute.name} is not tuned yet. `vkcompute tune` takes a minute, and may help.")
    return compute


def _is_gpu(backend: VulkanBackend) -> bool:
    return backend.info.kind != "software"


def describe_machine(
    compute: Compute, most_gigabytes: float | None, precision: str | None
) -> "Machine":
    import psutil

    from .._array.dry_run import DryRun
    from ..lm._settings import Machine

    backend, free = backend_behind(compute), psutil.virtual_memory().available
    is_gpu, description = False, None
    if isinstance(backend, VulkanBackend):
        is_gpu, own = _is_gpu(backend), backend.pools.heaps.free_bytes()
        free = own if backend.info.kind == "discrete" else min(own, free)
        description = backend.description
        # It pays only with matrix units.
        if not precision and is_gpu and backend.chosen(matmul.IN_16_BITS["float16"]).is_on_units:
            precision = "float16"
    memory = most_gigabytes * 1e9 if most_gigabytes else _SHARE_OF_FREE_MEMORY * free
    dry_run = partial(DryRun, description)
    return Machine(compute, int(memory), precision or "float32", is_gpu, dry_run)


def _machine_among(
    ranks: "Ranks", compute: Compute, most_gigabytes: float | None, precision: str | None
) -> "Machine":
    """All ranks take one precision, and those on one device divide its free memory."""
    machine = describe_machine(compute, most_gigabytes, precision)
    if len(set(ranks.gather(machine.precision))) > 1:
        machine = machine._replace(precision="float32")
    places = ranks.gather((platform.node(), compute.device))
    sharing = 1 if most_gigabytes else places.count(places[ranks.rank])
    return machine._replace(memory=machine.memory // sharing, ranks=ranks.count)


def _finetune(arguments: argparse.Namespace) -> int:
    from ..lm._ranks import Ranks

    ranks = Ranks()
    with redirect_stdout(io.StringIO()) if ranks.rank else nullcontext():
        status = _finetune_among(ranks, arguments)
    ranks.wait_for_all()  # If one left early with a status, torchrun would end the others.
    return status


def _finetune_among(ranks: "Ranks", arguments: argparse.Namespace) -> int:
    from ..lm._finetune import Finetuning
    from ..lm._settings import Settings

    given = {k: x for k, x in vars(arguments).items() if k in Settings._fields and x is not None}
    if arguments.full and (others := [name for name in _ONLY_FOR_LORA if name in given]):
        raise Error(f"--{others[0]} is for LoRA, so it cannot go with --full")
    if arguments.minimize and not arguments.full:
        raise Error("--minimize saves memory only with --full")
    if arguments.minimize and arguments.precision == "float16":
        raise Error("--minimize cannot repeat a step, so it needs --precision float32 or bfloat16")
    if arguments.minimize and ranks.count > 1:
        raise Error("--minimize applies gradients before ranks could average them; use one process")
    ranks.require_same({"--precision": arguments.precision, "--dry-run": arguments.dry_run})
    compute, out = _compute(arguments.device, print if ranks.rank else _note), arguments.out
    files = arguments.model, arguments.data, arguments.held_out, out
    job = Finetuning(*files, Settings(**given), ranks)
    if job.is_finished():
        print(f"This run has already finished. The result is in {out}.")
        return 0
    precision = arguments.precision or ("float32" if arguments.minimize else None)
    if (earlier := job.earlier_precision()) is not None:
        if arguments.precision not in (None, earlier):
            raise Error(
                f"the run in {out} has another --precision; to change it, use another --out"
            )
        precision = earlier
    print(f"Device{'s' * (ranks.count > 1)}: {', '.join(ranks.gather(compute.name))}")
    machine = _machine_among(ranks, compute, arguments.max_memory, precision)
    plan = job.plan(machine, arguments.gradient_checkpointing)
    if arguments.dry_run:
        return 0
    signal_number = job.run(machine, plan, 60 * arguments.checkpoint_minutes)
    return signal_number and 128 + signal_number


def _load(arguments: argparse.Namespace, compute: Compute) -> tuple[Any, Any]:
    from ..lm import load
    from ..lm._run_folder import quantization_of

    if (
        arguments.adapter
        and not arguments.quantize
        and (used := quantization_of(arguments.adapter))
    ):
        _note(f"The adapter was trained on 4-bit weights. To use those, add --quantize {used}.")
    return load(arguments.model, compute, arguments.quantize, arguments.adapter)


def _generate(arguments: argparse.Namespace) -> int:
    from ..lm import generate

    model, tokenizer = _load(arguments, _compute(arguments.device))
    prompt: Any = arguments.prompt
    if arguments.system is not None or (tokenizer.chat_template and not arguments.raw):
        turns = ("system", arguments.system), ("user", prompt)
        prompt = [dict(role=role, content=text) for role, text in turns if text is not None]
    options = dict(top_p=arguments.top_p, seed=arguments.seed)
    options["on_text"] = lambda text: print(text, end="", flush=True)
    generate(model, tokenizer, prompt, arguments.max_tokens, arguments.temperature, **options)
    print()
    return 0


def _merge(arguments: argparse.Namespace) -> int:
    from ..lm import save_merged
    from ..lm._run_folder import require_empty

    require_empty(arguments.out)
    save_merged(*_load(arguments, Compute("cpu")), arguments.out)
    print(f"The merged model is in {arguments.out}.")
    return 0


def _reporting(command: Callable[[argparse.Namespace], int]) -> Callable[[argparse.Namespace], int]:
    def run(arguments: argparse.Namespace) -> int:
        # Without this, transformers warns that it finds no torch.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write any character.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return command(arguments)
        except (OSError, ModuleNotFoundError) as error:
            raise Error(str(error)) from error
        except KeyboardInterrupt:
            _note("\nStopped.")
            return 130

    return run


def _number(kind: type, least: float, below: float = inf, strictly: bool = False) -> Any:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < below or (strictly and value == least):
            limits = f"above {least}" if strictly else f"at least {least}"
            limits += f" and below {below}" * (below < inf)
            raise argparse.ArgumentTypeError(f"it must be {limits}, not {text}")
        return value

    number.__name__ = "whole number" if kind is int else "number"  # for argparse's message
    return number


_COUNT, _POSITIVE = _number(int, 1), _number(float, 0, strictly=True)
_SEED = _number(int, 0, 2**31)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_finetune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=_MODEL)
    add("data", type=_path, help="a .jsonl, .json, .csv, .tsv or .txt file")
    add("--out", type=_path, required=True, metavar="FOLDER", help="for checkpoints and the result")
    add("--held-out", type=_path, metavar="FILE", help="data to test on (default: 5%% of DATA)")
    add("--dry-run", action="store_true", help="check the data, print the memory needed, and stop")

    group = parser.add_argument_group("training")
    add, length = group.add_argument, group.add_mutually_exclusive_group().add_argument
    length("--steps", type=_COUNT, metavar="N", help="of the optimizer")
    length("--epochs", type=_POSITIVE, metavar="N", help="passes over the data (default: 3)")
    add("--batch-size", type=_COUNT, metavar="N", help="in a step, over all ranks (default: 8)")
    add("--learning-rate", type=_POSITIVE, metavar="X", help="default: 2e-4, or with --full 2e-5")
    add("--max-length", type=_number(int, 2), metavar="N", help="in tokens (default: 2048)")
    add("--seed", type=_SEED, metavar="N", help="default: 0")
    add("--full", action="store_true", help="train all weights, instead of a LoRA adapter")
    add(
        "--minimize", action="store_true", help="with --full, free each gradient once it is applied"
    )

    add = parser.add_argument_group("LoRA").add_argument
    add("--quantize", choices=["nf4"], help="keep the frozen weights in 4 bits (QLoRA)")
    add("--rank", type=_COUNT, metavar="N", help="default: 16")
    add("--alpha", type=_POSITIVE, metavar="X", help="default: 32")
    add("--targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add("--dropout", type=_number(float, 0, 1), metavar="P", help="default: 0")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", metavar="NAME", help="by default the best GPU, or else the CPU")
    add("--max-memory", type=_POSITIVE, metavar="GB", help="default: 85%% of what is free")
    add("--gradient-checkpointing", action="store_true", help="by default only if memory is short")
    precisions = "float16", "bfloat16", "float32"
    add(
        "--precision", choices=precisions, help="of products and activations (default: the fastest)"
    )
    add("--checkpoint-minutes", type=_number(float, 0), default=5, metavar="N", help="default: 5")
    parser.set_defaults(run=_reporting(_finetune))


def add_commands(commands: Any) -> None:
    _add_finetune(commands.add_parser("finetune", help="fine-tune a language model on your data"))

    parser = commands.add_parser("generate", help="print a language model's answer to a prompt")
    add = parser.add_argument
    add("model", help=_MODEL)
    add("prompt")
    add("--adapter", metavar="FOLDER", help="a LoRA adapter")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message to put first")
    form("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--max-tokens", type=_COUNT, default=256, metavar="N", help="default: 256")
    add("--temperature", type=_number(float, 0), default=0.0, metavar="X", help="default: 0")
    add("--top-p", type=_POSITIVE, default=1.0, metavar="P", help="default: 1")
    add("--seed", type=_SEED, metavar="N", help="makes sampling repeatable")
    add("--quantize", choices=["nf4"], help="keep the weights in 4 bits")
    add("--device", metavar="NAME", help="by default the best GPU, or else the CPU")
    parser.set_defaults(run=_reporting(_generate))

    parser = commands.add_parser("merge", help="add an adapter to its model's weights")
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("adapter", help="the folder of a LoRA adapter")
    parser.add_argument("--out", type=_path, required=True, metavar="FOLDER", help="a new one")
    parser.add_argument("--quantize", choices=["nf4"], help="first round the weights, as QLoRA did")
    parser.set_defaults(run=_reporting(_merge))
