"""Who may import whom, as docs/architecture.md describes it."""

import ast
import re
from importlib.util import resolve_name
from pathlib import PurePath

import pytest
from helpers import ROOT

PACKAGE = ROOT / "vkcompute"
BASE = """_backend _checks _dtypes _errors _extras _files _interrupts _lazy _maths _numerics
    _safetensors _shaders _tape"""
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
# The interface puts these on Compute and Array. They load on first use.
UPWARD = {("_compute", "learning"), ("_array", "ops"), ("_operators", "ops")}
ONLY_IN = {
    "torch": "torch",
    "thinc": "thinc",
    "vulkan": "vulkan",
    "numba": "cpu",
    "llvmlite": "cpu",
}


def imported(source, package):
    """Full names: of imports anywhere in the file, and of modules named in a call."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                start = resolve_name("." * level + (module or ""), package)
                yield from (f"{start}.{alias.name}" for alias in names)
            case ast.Call(ast.Name("LazyModule"), [ast.Constant(name)]):
                yield f"vkcompute.{name}"
            case ast.Call(ast.Name("import_module"), [ast.Constant(name), *_]):
                yield resolve_name(name, package)


def offences(path, source):
    *folders, _ = parts = path.with_suffix("").parts
    own = parts[0]
    for name in imported(source, ".".join(["vkcompute", *folders])):
        top, layer, *_ = *name.split("."), None
        if (
            top == "vkcompute" and layer not in ALLOWED[own] and (own, layer) not in UPWARD
        ) or ONLY_IN.get(top, own) != own:
            yield name
    if own in ("ops", "optim", "nn", "torch", "thinc"):
        yield from re.findall(r"backend(?:\.name)? (?:==|!=|in)\s.*", source)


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
        ("optim/_plan.py", "on_gpu = compute.backend == 'vulkan'"),
    ],
)
def test_the_check_finds_each_kind_of_offence(path, source):
    assert len([*offences(PurePath(path), source)]) == 1
