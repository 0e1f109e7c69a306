"""Compiling, the disk cache, and the shipped shaders."""

import re
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import INCREMENT, ROOT, run
from prerequisites import require

from vkcompute import ShaderError
from vkcompute._base import disk_cache
from vkcompute._kernels.update.rule import CommonScalars, Rule
from vkcompute._vulkan.shaders import SHIPPED_DIRECTORY, compiler
from vkcompute._vulkan.shaders.compiler import Source, compile_cached
from vkcompute._vulkan.shaders.reflection import _instructions, reflect
from vkcompute.learning._adafactor import ADAFACTOR_RULE
from vkcompute.learning._lamb import LAMB_RULE
from vkcompute.learning._muon import MUON_MOMENTUM
from vkcompute.optim._registry import classes

INCLUDING = """#version 450
#extension GL_GOOGLE_include_directive : require
#include "lib/outer.glsl"
layout(local_size_x = SIZE) in;
void main() {}
"""


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    calls, real = [], compiler.compile_glsl
    monkeypatch.setenv("VKCOMPUTE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_glsl", lambda source: calls.append(1) or real(source))
    return calls


@pytest.fixture
def including(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/outer.glsl").write_text('#include "inner.glsl"\n')
    (tmp_path / "lib/inner.glsl").write_text("#define SIZE 2\n")
    (tmp_path / "main.comp").write_text(INCLUDING)
    return Source.from_file(tmp_path / "main.comp")


def test_the_key_covers_content_includes_and_compiler(compilations, including, monkeypatch):
    def size(source):
        return reflect(compile_cached(source), "").local_size[0], len(compilations)

    assert size(including) == size(including) == (2, 1)
    (including.directory / "lib/inner.glsl").write_text("#define SIZE 4\n")
    assert size(including) == (4, 2)
    assert size(Source(including.text.replace(b"SIZE", b"8"), including.path)) == (8, 3)
    monkeypatch.setattr(compiler, "compiler_version", lambda: "newer")
    assert size(including) == (4, 4)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-4], lambda b: b[:-1] + b"\xff"])
def test_a_damaged_entry_is_replaced(compilations, damage):
    source = Source(INCREMENT.encode())
    code = compile_cached(source)
    (entry,) = disk_cache.directory().glob("shaders/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_cached(source) == compile_cached(source) == code
    assert len(compilations) == 2


def test_concurrent_writers_leave_one_whole_entry(compilations):
    source = Source(INCREMENT.encode())
    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(compile_cached, [source] * 8))
    compilations.clear()
    assert results == {compile_cached(source)}
    assert (len(compilations), len([*disk_cache.directory().glob("shaders/[!.]*")])) == (0, 1)


def test_an_unwritable_cache_is_reported_and_survived(compilations, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the directory should be")
    assert reflect(compile_cached(Source(INCREMENT.encode())), "").local_size == (64, 1, 1)
    assert "not cached" in caplog.text


def test_an_error_shows_file_line_and_message(including):
    with pytest.raises(ShaderError, match=r"<source>:2: 'oops' : undeclared.*\n +void main"):
        compile_cached(Source(b"#version 450\nvoid main() { oops = 1; }"))
    (including.directory / "lib/inner.glsl").write_text("\n\nfloat x = oops;\n")
    with pytest.raises(ShaderError, match=r"inner\.glsl:3: 'oops'.*\n +float x"):
        compile_cached(including)
    (including.directory / "lib/outer.glsl").unlink()
    with pytest.raises(ShaderError, match=r"main\.comp:3: .*outer\.glsl"):
        compile_cached(including)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a symbolic link")
def test_either_name_of_the_compiler_serves(tmp_path, monkeypatch):
    real = compiler.find_compiler()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ShaderError, match="glslang-tools"):
        compile_cached(Source(INCREMENT.encode()))
    (tmp_path / "glslang").symlink_to(real)
    assert reflect(compiler.compile_glsl(Source(INCREMENT.encode())), "").buffers[0].written


@pytest.mark.slow
def test_check_notices_stale_spirv_without_a_compiler(tmp_path):
    for name in ("shaders", "vkcompute"):
        shutil.copytree(ROOT / name, tmp_path / name)
    script = shutil.copy(ROOT / "build_shaders.py", tmp_path)

    def check():
        return run(sys.executable, script, "--check", check=False, PATH="")

    assert check().returncode == 0
    with (tmp_path / "shaders/include/adam.glsl").open("a") as file:
        file.write("// edited\n")
    (tmp_path / "vkcompute/_vulkan/shaders/spirv/sgd.spv").write_bytes(b"damaged")
    (tmp_path / "vkcompute/_vulkan/shaders/spirv/old.spv").write_bytes(b"")
    result = check()
    assert result.returncode == 1
    named = set(re.findall(r"([\w-]+)\.spv", result.stderr))
    assert named == {"adam-update", "adam-update-wide", "affect-adam", "sgd", "old"}
    require(shutil.which("spirv-val"), "spirv-val")
    run(sys.executable, script)
    assert check().returncode == 0


def member_names(code, struct_name):
    def text(words):
        return struct.pack(f"<{len(words)}I", *words).rstrip(b"\0").decode()

    instructions = list(_instructions(code))
    target = next(w[0] for op, w in instructions if op == 5 and text(w[1:]) == struct_name)
    return tuple(text(w[2:]) for op, w in instructions if op == 6 and w[0] == target)


RULES = {
    r.shader: r
    for r in (MUON_MOMENTUM, LAMB_RULE, ADAFACTOR_RULE, *(c.rule for c in classes().values()))
    if isinstance(r, Rule)
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_python_and_glsl_agree_on_the_scalars(rule):
    code = (SHIPPED_DIRECTORY / f"{rule.shader}.spv").read_bytes()
    assert member_names(code, "Scalars") == rule.scalars._fields
    assert member_names(code, "CommonScalars") == CommonScalars._fields


@pytest.mark.parametrize("path", sorted(SHIPPED_DIRECTORY.glob("*.spv")), ids=lambda p: p.stem)
def test_shipped_shaders_need_no_feature_and_survive_fast_maths(path):
    code = path.read_bytes()
    op_is_nan, op_is_inf, shader_capability = 156, 157, 1
    is_optional = bool(re.search("cooperative|addresses|-wide", path.stem))
    assert (reflect(code, path.stem).capabilities == {shader_capability}) != is_optional
    assert not {op for op, _ in _instructions(code)} & {op_is_nan, op_is_inf}
