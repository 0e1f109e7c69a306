"""The log, which the commands print, and progress bars, which write whole lines to a pipe."""

import logging
import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("vkcompute.lm")


class _Lines:
    """A file for tqdm that puts each state of a bar on a line of its own."""

    def write(self, text: str) -> None:
        if state := text.strip():
            print(state, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(**options: Any) -> Any:
    """It takes tqdm's options."""
    if sys.stderr.isatty():
        return tqdm(**options)
    return tqdm(file=_Lines(), mininterval=_SECONDS_BETWEEN_LINES, **options)
