"""Who may import whom, as docs/architecture.md describes it."""

import ast
import re
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import PurePath

import pytest
from helpers import ROOT

import vkcompute

PACKAGE = ROOT / "vkcompute"
SOURCES = {p.relative_to(PACKAGE): p.read_text("utf-8") for p in PACKAGE.rglob("*.py")}
CORE = ["_base", "_vulkan", "_kernels", "_engine", "_array"]
# Each may import itself and these.
LAYERS = {layer: CORE[:index] for index, layer in enumerate(CORE)} | {
    "ops": CORE,
    "nn": CORE,
    "_stored": [],
    "_update": CORE,
    "learning": [*CORE, "_update"],
    "optim": [*CORE, "_stored", "_update", "learning"],
    "torch": [*CORE, "_stored", "ops", "_update", "nn", "optim"],
    "thinc": [*CORE, "_update", "learning"],
    "__init__": [*CORE, "_stored", "ops", "nn", "learning", "optim"],
    "lm": [*vkcompute.__all__, "torch"],
    "_cli": [*CORE, "ops", "nn", "optim", "lm", "__version__"],
    "__main__": ["_cli"],
}
# Users could have written the rest of it.
PRIVATE_BUT_FOR_LM = tuple(
    f"vkcompute.{name}." for name in ("_base.files", "_array.capacity", "_array.decoding")
)
THE_ONE_WAY_UP = "vkcompute._array.compute", "vkcompute.learning"  # Compute.learning
# What may be imported beside the standard library, and where. None is anywhere.
LIBRARIES = {
    "numpy": None,
    "typing_extensions": None,
    "vulkan": {"_vulkan"},
    "numba": {"_kernels"},
    "llvmlite": {"_kernels"},
    "torch": {"torch", "lm"},
    "thinc": {"thinc"},
    "safetensors": {"_base", "lm"},
    "platformdirs": {"_base"},
    "ml_dtypes": {"_base", "torch", "_cli", "lm"},
    "tqdm": {"_cli", "lm"},
    "filelock": {"_base"},
    **{x: {"lm"} for x in ("huggingface_hub", "jinja2", "matplotlib", "transformers", "psutil")},
    **{
        x: {"lm"}
        for x in ("datasets", "gguf", "pyarrow", "tensorboardX", "tomli", "webencodings", "yaml")
    },
}
# An import by a computed name would get past this test.
MAY_COMPUTE_IMPORTS = {"vkcompute", "vkcompute._base.extras"}
ASKS_FOR_THE_BACKEND = re.compile(
    r"""[=!]= ["'](cpu|vulkan)|(cpu|vulkan)["'] [=!]=|backend\.(name|info)\b|\.backend [=!]="""
)
LOOKS_AT_THE_INTERPRETER = re.compile(
    r"_getframe|currentframe|inspect\.stack|\.f_back|__code__|(?:import|from) (?:dis|opcode)\b"
)
# Only the file that defines one of these may use it on another object than `self`.
OWNERS = {
    "_tensor": "array.py",
    "_backend": "compute.py cache.py",
    "_open_backend": "compute.py",
    "_compute": "",
    "_gpu": "",
    "_device": "",
}


def module_name(path):
    return ".".join(["vkcompute", *path.with_suffix("").parts]).removesuffix(".__init__")


def imported(path, source):
    """Each full name, whether it is imported at the top, in a function or only for its type."""
    package = ".".join(["vkcompute", *path.parts[:-1]])
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                start = resolve_name("." * level + (module or ""), package)
                if (module_name(path), start) != THE_ONE_WAY_UP:
                    yield from (f"{start}.{alias.name}" for alias in names)


def may_import(own, name):
    top, layer, *_ = *name.split("."), None
    if top == "vkcompute" and own == "lm" and layer != own and "._" in name:
        return name.startswith(PRIVATE_BUT_FOR_LM)
    if top == "vkcompute":
        return layer in (own, *LAYERS[own])
    if top in LIBRARIES:
        return LIBRARIES[top] is None or own in LIBRARIES[top]
    return top in sys.stdlib_module_names


def offences(path, source):
    layer = path.with_suffix("").parts[0]
    yield from (name for name in imported(path, source) if not may_import(layer, name))
    if module_name(path) not in MAY_COMPUTE_IMPORTS:
        yield from re.findall(r"import_module\(|__import__", source)
    if layer in ("ops", "optim", "nn", "torch", "thinc"):
        yield from (match[0] for match in ASKS_FOR_THE_BACKEND.finditer(source))
    if layer != "torch":
        yield from LOOKS_AT_THE_INTERPRETER.findall(source)
    for name, owners in OWNERS.items():
        if path.name not in owners.split():
            yield from re.findall(rf"(?<!\bself)\.{name}\b", source)


def circle_among(sources):
    modules = {module_name(path) for path in sources}
    graph = {
        module_name(path): {
            name if name in modules else name.rpartition(".")[0] for name in imported(path, source)
        }
        for path, source in sources.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_every_module_keeps_to_its_layer():
    found = {str(path): [*offences(path, source)] for path, source in SOURCES.items()}
    assert {path: names for path, names in found.items() if names} == {}
    assert {path.with_suffix("").parts[0] for path in SOURCES} == LAYERS.keys()


def test_no_modules_import_each_other_in_a_circle():
    assert circle_among(SOURCES) is None


@pytest.mark.parametrize(
    "back",
    [
        "from .a import A",
        "def f():\n    from . import a",
        "if TYPE_CHECKING:\n    from .a import A",
    ],
)
def test_the_check_finds_a_circle_within_a_layer(back):
    sources = {PurePath("nn/a.py"): "from .b import B", PurePath("nn/b.py"): back}
    assert set(circle_among(sources)) == {"vkcompute.nn.a", "vkcompute.nn.b"}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_kernels/matmul.py", "from .._engine import runtime"),
        ("optim/_adam.py", "def f():\n    from .. import nn"),
        ("_array/array.py", "import vkcompute.optim"),
        ("nn/_module.py", "import torch.nn"),
        ("lm/_model.py", "from ..nn._module import Module"),
        ("lm/_model.py", "from .._base import files"),
        ("optim/_adam.py", "import transformers"),
        ("optim/_adam.py", "importlib.import_module(name)"),
        ("optim/_step.py", "on_gpu = backend.info is not None"),
        ("optim/_step.py", "on_gpu = compute.device != 'cpu'"),
        ("_array/capture.py", "caller = sys._getframe(1)"),
        ("nn/_layers.py", "memory = x._tensor.storage"),
    ],
)
def test_the_check_finds_each_kind_of_offence(path, source):
    assert len([*offences(PurePath(path), source)]) == 1
