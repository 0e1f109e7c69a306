"""What it takes to resume a run whose folder has format 1, and so go on with its own examples."""

from typing import Any

import numpy as np

from .._data.columns import Columns
from .._data.dataset import RAW_PROMPT, Dataset, Reading, held_out_count, joined
from .._data.template import COMPLETED
from .._data.tokenizing import KEPT_APART, Example, Tokenizing


def columns(reading: Reading) -> Columns:
    """The columns as format 1 read them: it knew fewer, and no marks on what is not learnt."""
    known = Columns(reading.columns, reads_marks=False)
    known.ignored |= {"tools", "functions", "system_prompt", "rejected", "rejected_response"}
    return known


def split(dataset: Dataset, seed: int) -> tuple[list[Example], list[Example]]:
    rows = [dataset.rows[i] for i in np.random.default_rng(seed).permutation(len(dataset.rows))]
    count = held_out_count(len(rows))
    return joined(rows[count:]), joined(rows[:count])


def had_other_tokens(dataset: Dataset, tokenizer: Any) -> bool:
    """Whether it got some of these rows wrong, so that its digest of them cannot be found again."""
    tokenizing = Tokenizing(tokenizer)
    ends_once = tokenizing.template.ending == tokenizing.template.after_answer.rstrip()
    return (
        any(map(dataset.has_remark, (COMPLETED, KEPT_APART, RAW_PROMPT)))
        or tokenizer("a")["input_ids"] != tokenizing.prompt("a")
        or (dataset.uses_chat_template and not ends_once)
    )


def precision(record: dict[str, Any]) -> str:
    return record.get("precision") or ("float16" if record["float16"] else "float32")
