"""Who may import whom, as docs/architecture.md describes it."""

import ast
import re
import sys
from importlib.util import resolve_name
from pathlib import PurePath

import pytest
from helpers import ROOT

PACKAGE = ROOT / "vkcompute"
BASE = """_backend _checks _disk_cache _dtypes _errors _extras _files _interrupts _lazy _maths
    _numerics _safetensors _shaders _tape"""
RUNTIME = "_array _capture _compute _contents _devices _kernel _operators _parameter"
COMMAND_LINE = "__main__ _bench _cli _selftest"

# The modules of each layer, and the others that they may import. All may import the base.
LAYERS = {
    BASE: "",
    "vulkan": "",
    "cpu": "",
    RUNTIME: "vulkan cpu",
    "ops": RUNTIME,
    "learning": f"{RUNTIME} ops",
    "nn": f"{RUNTIME} ops",
    "optim": f"{RUNTIME} learning",
    "torch": f"{RUNTIME} learning optim",
    "thinc": f"{RUNTIME} learning",
    "__init__": f"{RUNTIME} ops learning nn optim",
    COMMAND_LINE: f"{RUNTIME} vulkan ops nn optim __version__",
}
ALLOWED = {
    name: {*BASE.split(), *layer.split(), *others.split()}
    for layer, others in LAYERS.items()
    for name in layer.split()
}
# The interface puts these on Compute and Array. They must load on first use.
UPWARD = {("_compute", "learning"), ("_array", "ops"), ("_operators", "ops")}
# What may be imported beside the standard library, and where. None is anywhere.
LIBRARIES = {
    "numpy": None,
    "typing_extensions": None,
    "vulkan": {"vulkan"},
    "numba": {"cpu"},
    "llvmlite": {"cpu"},
    "torch": {"torch"},
    "thinc": {"thinc"},
    "safetensors": {"_safetensors"},
    "platformdirs": {"_disk_cache"},
    "ml_dtypes": {"torch", "nn", "_selftest"},
}
# An import by a computed name would get past this test.
MAY_COMPUTE_IMPORTS = {"_lazy", "_extras", "__init__"}
ASKS_FOR_THE_BACKEND = re.compile(
    r"""[=!]= ["'](cpu|vulkan)|(cpu|vulkan)["'] [=!]=|backend\.(name|info)\b|\.backend [=!i]"""
)


def imported(tree, package):
    """Each full name, and whether it loads with the file."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from ((alias.name, node in tree.body) for alias in names)
            case ast.ImportFrom(module, names, level):
                start = resolve_name("." * level + (module or ""), package)
                yield from ((f"{start}.{alias.name}", node in tree.body) for alias in names)
            case ast.Call(ast.Name("LazyModule"), [ast.Constant(name)]):
                yield f"vkcompute.{name}", False


def may_import(own, name, eagerly):
    top, layer, *_ = *name.split("."), None
    if top == "vkcompute":
        return layer in ALLOWED[own] or ((own, layer) in UPWARD and not eagerly)
    if top in LIBRARIES:
        return LIBRARIES[top] is None or own in LIBRARIES[top]
    return top in sys.stdlib_module_names


def offences(path, source):
    *folders, _ = parts = path.with_suffix("").parts
    names = imported(ast.parse(source), ".".join(["vkcompute", *folders]))
    yield from (name for name, eagerly in names if not may_import(parts[0], name, eagerly))
    if parts[0] not in MAY_COMPUTE_IMPORTS:
        yield from re.findall(r"import_module\(|__import__", source)
    if parts[0] in ("ops", "optim", "nn", "torch", "thinc"):
        yield from (match[0] for match in ASKS_FOR_THE_BACKEND.finditer(source))


def test_every_module_keeps_to_its_layer():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    found = {p: [*offences(p, (PACKAGE / p).read_text("utf-8"))] for p in paths}
    assert {str(path): names for path, names in found.items() if names} == {}
    assert {path.with_suffix("").parts[0] for path in paths} == ALLOWED.keys()


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("cpu/update.py", "from ..vulkan import runtime"),
        ("optim/_saving/config.py", "from ...cpu.update import CpuUpdate"),
        ("optim/_adam.py", "def f():\n    from .. import nn"),
        ("ops/_view.py", "import vkcompute.optim"),
        ("_tape.py", "x = LazyModule('optim')"),
        ("nn/_module.py", "import torch.nn"),
        ("optim/_adam.py", "import transformers"),
        ("_array.py", "from .ops import _backward"),
        ("optim/_adam.py", "importlib.import_module(name)"),
        ("optim/_plan.py", "on_gpu = backend.info is not None"),
        ("optim/_plan.py", "on_gpu = compute.device != 'cpu'"),
    ],
)
def test_the_check_finds_each_kind_of_offence(path, source):
    assert len([*offences(PurePath(path), source)]) == 1
