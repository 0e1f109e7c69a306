"""The log, which the commands print, and progress bars, which write whole lines to a pipe."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("vkcompute.lm")


class _Lines(tqdm):  # type: ignore[misc]
    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        def write(status: str) -> None:
            if status:
                print(status, file=file, flush=True)

        return write


def progress(**options: Any) -> Any:
    """It takes tqdm's options."""
    if sys.stderr.isatty():
        return tqdm(**options)
    return _Lines(mininterval=_SECONDS_BETWEEN_LINES, **options)
