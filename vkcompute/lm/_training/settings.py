"""What a fine-tuning run is asked to do, and how it goes about that."""

import difflib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import yaml

from .._data.dataset import Reading
from .._errors import InputError
from .._files import Location, decoded
from .._models.lora import ALL_LINEAR

ONLY_FOR_LORA = "quantize", "rank", "alpha", "targets", "dropout", "adapter"


class Settings(NamedTuple):
    """They decide the result, so a run resumes only with the same. None stands for a default."""

    steps: int | None = None
    epochs: float = 3
    batch_size: int = 8
    learning_rate: float | None = None
    max_length: int | None = None
    seed: int = 0
    full: bool = False
    minimize: bool = False  # with `full`: each gradient is applied as soon as it is complete
    quantize: str | None = None
    rank: int = 16
    alpha: float = 32
    targets: str = ALL_LINEAR  # or names with commas between them
    dropout: float = 0.0
    beta: float | None = None  # DPO's. It has one exactly if the examples are pairs.

    @property
    def target_names(self) -> list[str]:
        return [name.strip() for name in self.targets.split(",")]

    def share_size(self, ranks: int) -> int:
        """The most examples that one of so many ranks has in a step."""
        return -(-self.batch_size // ranks)


class Options(NamedTuple):
    """The other flags: where things are, and how the run is carried out and watched."""

    model: Any = None
    data: Any = None
    out: Any = None
    held_out: Any = None
    adapter: Any = None
    chat_template: Any = None
    device: Any = None
    precision: str | None = None
    max_memory: float | None = None
    gradient_checkpointing: bool = False
    checkpoint_minutes: float = 5
    eval_every: int | None = None
    dry_run: bool = False


class Plan(NamedTuple):
    """How a step is cut up, and what it does to save memory.

    It changes the result only by rounding, and by dropout's choices.
    """

    micro_batch_tokens: int
    gradient_checkpointing: bool
    embedding_on_host: bool = False
    packed_scales: bool = False
    int8_state: bool = False
    blocks_per_checkpoint: int = 1

    def savings(self) -> list[str]:
        """In words, those that go beyond checkpointing."""
        words = {
            "keeps the frozen embedding on the host": self.embedding_on_host,
            "packs nf4's scales": self.packed_scales,
            "uses 8-bit optimizer state": self.int8_state,
            "recomputes two blocks at a time": self.blocks_per_checkpoint > 1,
        }
        return [text for text, is_on in words.items() if is_on]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class _Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]
    kind: type | None = None  # of a number, which may be given as text: YAML reads 1e-4 as that


def _one_of(*choices: str) -> _Rule:
    return _Rule(" or ".join(choices), lambda x: x in choices)


_COUNT = _Rule("a whole number above 0", lambda x: x > 0, int)
_POSITIVE = _Rule("a number above 0", lambda x: 0 < x < inf, float)
_SWITCH = _Rule("true or false", lambda x: isinstance(x, bool))
_PATH = _Rule("a name or a path", lambda x: isinstance(x, str | os.PathLike) and x != "")
_RULES = {
    **dict.fromkeys(("steps", "batch_size", "max_length", "rank", "eval_every"), _COUNT),
    **dict.fromkeys(("epochs", "learning_rate", "alpha", "beta", "max_memory"), _POSITIVE),
    **dict.fromkeys(
        ("full", "minimize", "gradient_checkpointing", "dry_run", "skip_bad_rows"), _SWITCH
    ),
    **dict.fromkeys(("model", "out", "adapter", "chat_template"), _PATH),
    **dict.fromkeys(("targets", "encoding"), _Rule("text", lambda x: isinstance(x, str))),
    "seed": _Rule("a whole number from 0 to 2147483647", lambda x: 0 <= x < 2**31, int),
    "dropout": _Rule("at least 0 and below 1", lambda x: 0 <= x < 1, float),
    "checkpoint_minutes": _Rule("0 or more", lambda x: x >= 0, float),
    "quantize": _one_of("nf4", "none"),
    "precision": _one_of("float16", "bfloat16", "float32"),
}
_NAMES = [*Settings._fields, *Options._fields, *Reading._fields]


def _checked(name: str, value: Any) -> Any:
    if name not in _NAMES:
        advice = "".join(f"; perhaps {x}" for x in difflib.get_close_matches(name, _NAMES, 1))
        raise InputError(f"there is no setting {name}{advice}")
    if name == "targets" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if (rule := _RULES.get(name)) is None:
        return value
    with suppress(ValueError):
        if rule.holds(result := rule.kind(str(value)) if rule.kind else value):
            return result
    raise InputError(f"{flag(name)} must be {rule.expected}, not {repr(value)[:80]}")


def _read_config(path: Path) -> dict[str, Any]:
    parsers: dict[str, Any] = {".toml": tomli.loads, ".json": json.loads}
    parsers |= dict.fromkeys((".yaml", ".yml"), yaml.safe_load)
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InputError(f"{path} must be a file whose name ends in one of {', '.join(parsers)}")
    text = decoded(path.read_bytes(), path)
    try:
        content = parse(text) or {}
        if not isinstance(content, dict):
            raise InputError("it must hold names of settings with their values")
        named = {str(name).lstrip("-").replace("-", "_"): x for name, x in content.items()}
        return {name: _checked(name, x) for name, x in named.items() if x is not None}
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None


def given_settings(keywords: Mapping[str, Any], config: Location | None) -> dict[str, Any]:
    """Checked, with the keywords over those of the file. None means that one is not given."""
    given = {name: _checked(name, x) for name, x in keywords.items() if x is not None}
    if config is not None:
        overridden = {"steps", "epochs"} if given.keys() & {"steps", "epochs"} else set()
        stored = _read_config(Path(config).expanduser())
        given = {name: x for name, x in stored.items() if name not in overridden} | given
    needed = dict(model="a model", data="data", out="--out, a folder for the result")
    for name, what in needed.items():
        if name not in given and not (name == "out" and given.get("dry_run")):
            raise InputError(f"finetune needs {what}")
    if "steps" in given and "epochs" in given:
        raise InputError("give --steps or --epochs, not both")
    if given.get("full") and (others := [name for name in ONLY_FOR_LORA if name in given]):
        raise InputError(f"{flag(others[0])} is for LoRA, so it cannot go with --full")
    if given.get("minimize") and not given.get("full"):
        raise InputError("--minimize saves memory only with --full")
    if given.get("minimize") and given.get("precision") == "float16":
        raise InputError(
            "--minimize cannot repeat a step, so it needs --precision float32 or bfloat16"
        )
    return given


def part_of(given: Mapping[str, Any], kind: Any) -> Any:
    """The `Settings`, the `Options` or the `Reading`."""
    return kind(**{name: given[name] for name in kind._fields if name in given})
