"""The folders under .drivers/, each filled on first use."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = (ROOT / ".drivers").resolve()  # Clones can share one through a link.


class UnavailableError(Exception):
    """Something cannot be set up on this machine."""


def run(*command, **options):
    try:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(error) from error


def filled(name, fill, *contents):
    """The folder, once `fill(folder, *contents)` has succeeded.

    It is made anew if the contents differ from last time, or if the clone has moved, since
    installed programs remember their paths.
    """
    folder = HOME / name
    stamp, recipe = folder / ".complete", repr((str(folder), contents))
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Setting up .drivers/{name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        HOME.mkdir(exist_ok=True)
        fill(folder, *contents)
        stamp.write_text(recipe)
    return folder


def conda_create(folder, packages, *options):
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda is None:
        raise UnavailableError("it needs micromamba, mamba or conda")
    channel = ["--override-channels", "-c", "conda-forge"]
    run(conda, "create", "-qy", "-p", folder, *channel, *options, *packages)
