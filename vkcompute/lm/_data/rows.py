"""What a record means: a chat, a completion or a text, in the form that templates take."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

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
_MARKS = dict.fromkeys(("weight", "train", "training", "loss", "step_loss_mask"), True) | dict(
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
    *_MARKS,
}
_KNOWN_KEYS |= {"name", "tool_call_id", "id", "timestamp", "model"}
_USUAL_KEYS, _USUAL_ROLES = {"role", "content"}, ("system", "user", "assistant")
_EMPTY: tuple[object, ...] = None, "", [], {}


class Row(NamedTuple):
    # A "completion" is a prompt and its answer, which also make sense without a chat template.
    kind: str  # that, "chat", "text", or "excluded" if it is marked as not to be learnt
    messages: list[Message]  # A text is the content of the only one.
    masked: frozenset[int] = frozenset()  # the indices of answers that are not learnt
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # that it was made from
    unused: tuple[str, ...] = ()


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | Mapping):
        raise BadRow(f"{what} must be a JSON object, in braces")
    fields = {normalized(name): x for name, x in value.items()}
    if len(fields) < len(value):
        names = [*map(normalized, value)]
        twice = next(x for x, other in zip(names, [*fields, None], strict=False) if x != other)
        raise BadRow(f"{what} has {twice!r} twice")
    return fields


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas has NaN for it.


def _text(value: Any, name: str) -> str:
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
        return _text(json.dumps(value, ensure_ascii=False), name)
    except TypeError as error:
        raise BadRow(f"its {name} cannot be written as JSON: {error}") from None


def _is_learnt(fields: Mapping[str, Any]) -> bool:
    is_learnt = True
    for key in sorted(fields.keys() & _MARKS.keys()):
        if not _is_null(fields[key]) and (value := normalized(fields[key])):
            if value not in _FLAGS:
                raise BadRow(
                    f"its {key} is {fields[key]!r}, and must be 0 or 1, or false or true. If that "
                    f"key means something else, add --columns ignore={key}"
                )
            is_learnt &= _FLAGS[value] == _MARKS[key]
    return is_learnt


def _parts(parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning of a content that is given as a list."""
    texts, thoughts = [], []
    for part in parts:
        fields = dict(text=part) if isinstance(part, str) else _fields(part, "a part of a message")
        kind = fields.get("type") or "text"
        if kind in ("text", "input_text", "output_text"):
            texts.append(_text(fields.get("text"), "part's text"))
        elif kind in _REASONING:
            thoughts.append(_text(fields.get(kind, fields.get("text")), "reasoning"))
        else:
            raise BadRow(f"a message has a part of type {kind!r}, and training takes only text")
    return "".join(texts), "".join(thoughts)


def _function(value: Any, what: str) -> dict[str, Any]:
    """A tool or a call of one, wrapped as transformers has it."""
    if not isinstance(value, Mapping):
        raise BadRow(f"{what} must be a JSON object, in braces")
    whole = dict(value) if "function" in value else dict(type="function", function=value)
    if not isinstance(whole["function"], Mapping) or not isinstance(
        whole["function"].get("name"), str
    ):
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


def _message(value: Any, ignored: set[str], unused: list[str]) -> tuple[Message, bool]:
    """Also whether it is learnt. Keys that have no use are added to `unused`."""
    if (
        type(value) is dict
        and value.keys() == _USUAL_KEYS
        and value["role"] in _USUAL_ROLES
        and type(value["content"]) is str
    ):
        _text(value["content"], "content")
        return value, True  # Most are like this, and a file may have millions.
    fields = _fields(value, "a message")
    for key in ignored:
        fields.pop(key, None)
    speaker, content = (
        fields.get("role") or fields.get("from"),
        fields.get("content", fields.get("value")),
    )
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
    message: Message = dict(role=role, content="" if content is None else _text(content, "content"))
    if reasoning:
        message["reasoning_content"] = message["thinking"] = _text(reasoning, "reasoning")
    if calls:
        message["tool_calls"] = [*map(_tool_call, _listed(calls, "tool calls"))]
    if role == "tool":
        message |= {
            key: _text(fields[key], key) for key in ("name", "tool_call_id") if fields.get(key)
        }
    unknown = [key for key, x in fields.items() if key not in _KNOWN_KEYS and x not in _EMPTY]
    if role == "assistant" and unknown:
        raise BadRow(
            f"an answer has the key {unknown[0]!r}, whose meaning is not known. To keep an answer "
            f'from being learnt, give it "weight": 0. If the key does not matter, add --columns '
            f"ignore={',ignore='.join(unknown)}"
        )
    unused += unknown
    return message, role != "assistant" or _is_learnt(fields)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") == "text"


def _is_rejected(fields: Mapping[str, Any], is_text: bool) -> bool:
    """Unpaired preference data marks its bad answers with a label. Others hold a class there."""
    label = normalized(fields.get("label"))
    if label == "0" and not is_text:
        raise BadRow(
            "its label is 0, which may be a class or mark a bad answer. Write false for a bad "
            "answer, or add --columns ignore=label"
        )
    return label == "false"


def _layout(fields: Mapping[str, Any], columns: Columns) -> dict[str, str]:
    # A table that was made from rows of several layouts has nulls or blanks for what a row lacks.
    names = tuple(
        name for name, x in fields.items() if not (_is_null(x) or (name == "messages" and x == ""))
    )
    if not (layout := columns.layout(names)):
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
    fields = _fields(dict(messages=value) if isinstance(value, list) else value, "a row")
    for name in columns.ignored:
        fields.pop(name, None)
    layout = _layout(fields, columns)
    used = tuple(layout.values())
    others = {name: x for name, x in fields.items() if name not in used and not _is_null(x)}
    if others and (not _is_learnt(others) or _is_rejected(others, "text" in layout)):
        return Row("excluded", [])
    unused = [
        x for x in others if x not in _MARKS and (x, normalized(others[x])) != ("label", "true")
    ]
    given = {role: fields[name] for role, name in layout.items()}
    if "text" in given:
        messages = [dict(content=_text(given["text"], layout["text"]))]
        return Row("text", messages, columns=used, unused=tuple(unused))
    context, turns = _turns(given, layout)
    read = [_message(x, columns.ignored, unused) for x in (*context, *turns)]
    messages = [message for message, _ in read]
    if (system := _text(given.get("system", ""), "system")).strip():
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, dict(role="system", content=system))
        elif messages[0]["content"] != system:
            raise BadRow("it has one system message in a column, and another in messages")
    added = len(messages) - len(read)
    masked = (
        i + added for i, (_, is_learnt) in enumerate(read) if i < len(context) or not is_learnt
    )
    tools = [_function(x, "a tool") for x in _listed(given.get("tools") or [], "tools")]
    is_plain = (
        layout.get("prompt", "instruction") != "instruction"
        and not (isinstance(given["prompt"], list) or isinstance(given["completion"], list))
        and not (added or tools or given.get("reasoning"))
    )
    kind = "completion" if is_plain else "chat"
    return Row(kind, messages, frozenset(masked), tools or None, used, tuple(unused))


def _turns(given: Mapping[str, Any], layout: Mapping[str, str]) -> tuple[list[Any], list[Any]]:
    """The messages that are only context, and those whose answers are learnt."""
    if "messages" in given:
        if not isinstance(messages := parsed(given["messages"], "messages"), list):
            raise BadRow("its messages must be a list")
        return [], messages
    prompt, completion = given["prompt"], given["completion"]
    if not isinstance(prompt, list):
        texts = (_text(given[role], layout[role]) for role in ("prompt", "input") if role in given)
        prompt = [dict(role="user", content="\n\n".join(x for x in texts if x.strip()))]
    if not isinstance(completion, list):
        content = _text(completion, layout["completion"])
        completion = [dict(role="assistant", content=content, reasoning=given.get("reasoning"))]
    return prompt, completion
