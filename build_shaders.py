"""Compile shaders/*.comp into the SPIR-V that ships in the package.

A manifest records the hash of each source, with its includes, and of its SPIR-V. `--check`
compares hashes, not fresh output, so it gives one answer with any compiler or none.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from vkcompute import ShaderError
from vkcompute._vulkan.shaders.compiler import TARGET, Source, compile_glsl

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "shaders"
OUTPUT = ROOT / "vkcompute" / "_vulkan" / "shaders" / "spirv"
MANIFEST = OUTPUT / "manifest.json"


def sources() -> dict[str, Source]:
    return {path.stem: Source.from_file(path) for path in sorted(SOURCES.glob("*.comp"))}


def hashes(source: Source, code: bytes) -> dict[str, str]:
    return {"source": source.fingerprint(), "spirv": hashlib.sha256(code).hexdigest()}


def orphans() -> list[Path]:
    return [path for path in OUTPUT.glob("*.spv") if not (SOURCES / f"{path.stem}.comp").exists()]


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


def build() -> None:
    """Writes nothing unless every shader compiles and is valid."""
    built = {name: (source, compile_glsl(source)) for name, source in sources().items()}
    for name, (_, code) in built.items():
        validate(name, code)
    for name, (_, code) in built.items():
        (OUTPUT / f"{name}.spv").write_bytes(code)
    for path in orphans():
        path.unlink()
    manifest = {name: hashes(source, code) for name, (source, code) in built.items()}
    MANIFEST.write_text(json.dumps(manifest, indent=2) + "\n")
    print(f"Built {', '.join(built)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if any SPIR-V is stale")
    if not parser.parse_args().check:
        try:
            build()
        except ShaderError as error:
            sys.exit(str(error))
    elif found := problems():
        sys.exit("\n".join([*found, "Run `python build_shaders.py` and commit the result."]))
    else:
        print("The SPIR-V is up to date.")


if __name__ == "__main__":
    main()
