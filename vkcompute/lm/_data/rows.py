"""What a record means: a chat, a completion or a text."""

import re
from collections.abc import Mapping
from itertools import islice, takewhile
from operator import eq
from typing import Any, NamedTuple

from .columns import Columns, normalized
from .messages import (
    MARKS,
    Message,
    as_text,
    fields_of,
    is_learnt,
    is_null,
    read_message,
    read_tools,
)
from .records import BadRow, parsed

_LIST_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from)["']""")
_ANY_KEYS = Columns(reads_marks=False)


class Row(NamedTuple):
    # A "completion" is a prompt and its answer, which also make sense without a chat template.
    kind: str  # that, "chat", "text", or "excluded" if it is marked as not to be learnt
    messages: list[Message]  # A text is the content of the only one.
    masked: frozenset[int] = frozenset()  # the indices of answers that are not learnt
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # that it was made from
    unused: tuple[str, ...] = ()
    rejected: "Row | None" = None  # of a pair, whose chosen answer this has


def _is_rejected(fields: Mapping[str, Any]) -> bool:
    """Unpaired preference data marks its bad answers with a label. Others hold a class there."""
    label = normalized(fields.get("label"))
    if label in ("0", "-1", "no", "bad"):
        raise BadRow(
            f"its label is {label}, which may be a class or mark a bad answer. Write false for a "
            "bad answer, or add --columns ignore=label"
        )
    return label == "false"


def _layout(fields: Mapping[str, Any], columns: Columns) -> dict[str, str]:
    # A table that was made from rows of several layouts has nulls or blanks for what a row lacks.
    names = tuple(
        name for name, x in fields.items() if not (is_null(x) or (name == "messages" and x == ""))
    )
    layout = columns.layout(names)
    if "chosen" in layout and isinstance(fields[layout["chosen"][0]], int | float):
        # Beside another layout, these are only marks.
        layout = columns.layout(tuple(x for x in names if x not in layout["chosen"])) or layout
    if not layout:
        for candidates in columns.layout(tuple(fields)).values():
            if candidates[0] not in names:
                raise BadRow(f"its {candidates[0]} is empty (null)")
        found = (x if x in names else f"{x} (null)" for x in islice(fields, 20))
        raise BadRow(
            f"a row needs {columns.expected}. This one has {', '.join(found)}{columns.advice}"
        )
    for role, candidates in layout.items():
        if len(candidates) > 1:
            raise BadRow(
                f"both {candidates[0]} and {candidates[1]} could be its {role}; choose one, as in "
                f"--columns {role}={candidates[0]}"
            )
    return {role: candidates[0] for role, candidates in layout.items()}


def read_row(value: Any, columns: Columns) -> Row:
    fields = fields_of(dict(messages=value) if isinstance(value, list) else value, "a row")
    for name in columns.ignored:
        fields.pop(name, None)
    layout = _layout(fields, columns)
    used = tuple(layout.values())
    others = {name: x for name, x in fields.items() if name not in used and not is_null(x)}
    if (
        others
        and columns.reads_marks
        and (not is_learnt(others) or ("text" not in layout and _is_rejected(others)))
    ):
        return Row("excluded", [])
    unused = [
        x for x in others if x not in MARKS and (x, normalized(others[x])) != ("label", "true")
    ]
    given = {role: fields[name] for role, name in layout.items()}
    if "text" in given:
        messages = [dict(content=as_text(given["text"], layout["text"]))]
        return Row("text", messages, columns=used, unused=tuple(unused))
    if "chosen" not in given:
        return _conversation(given, layout, columns, unused)
    prompt, *answers = _pair(given, layout, unused)
    chosen, rejected = (
        _conversation(
            given | dict(prompt=prompt, completion=answer),
            layout | dict(completion=layout[role]),
            columns,
            unused,
        )._replace(columns=used)
        for role, answer in zip(("chosen", "rejected"), answers, strict=True)
    )
    return chosen._replace(rejected=rejected)


def _messages_or_text(value: Any) -> Any:
    if isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value):
        value = parsed(value, "messages")
    return [value] if isinstance(value, Mapping) else value


def _said(message: Any) -> tuple[str, str]:
    """Who says what, however it is written."""
    own, _ = read_message(message, _ANY_KEYS, [])
    return own["role"], own["content"]


def _first_roles(*conversations: list[Any]) -> list[str]:
    return [_said(x[0])[0] for x in conversations if x]


def _pair(given: Mapping[str, Any], layout: dict[str, str], unused: list[str]) -> list[Any]:
    """The prompt and the two answers. Whole conversations have the prompt as their start."""
    prompt, chosen, rejected = (
        _messages_or_text(given.get(role)) for role in ("prompt", "chosen", "rejected")
    )
    answer = _said(chosen[-1])[1] if isinstance(chosen, list) and chosen else chosen
    if isinstance(prompt, list) and prompt and _said(prompt[-1]) == ("assistant", answer):
        prompt = prompt[:-1]
    if isinstance(chosen, list) and isinstance(rejected, list):
        turns = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], turns)]
        if {"system", "user"} & {*_first_roles(chosen, rejected)}:
            chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
            said = [*map(_said, shared)]
            if _first_roles(chosen, rejected) != ["assistant"] * 2:
                raise BadRow("its chosen and rejected conversations must differ first in an answer")
            if isinstance(prompt, str) and ("user", prompt) not in said:
                unused.append(layout["prompt"])
            history = prompt if isinstance(prompt, list) else []
            prompt = [x for x in history if _said(x) not in said] + shared
    if prompt is None:
        raise BadRow(
            "it has chosen and rejected answers, but no prompt. If both texts start with it, move "
            "it to a column named prompt"
        )
    if isinstance(prompt, list) and _first_roles(prompt[-1:]) == ["assistant"]:
        raise BadRow("its prompt ends with an answer, which is not the chosen one")
    return [prompt, chosen, rejected]


def _conversation(
    given: dict[str, Any], layout: dict[str, str], columns: Columns, unused: list[str]
) -> Row:
    if all(
        isinstance(x := given.get(role), str) and _LIST_IN_A_CELL.match(x)
        for role in ("prompt", "completion")
    ):
        given |= {role: parsed(given[role], "messages") for role in ("prompt", "completion")}
    context, turns = _turns(given, layout)
    read = [read_message(x, columns, unused) for x in (*context, *turns)]
    messages = [message for message, _ in read]
    if (system := as_text(given.get("system", ""), "system")).strip():
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, dict(role="system", content=system))
        elif messages[0]["content"] != system:
            raise BadRow("it has one system message in a column, and another in messages")
    added = len(messages) - len(read)
    masked = (i + added for i, (_, learnt) in enumerate(read) if i < len(context) or not learnt)
    tools = read_tools(given.get("tools"))
    are_texts = "prompt" in given and not any(
        isinstance(given[x], list) for x in ("prompt", "completion")
    )
    needs_template = (
        added or tools or given.get("reasoning") or layout.get("prompt") == "instruction"
    )
    kind = "completion" if are_texts and not needs_template else "chat"
    return Row(kind, messages, frozenset(masked), tools, tuple(layout.values()), tuple(unused))


def _turns(given: Mapping[str, Any], layout: Mapping[str, str]) -> tuple[list[Any], list[Any]]:
    """The messages that are only context, and those whose answers are learnt."""
    if "messages" in given:
        if not isinstance(messages := parsed(given["messages"], "messages"), list):
            raise BadRow("its messages must be a list")
        return [], messages
    prompt, completion = given["prompt"], given["completion"]
    if not isinstance(prompt, list):
        texts = (
            as_text(given[role], layout[role]) for role in ("prompt", "input") if role in given
        )
        prompt = [dict(role="user", content="\n\n".join(x for x in texts if x.strip()))]
    if not isinstance(completion, list):
        content = as_text(completion, layout["completion"])
        completion = [dict(role="assistant", content=content, reasoning=given.get("reasoning"))]
    if len(completion) > len(prompt) and all(map(eq, map(_said, prompt), map(_said, completion))):
        completion = completion[len(prompt) :]  # It is the whole conversation.
    return prompt, completion
