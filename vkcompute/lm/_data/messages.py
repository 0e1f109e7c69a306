"""Messages and tools, from the many ways to write them to the one that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import InputError
from .columns import Columns, normalized
from .records import LONGEST_ROW, TOO_LONG, BadRow, parsed

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
# Other programs' keys for whether a turn or a row is learnt, each with the value that says yes.
MARKS = dict.fromkeys(("weight", "train", "training", "loss", "step_loss_mask"), True) | dict(
    masked=False
)
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_REASONING = "reasoning_content", "reasoning", "thinking"
_KNOWN_KEYS = {
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function_call",
    *_REASONING,
    *MARKS,
}
_KNOWN_KEYS |= {"name", "tool_call_id", "id", "timestamp", "model"}
_USUAL_KEYS, _USUAL_ROLES = {"role", "content"}, ("system", "user", "assistant")
_EMPTY: tuple[object, ...] = None, "", [], {}


def fields_of(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | Mapping):
        raise BadRow(f"{what} must be a JSON object, in braces")
    # pandas has lists as NumPy arrays.
    fields = {
        normalized(name): x.tolist() if isinstance(x, np.ndarray | np.generic) else x
        for name, x in value.items()
    }
    if len(fields) < len(value):
        names = [*map(normalized, value)]
        twice = next(x for x, other in zip(names, [*fields, None], strict=False) if x != other)
        raise BadRow(f"{what} has {twice!r} twice")
    return fields


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas has NaN for it.


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, int | float):
            found = (
                json.dumps(value) if isinstance(value, bool | None) else f"a {type(value).__name__}"
            )
            raise BadRow(f"its {name} must be text, not {found}")
        value = str(value)
    if len(value) > LONGEST_ROW:
        raise BadRow(TOO_LONG)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"its {name} has half a character, {value[error.start]!r}") from None
    return str(value)


def _as_json(value: Any, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), name)
    except TypeError as error:
        raise BadRow(f"its {name} cannot be written as JSON: {error}") from None


def is_learnt(fields: Mapping[str, Any]) -> bool:
    says_yes = True
    for key in sorted(fields.keys() & MARKS.keys()):
        if not is_null(fields[key]) and (value := normalized(fields[key])):
            if value not in _FLAGS:
                raise BadRow(
                    f"its {key} is {fields[key]!r}, and must be 0 or 1, or false or true. If that "
                    f"key means something else, add --columns ignore={key}"
                )
            says_yes &= _FLAGS[value] == MARKS[key]
    return says_yes


def _parts(parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning of a content that is given as a list."""
    texts, thoughts = [], []
    for part in parts:
        fields = (
            dict(text=part) if isinstance(part, str) else fields_of(part, "a part of a message")
        )
        kind = fields.get("type") or "text"
        if not is_learnt(fields):
            raise BadRow(
                "a part of a message is marked as not to be learnt; only a whole one can be"
            )
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(fields.get("text"), "part's text"))
        elif kind in _REASONING:
            thoughts.append(as_text(fields.get(kind, fields.get("text")), "reasoning"))
        else:
            raise BadRow(f"a message has a part of type {kind!r}, and training takes only text")
    return "".join(texts), "".join(thoughts)


def _function(value: Any, what: str) -> dict[str, Any]:
    """A tool or a call of one, wrapped as transformers has it."""
    if not isinstance(value, Mapping):
        raise BadRow(f"{what} must be a JSON object, in braces")
    whole = dict(value) if "function" in value else dict(type="function", function=value)
    function = whole["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} needs the name of its function")
    _as_json(whole, "tools")
    return whole if "type" in whole else dict(type="function") | whole


def _listed(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    return value if isinstance(value, list) else [value]


def _tool_call(value: Any) -> dict[str, Any]:
    call = _function(value, "a tool call")
    arguments = parsed(call["function"].get("arguments") or {}, "tool call's arguments")
    function = {**call["function"], "arguments": arguments}
    if "id" in function:
        call["id"] = function.pop("id")
    return call | dict(function=function)


def read_message(value: Any, columns: Columns, unused: list[str]) -> tuple[Message, bool]:
    """The message for a template, and whether it is learnt. Unknown keys go to `unused`."""
    if (
        type(value) is dict
        and value.keys() == _USUAL_KEYS
        and value["role"] in _USUAL_ROLES
        and type(value["content"]) is str
    ):
        as_text(value["content"], "content")
        return value, True  # Most are like this, and a file may have millions.
    fields = fields_of(value, "a message")
    for key in columns.ignored:
        fields.pop(key, None)
    speaker = fields.get("role") or fields.get("from")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
    if speaker is None or (content is None and not calls and not reasoning):
        raise BadRow(f"a message needs a role and a content, and has {[*fields]}")
    if (role := _ROLES.get(speaker := normalized(speaker))) is None:
        raise BadRow(f"the role {speaker!r} is none of system, user, assistant and tool")
    if speaker == "function_call":
        calls, content = content, None
    elif isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        content, thoughts = _parts(content)
        reasoning = reasoning or thoughts
    elif role == "tool" and isinstance(content, list | Mapping):
        content = _as_json(content, "tool's result")
    message: Message = dict(
        role=role, content="" if content is None else as_text(content, "content")
    )
    if reasoning:
        message["reasoning_content"] = message["thinking"] = as_text(reasoning, "reasoning")
    if calls:
        message["tool_calls"] = [*map(_tool_call, _listed(calls, "tool calls"))]
    if role == "tool":
        message |= {
            key: as_text(fields[key], key) for key in ("name", "tool_call_id") if fields.get(key)
        }
    if not columns.reads_marks:
        return message, True
    unknown = [key for key, x in fields.items() if key not in _KNOWN_KEYS and x not in _EMPTY]
    if role == "assistant" and unknown:
        raise BadRow(
            f"an answer has the key {unknown[0]!r}, whose meaning is not known. To keep an answer "
            f'from being learnt, give it "weight": 0. If the key does not matter, add --columns '
            f"ignore={',ignore='.join(unknown)}"
        )
    unused += unknown
    return message, role != "assistant" or is_learnt(fields)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") == "text"


def read_tools(value: Any) -> list[Any] | None:
    return [_function(x, "a tool") for x in _listed(value or [], "tools")] or None


def as_trained(prompt: Any) -> list[Message]:
    """A prompt's messages, as training would give them to the template. Others stay as they are."""
    are_messages = isinstance(prompt, Sequence) and all(isinstance(x, Mapping) for x in prompt)
    if not prompt or not are_messages or not all("role" in x for x in prompt):
        raise InputError(
            'the prompt must be text, or a list like [{"role": "user", "content": "Hello"}]'
        )
    columns = Columns(reads_marks=False)
    return [
        {**x, **read_message(x, columns, [])[0]} if x["role"] in _ROLES else dict(x) for x in prompt
    ]


def is_bare(message: Message) -> bool:
    """Whether it has only a role and a content."""
    return len(message) == len(_USUAL_KEYS)
