"""The commands for language models. They parse their arguments, call `lm`, and print."""

import argparse
import io
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import exp
from pathlib import Path
from typing import Any

from .._base.errors import Error

_MODEL = "a folder, a name on the Hugging Face hub, or the folder of an adapter"
_DATA = "files, a folder, or a data set on the hub"
_READING = "max_length", "columns", "encoding", "skip_bad_rows"
_SAMPLING = "max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed"

_show = partial(print, end="", flush=True)


def _given(arguments: argparse.Namespace, names: Any) -> dict[str, Any]:
    return {name: x for name in names if (x := getattr(arguments, name)) not in (None, [])}


def _finetune(arguments: argparse.Namespace) -> None:
    from ..lm import finetune

    finetune(**_given(arguments, vars(arguments).keys() - {"run"}))


def _load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    from ..lm import load
    from ..lm._machine import fastest

    return load(arguments.model, fastest(arguments.device), arguments.quantize, arguments.adapter)


def _eval(arguments: argparse.Namespace) -> None:
    from ..lm import evaluate

    loss = evaluate(*_load(arguments), arguments.data, **_given(arguments, _READING))
    print(f"Loss: {loss:.4f} for each target token. Perplexity: {exp(min(loss, 99)):,.2f}.")


def _generate(arguments: argparse.Namespace) -> None:
    from ..lm import generate

    model, tokenizer = _load(arguments)
    prompt: Any = arguments.prompt
    if arguments.system is not None or (tokenizer.chat_template and not arguments.raw):
        turns = ("system", arguments.system), ("user", prompt)
        prompt = [dict(role=role, content=text) for role, text in turns if text is not None]
    generate(model, tokenizer, prompt, on_text=_show, **_given(arguments, _SAMPLING))
    print()


def _chat(arguments: argparse.Namespace) -> None:
    from ..lm._errors import InputError
    from ..lm._generation import Chat
    from ..lm._sampling import Sampling

    sampling, (model, tokenizer) = Sampling(**_given(arguments, _SAMPLING)), _load(arguments)
    if not tokenizer.chat_template:
        raise Error(
            "this model has no chat template; `vkcompute generate` continues a text with it"
        )
    chat, is_typed = Chat(model, tokenizer, sampling, arguments.system), sys.stdin.isatty()
    if is_typed:
        with suppress(ModuleNotFoundError):  # It gives `input` line editing. Windows has its own.
            import readline  # noqa: F401
        print("/clear forgets the conversation, and /exit ends it. Ctrl-C stops an answer.")
    with suppress(EOFError):
        while (question := input("> " if is_typed else "").strip()) != "/exit":
            if question == "/clear":
                chat.history.clear()
            elif question:
                try:
                    chat.answer(question, _show)
                except (KeyboardInterrupt, InputError) as error:
                    if not is_typed:
                        raise
                    _show(error)
                print()


def _merge(arguments: argparse.Namespace) -> None:
    from ..lm import load, save_merged
    from ..lm._files import require_empty
    from ..lm._models.lora import adapted_layers

    require_empty(arguments.out)
    model, tokenizer = load(arguments.model, "cpu", arguments.quantize, arguments.adapter)
    if not adapted_layers(model):
        raise Error(
            f"{arguments.model} is no adapter, so there is nothing to merge; name one after it"
        )
    save_merged(model, tokenizer, arguments.out)
    print(f"The merged model is in {arguments.out}.")


def _export(arguments: argparse.Namespace) -> None:
    from ..lm import load, save_gguf

    if (out := arguments.out).suffix.lower() != ".gguf":
        raise Error(f"--out must be a file whose name ends in .gguf, not {out}")
    if out.exists():
        raise Error(f"{out} exists; delete it, or give --out a new file")
    save_gguf(*load(arguments.model, "cpu", adapter=arguments.adapter), out, arguments.quantize)
    print(f"{out} has {out.stat().st_size / 1e6:,.0f} MB. To try it:")
    print(f"  llama-cli -m {shlex.quote(str(out))}")


class _Printer(logging.Handler):
    def __init__(self, file: Any) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self._file):  # It clears a progress bar, and draws it again.
            print(record.getMessage(), file=self._file, flush=True)


@contextmanager
def _printing_the_log(file: Any) -> Iterator[None]:
    log, printer = logging.getLogger("vkcompute.lm"), _Printer(file)
    level = log.level
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)


def _run(command: Callable[[argparse.Namespace], None], arguments: argparse.Namespace) -> int:
    # Without this, transformers warns that it finds no torch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # The other commands keep their output for the result.
        with _printing_the_log(sys.stdout if command is _finetune else sys.stderr):
            command(arguments)
    except (OSError, ModuleNotFoundError) as error:
        raise Error(str(error)) from error
    except KeyboardInterrupt as interrupt:
        if not hasattr(interrupt, "signal_number"):  # A run that has saved has said so.
            print("\nStopped.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", 2)
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_switch(group: Any, name: str, help: str) -> None:
    """With a --no- form, which overrides a config file."""
    group.add_argument(name, action=argparse.BooleanOptionalAction, help=help)


def _add_reading(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("data")
    add = group.add_argument
    add("--columns", metavar="ROLE=NAME,...", help="such as prompt=title,completion=summary")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, or UTF-16 by its mark)")
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="in tokens (default: 2048, or 512 for plain text)",
    )
    _add_switch(group, "--skip-bad-rows", "go on without the rows that cannot be used")
    return group


def _add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to add to the model")
    add(
        "--quantize",
        choices=["nf4", "none"],
        help="keep the weights in 4 bits (default: as the adapter was trained)",
    )
    add("--device", metavar="NAME", help="by default the best GPU, or else the CPU")


def _add_sampling(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=max_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="X", help="default: 0, for the likeliest token")
    add("--top-p", type=float, metavar="P", help="default: 1")
    add("--top-k", type=int, metavar="N", help="default: all")
    add("--repetition-penalty", type=float, metavar="X", help="such as 1.1 (default: 1)")
    add("--stop", action="append", metavar="TEXT", help="end before this; it may be repeated")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")


def _add_finetune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help=_MODEL)
    add("data", nargs="*", help=_DATA)
    add("--out", metavar="FOLDER", help="for checkpoints and the result")
    add("--config", metavar="FILE", help="settings in YAML, TOML or JSON; a flag overrides them")
    _add_switch(
        parser, "--dry-run", "check the data, show an example and the memory needed, and stop"
    )
    _add_loading(parser)

    add = _add_reading(parser).add_argument
    add("--held-out", metavar="DATA", help="data to test on (default: 5%% of the rows)")
    add("--chat-template", metavar="FILE", help="a Jinja template in the place of the model's")

    group = parser.add_argument_group("training")
    add = group.add_argument
    add("--steps", type=int, metavar="N", help="of the optimizer")
    add("--epochs", type=float, metavar="N", help="passes over the data (default: 3)")
    add("--batch-size", type=int, metavar="N", help="in a step, over all ranks (default: 8)")
    add(
        "--learning-rate",
        type=float,
        metavar="X",
        help="default: 2e-4, or with --full 2e-5. For DPO a twentieth of that",
    )
    add(
        "--beta",
        type=float,
        metavar="X",
        help="for DPO, how closely it keeps to the model (default: 0.1)",
    )
    add("--eval-every", type=int, metavar="N", help="steps between held-out losses")
    add("--checkpoint-minutes", type=float, metavar="N", help="default: 5")
    add("--seed", type=int, metavar="N", help="default: 0")
    _add_switch(group, "--full", "train all weights, instead of a LoRA adapter")
    _add_switch(group, "--minimize", "with --full, free each gradient once it is applied")

    add = parser.add_argument_group("LoRA").add_argument
    add("--rank", type=int, metavar="N", help="default: 16")
    add("--alpha", type=float, metavar="X", help="default: 32")
    add("--targets", metavar="NAMES", help="such as q_proj,v_proj,lm_head (default: all-linear)")
    add("--dropout", type=float, metavar="P", help="default: 0")

    group = parser.add_argument_group("the machine")
    add = group.add_argument
    add("--max-memory", type=float, metavar="GB", help="default: 85%% of what is free")
    _add_switch(group, "--gradient-checkpointing", "by default only if memory is short")
    precisions = "float16", "bfloat16", "float32"
    add(
        "--precision", choices=precisions, help="of products and activations (default: the fastest)"
    )


def add_commands(commands: Any) -> None:
    def command(run: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(run.__name__[1:], help=help)
        parser.set_defaults(run=partial(_run, run))
        if run is not _finetune:
            parser.add_argument("model", help=_MODEL)
        return parser

    _add_finetune(command(_finetune, "fine-tune a language model on your data"))

    parser = command(_eval, "print a language model's loss on data")
    parser.add_argument("data", nargs="+", help=_DATA)
    _add_loading(parser)
    _add_reading(parser)

    parser = command(_generate, "print a language model's answer to a prompt")
    parser.add_argument("prompt")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message to put first")
    form("--raw", action="store_true", help="continue the prompt, with no chat template")
    _add_loading(parser)
    _add_sampling(parser, max_tokens=256)

    parser = command(_chat, "talk to a language model")
    parser.add_argument("--system", metavar="TEXT", help="a system message to put first")
    _add_loading(parser)
    _add_sampling(parser, max_tokens=512)

    add = command(_merge, "add an adapter to its model's weights").add_argument
    add("adapter", nargs="?", help="a LoRA adapter, unless that has been named as the model")
    add("--out", type=_path, required=True, metavar="FOLDER", help="a new one")
    add(
        "--quantize",
        choices=["nf4", "none"],
        help="first round the weights (default: as the adapter was trained)",
    )

    add = command(_export, "write a GGUF file, for llama.cpp and Ollama").add_argument
    add("--out", type=_path, required=True, metavar="FILE.gguf", help="a new one")
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to add to the model")
    add(
        "--quantize",
        type=str.lower,
        choices=["q8_0", "q4_0", "f16", "bf16"],
        help="default: 16 bits",
    )
