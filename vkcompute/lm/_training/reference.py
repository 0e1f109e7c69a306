"""DPO's reference: the scores that the model gives before training. No second model is needed."""

import json
import time
from collections.abc import Sequence
from itertools import islice

import numpy as np

from ..._base.files import drafting
from .._data.batches import batches
from .._data.tokenizing import Example
from .._reporting import progress
from .objectives import Preference
from .run_folder import REFERENCE, RunFolder
from .trainer import Trainer

_SECONDS_BETWEEN_SAVES = 60


def score_reference(
    trainer: Trainer, folder: RunFolder, training: Sequence[Example], held_out: Sequence[Example]
) -> None:
    """Of the pairs that the run will meet. The folder keeps them, for a run that is stopped."""
    settings, ranks, objective = trainer.settings, trainer.ranks, trainer.objective
    assert isinstance(objective, Preference) and settings.steps
    size, record = settings.batch_size, folder.record
    steps = min(settings.steps, -(-len(training) // size))
    groups = [*islice(batches(training, size, settings.seed, 0), steps)]
    groups += [[*held_out[start : start + size]] for start in range(0, len(held_out), size)]
    key = json.dumps([record["identity"], record["weights"], record["precision"]])
    scores: list[float] = ranks.from_first(lambda: _read(folder, key))
    saved_at, done = time.monotonic(), 0
    try:
        options = dict(desc="Scoring the pairs", unit=" batches", delay=1, leave=False)
        for pairs in progress(iterable=groups, disable=ranks.rank > 0, **options):
            if (done := done + len(pairs)) > len(scores):
                scores += trainer.scores(pairs)
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES and not ranks.rank:
                _write(folder, key, scores)
                saved_at = time.monotonic()
    finally:
        if not ranks.rank:
            _write(folder, key, scores)
    ids = (id(pair) for pairs in groups for pair in pairs)
    objective.reference = dict(zip(ids, scores, strict=True))


def _read(folder: RunFolder, key: str) -> list[float]:
    """The saved scores, unless they are from an attempt with other settings."""
    if not (path := folder.path / REFERENCE).is_file():
        return []
    with np.load(path) as file:
        return [*map(float, file["scores"])] if file["key"] == key else []


def _write(folder: RunFolder, key: str, scores: list[float]) -> None:
    with drafting(folder.path) as draft:
        np.savez(draft / REFERENCE, key=key, scores=np.array(scores, np.float32))
