"""Unpacks packages of Debian 13 (trixie) into a folder. The system's own stay as they are."""

import platform
import tempfile
from pathlib import Path

from folders import UnavailableError, run

LIBRARIES = "usr/lib/x86_64-linux-gnu"
# They need their own C library, so a program that uses them must start through this.
LINKER = f"{LIBRARIES}/ld-linux-x86-64.so.2"

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SOURCE = f"deb [arch=amd64 signed-by={_KEYRING}] http://deb.debian.org/debian {{}} main\n"
# With a state of its own, apt believes that nothing is installed, and fetches every dependency.
_SETTINGS = """
Dir::State "{state}";
Dir::State::status "{state}/status";
Dir::Cache "{state}";
Dir::Etc::SourceList "{state}/sources.list";
Dir::Etc::SourceParts "{state}/empty";
Dir::Etc::Preferences "{state}/preferences";
Dir::Etc::PreferencesParts "{state}/empty";
APT::Default-Release "";
Acquire::Retries "3";
Debug::NoLocking "true";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def unpack(folder, with_dependencies, alone=()):
    """A package comes from trixie-backports if it is there."""
    if platform.machine() != "x86_64" or not _KEYRING.exists():
        raise UnavailableError("it needs x86-64 Linux, with apt and debian-archive-keyring")
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        state.chmod(0o755)  # apt downloads as a user of its own.
        for name in ("lists/partial", "archives/partial", "empty"):
            (state / name).mkdir(parents=True)
        (state / "status").touch()
        (state / "apt.conf").write_text(_SETTINGS.format(state=state))
        (state / "sources.list").write_text(
            _SOURCE.format("trixie") + _SOURCE.format("trixie-backports")
        )
        apt = ["apt-get", "-qq", "-c", state / "apt.conf"]
        run(*apt, "update", "--error-on=any")
        apt += ["--target-release", "trixie-backports"]
        run(*apt, "install", "--download-only", "--no-install-recommends", *with_dependencies)
        if alone:
            run(*apt, "download", *alone, cwd=state / "archives/partial")
        for package in state.rglob("*.deb"):
            run("dpkg", "-x", package, folder)
