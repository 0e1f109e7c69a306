"""Compile shaders/*.comp into the SPIR-V that ships in the package.

A manifest records the hash of each source, with its includes, and of its SPIR-V. `--check`
compares hashes, not fresh output, so it gives one answer with any compiler or none.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from scripts.folders import UnavailableError, conda_create, filled
from vkcompute import ShaderError
from vkcompute._vulkan.shaders import COOPERATIVE_SHADERS, COOPERATIVE_VARIANTS, WIDE_SHADERS
from vkcompute._vulkan.shaders.compiler import TARGET, Source, compile_glsl, compiler_version

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "shaders"
OUTPUT = ROOT / "vkcompute" / "_vulkan" / "shaders" / "spirv"
MANIFEST = OUTPUT / "manifest.json"


def sources() -> dict[str, Source]:
    found = {path.stem: Source.from_file(path) for path in sorted(SOURCES.glob("*.comp"))}
    for name in WIDE_SHADERS:
        found[f"{name}-wide"] = replace(found[name], defines=("WIDE=1",))
    for name in COOPERATIVE_SHADERS:
        source = found.pop(name)
        for variant, defines in COOPERATIVE_VARIANTS.items():
            found[f"{name}-{variant}"] = replace(source, defines=defines)
    return found


def hashes(source: Source, code: bytes) -> dict[str, str]:
    return {"source": source.fingerprint(), "spirv": hashlib.sha256(code).hexdigest()}


def orphans() -> list[Path]:
    return [path for path in OUTPUT.glob("*.spv") if path.stem not in sources()]


def problems() -> list[str]:
    try:
        manifest = json.loads(MANIFEST.read_text())
    except (OSError, ValueError) as error:
        return [f"{MANIFEST.name} cannot be read: {error}"]
    found = [f"{path.name} has no source" for path in orphans()]
    for name, source in sources().items():
        binary = OUTPUT / f"{name}.spv"
        if not binary.exists():
            found.append(f"{binary.name} is missing")
        elif manifest.get(name) != hashes(source, binary.read_bytes()):
            found.append(f"{binary.name} is stale")
    return found


def validate(name: str, code: bytes) -> None:
    if shutil.which("spirv-val") is None:
        raise ShaderError("validating shaders needs spirv-val, from the spirv-tools package")
    result = subprocess.run(
        ["spirv-val", "--target-env", TARGET, "-"], input=code, capture_output=True
    )
    if result.returncode != 0:
        raise ShaderError(f"{name} is invalid:\n{(result.stdout + result.stderr).decode()}")


def compiled(name: str, source: Source) -> bytes:
    """Cooperative matrices need glslang 16, so for those it sets up conda-forge's if it has to."""
    path = os.environ["PATH"]
    if name.startswith(COOPERATIVE_SHADERS) and glslang_release() < 16:
        tools = filled("glslang", conda_create, ["glslang", "spirv-tools"]) / "bin"  # type: ignore[no-untyped-call]
        os.environ["PATH"] = f"{tools}{os.pathsep}{path}"
    try:
        validate(name, code := compile_glsl(source))
    finally:
        os.environ["PATH"] = path
    return code


def glslang_release() -> int:
    return int(re.findall(r"(\d+)\.\d+\.\d+", compiler_version())[0])


def build() -> None:
    """Compiles what is stale. It writes nothing unless all of that compiles and is valid."""
    stale = {problem.partition(".")[0] for problem in problems()}
    built = {}
    for name, source in sources().items():
        if stale.isdisjoint({name, MANIFEST.stem}):
            built[name] = source, (OUTPUT / f"{name}.spv").read_bytes()
        else:
            built[name] = source, compiled(name, source)
    for name, (_, code) in built.items():
        (OUTPUT / f"{name}.spv").write_bytes(code)
    for path in orphans():
        path.unlink()
    manifest = {name: hashes(source, code) for name, (source, code) in built.items()}
    MANIFEST.write_text(json.dumps(manifest, indent=2) + "\n")
    print(f"Built {', '.join(sorted(stale & built.keys())) or 'nothing'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if any SPIR-V is stale")
    if not parser.parse_args().check:
        try:
            build()
        except (ShaderError, UnavailableError) as error:
            sys.exit(str(error))
    elif found := problems():
        sys.exit("\n".join([*found, "Run `python build_shaders.py` and commit the result."]))
    else:
        print("The SPIR-V is up to date.")


if __name__ == "__main__":
    main()
