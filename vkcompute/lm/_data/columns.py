"""Which column of a row holds what."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from .._errors import InputError


class _Layout(NamedTuple):
    """Each role has the names that its column may have."""

    needed: dict[str, str]
    optional: dict[str, str]


_CONTEXT = dict(system="system system_prompt", tools="tools functions")
_PROMPTS = "prompt instruction question query problem user input"
_PAIR = dict(chosen="chosen chosen_response", rejected="rejected rejected_response")
# The first that fits counts.
_LAYOUTS = [
    _Layout(dict(prompt=_PROMPTS) | _PAIR, dict(input="input context") | _CONTEXT),
    _Layout(dict(prompt="messages conversations") | _PAIR, _CONTEXT),
    _Layout(_PAIR, _CONTEXT),
    _Layout(dict(messages="messages"), _CONTEXT),
    _Layout(dict(prompt="prompt", completion="completion"), _CONTEXT),
    _Layout(dict(prompt="instruction", completion="output"), dict(input="input") | _CONTEXT),
    _Layout(dict(text="text"), {}),
    _Layout(dict(messages="conversations conversation chat dialog dialogue"), _CONTEXT),
    _Layout(
        dict(
            prompt=_PROMPTS,
            completion="completion output response answer solution assistant target",
        ),
        dict(input="input context", reasoning="reasoning reasoning_content") | _CONTEXT,
    ),
]
_ROLES = "prompt", "completion", *_PAIR, "input", "reasoning", "system", "tools", "messages", "text"


def normalized(name: object) -> str:
    return str(name).strip().lower()


class Columns:
    """`given` maps roles to names, and may be text like "prompt=question,completion=answer".

    The role "ignore" may occur several times. It names a column, or a key of the messages.
    """

    def __init__(
        self, given: str | Mapping[str, str] | None = None, reads_marks: bool = True
    ) -> None:
        self.reads_marks = reads_marks  # the keys that say what is not to be learnt
        if isinstance(given, Mapping):
            given = ",".join(f"{role}={name}" for role, name in given.items())
        self._names: dict[str, str] = {}
        self.ignored: set[str] = set()
        role = ""
        for item in str(given).split(",") if given else ():
            start, equals, name = map(normalized, item.partition("="))
            if equals:
                role = start
            elif role == "ignore":
                name = start
            if not name or role not in (*_ROLES, "ignore") or role in self._names:
                raise InputError(
                    f"--columns has {item!r}; it takes pairs such as prompt=question, with each of "
                    f"{', '.join(_ROLES)} at most once, or ignore=NAME"
                )
            if role == "ignore":
                self.ignored.add(name)
            else:
                self._names[role] = name
        self._layouts = [x for x in _LAYOUTS if self._names.keys() <= {*x.needed, *x.optional}]
        if not self._layouts:
            raise InputError(f"--columns has {' and '.join(self._names)}, which do not go together")
        self.expected = (
            "messages; prompt and completion; question and answer; text; or chosen and rejected"
        )
        self.advice = (
            ". To name other columns, add --columns prompt=NAME,completion=NAME, or chosen and "
            "rejected in the same way"
        )
        if self._names:
            is_pair = bool(self._names.keys() & _PAIR.keys())
            usual = next(x for x in self._layouts if ("chosen" in x.needed) == is_pair)
            needed = {role: role for role in usual.needed} | self._names
            self.expected, self.advice = " and ".join(needed.values()), ""
        self.layout = cache(self._layout)

    def _layout(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """For each role, the columns that may have it. Empty if no layout fits."""
        for needed, optional in self._layouts:
            free, found = {*names} - {*self._names.values()} - self.ignored, {}
            for role, usual in (needed | optional).items():
                if role in self._names:
                    matches = [self._names[role]] if self._names[role] in names else []
                else:
                    matches = [name for name in usual.split() if name in free]
                if role == "prompt" and len(matches) > 1 and "input" in matches:
                    matches.remove("input")  # It then adds to the other.
                free -= {*matches}
                if matches:
                    found[role] = matches
            if found.keys() >= {*needed, *self._names}:
                return found
        return {}
