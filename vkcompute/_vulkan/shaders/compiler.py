"""GLSL to SPIR-V, through glslang."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..._base.disk_cache import Entry
from ..._base.errors import ShaderError

TARGET = "vulkan1.1"
_FLAGS = ("--target-env", TARGET, "-S", "comp")
_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">\n]+)[">]')
_LOCATED_ERROR = re.compile(r"ERROR: (.+?):(\d+):(?:\d+:)? (.*)")


@dataclass(frozen=True)
class Source:
    """GLSL, and the file that it came from, if any."""

    text: bytes
    path: Path | None = None
    label: str | None = None  # for errors, in the place of the path
    preamble: int = 0  # lines that the user did not write
    defines: tuple[str, ...] = ()  # macros, each as NAME=value

    @classmethod
    def from_file(cls, path: Path, defines: tuple[str, ...] = ()) -> "Source":
        return cls(_read(path), path, defines=defines)

    @property
    def name(self) -> str:
        return self.label or ("<source>" if self.path is None else str(self.path))

    @property
    def directory(self) -> Path:
        """Where its includes are looked for."""
        return Path.cwd() if self.path is None else self.path.absolute().parent

    @property
    def flags(self) -> tuple[str, ...]:
        return (*_FLAGS, *(f"-D{define}" for define in self.defines))

    def fingerprint(self) -> str:
        """A hash of everything that decides the SPIR-V, except the compiler's version."""
        digest = hashlib.sha256(" ".join(_FLAGS).encode())
        defines = (define.encode() for define in self.defines)
        for text in (*defines, self.text, *_included(self.text, (self.directory,), set())):
            digest.update(hashlib.sha256(text).digest())
        return digest.hexdigest()


def _read(path: Path) -> bytes:
    # glslang does not skip the byte order mark that some Windows editors write.
    return path.read_bytes().removeprefix(b"\xef\xbb\xbf")


def _included(text: bytes, directories: tuple[Path, ...], seen: set[Path]) -> Iterator[bytes]:
    """Every file that the text may include.

    glslang searches the directories of all the enclosing files. Conditions are not evaluated:
    a file too many costs at worst one needless compilation.
    """
    for name in _INCLUDE.findall(text):
        for directory in directories:
            path = (directory / os.fsdecode(name)).resolve()
            if path not in seen and path.is_file():
                seen.add(path)
                content = _read(path)
                yield content
                yield from _included(content, (path.parent, *directories), seen)


def find_compiler() -> str:
    path = shutil.which("glslangValidator") or shutil.which("glslang")
    if path is None:
        raise ShaderError(
            "compiling GLSL needs glslangValidator or glslang on the PATH. Install glslang-tools "
            "(Debian, Ubuntu), glslang (Fedora, Arch, Homebrew) or the Vulkan SDK, or pass a "
            "compiled .spv file."
        )
    return path


def compiler_version() -> str:
    path = find_compiler()
    return _version(path, os.stat(path).st_mtime_ns)


@cache
def _version(compiler: str, modified: int) -> str:
    """`modified` is only part of the cache's key, so that an upgrade is noticed."""
    result = _run([compiler, "--version"])
    if result.returncode != 0:
        raise ShaderError(f"{compiler} --version failed: {result.stdout.strip()}")
    return result.stdout


def _run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise ShaderError(f"cannot run {command[0]}: {error}") from error


def compile_glsl(source: Source) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        # Compiling a copy ties the result to the text that was fingerprinted.
        copy, output = Path(scratch, "vkcompute-source.comp"), Path(scratch, "out.spv")
        copy.write_bytes(source.text)
        result = _run(
            [find_compiler(), *source.flags, f"-I{source.directory}", "-o", str(output), str(copy)]
        )
        if result.returncode != 0 or not output.exists():
            raise ShaderError(_explain(result.stdout, source, str(copy)))
        return output.read_bytes()


def compile_cached(source: Source) -> bytes:
    fingerprint = source.fingerprint()
    entry = Entry(
        "shaders", hashlib.sha256(f"{fingerprint} {compiler_version()}".encode()).hexdigest()
    )
    code = entry.load()
    if code is None:
        code = compile_glsl(source)
        if source.fingerprint() == fingerprint:  # An include may have been edited meanwhile.
            entry.store(code)
    return code


def _explain(log: str, source: Source, copy: str) -> str:
    """The compiler's errors as file:line: message, each above the line that it is about."""
    report = []
    for file, line, message in _LOCATED_ERROR.findall(log):
        if "compilation terminated" in message:
            continue
        is_main = file == copy or not os.path.isfile(file)
        lines = (source.text if is_main else _read(Path(file))).splitlines()
        number = int(line) - (source.preamble if is_main else 0)
        place = (source.name if is_main else file) + (f":{number}" if number > 0 else "")
        report.append(f"{place}: {message.strip()}")
        if 0 < int(line) <= len(lines):
            report.append("    " + lines[int(line) - 1].decode(errors="replace").strip())
    details = "\n".join(report) or log.replace(copy, source.name).strip()
    return f"{source.name} does not compile:\n{details}"
