"""Chat templates: the text that prompts each answer, and the text that is the answer."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError

from .._errors import InputError
from .._files import Location, decoded
from .messages import Message, is_bare
from .records import BadRow
from .rows import Row

# For models that have none of their own.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}Tools:\n{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
THINK, END_THINK = "<think>", "</think>"
# Llama 3.2's template writes the date. In training it gets its own default for that, so that a run
# can resume on another day.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro +%}"
_EMPTY_REASONING = re.compile(r"<think>\s*(</think>\s*)?")
_OPENING = 8  # characters at the end of a prompt, which are the template's own
_MOST_MESSAGES = 12  # that are rendered for each answer of a long conversation
_QUESTION, _ANSWER = dict(role="user", content="?"), dict(role="assistant", content="Zebra")
_CALL = dict(type="function", id="a1b2c3d4e", function=dict(name="zebra", arguments=dict(a=1)))
# Remarks on a row.
COMPLETED = "With an answer that the template would cut short or leave open, learnt whole"
_TRIMMED = "With blanks around an answer, which the template removes"
_LEFT_OUT = dict(system="a system message", user="a user's message", tool="a tool's result")


class Turn(NamedTuple):
    prompt: str  # what it adds to the text so far
    answer: str


class ChatTemplate:
    """A tokenizer's, or else the plain one."""

    def __init__(self, tokenizer: Any, for_training: bool = False) -> None:
        self._tokenizer, self._prelude = tokenizer, _FIXED_DATE if for_training else ""
        self._leads: dict[object, str | None] = {}
        added = (str(token) for token in tokenizer.added_tokens_decoder.values())
        self._added = any_of([x for x in added if x.strip() and x not in (THINK, END_THINK)])

    def source(self, tools: list[Any] | None = None) -> str:
        has_own = self._tokenizer.chat_template
        return str(self._tokenizer.get_chat_template(None, tools)) if has_own else PLAIN_TEMPLATE

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, prompts: bool = True
    ) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools,
                    chat_template=self._prelude + self.source(tools),
                    add_generation_prompt=prompts,
                    tokenize=False,
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the model's chat template refuses it: {error}") from error

    @cached_property
    def after_answer(self) -> str:
        try:
            return self.render([_QUESTION, _ANSWER], prompts=False).partition(_ANSWER["content"])[2]
        except BadRow:  # The rows will be told why.
            return ""

    @cached_property
    def ending(self) -> str:
        """What follows an answer, up to the first token that is no text. Empty if there is none."""
        match = self._added.search(self.after_answer)
        return self.after_answer[: match.end()] if match else ""

    @cached_property
    def end_tokens(self) -> list[str]:
        """Those that end a turn, the usual one first."""
        ends = [*self._added.findall(self.ending), self._tokenizer.eos_token]
        try:  # Some templates end a tool call with a token of its own.
            call = _ANSWER | dict(content="", tool_calls=[_CALL])
            after = self.render([_QUESTION, call], prompts=False).rpartition("zebra")
        except BadRow:
            after = "", "", ""
        if after[1] and not any(end and end in after[2] for end in ends) and self.ending:
            ends += self._added.findall(after[2])[-1:]
        return [*dict.fromkeys(filter(None, ends))]

    @cached_property
    def _end(self) -> re.Pattern[str]:
        return any_of(self.end_tokens)

    def threads(self, row: Row, remarks: set[str]) -> Iterator[list[Turn]]:
        """Texts in which each answer follows exactly what would prompt it.

        That is one text, unless the template rewrites earlier turns, as Qwen3's does.
        """
        if row.messages and _is_answer(row.messages[0]) and 0 not in row.masked:
            remarks.add("Starting with an answer, which has no prompt and so is not learnt")
        done = 0
        # To render all that precedes each answer would cost the square of the turns. So the oldest
        # are left out, and the last prompt of each text shows whether that made a difference.
        for thread, last in self._threads(row, 0, _MOST_MESSAGES, remarks):
            if last > _MOST_MESSAGES and len(thread) > 1:
                text = "".join(part for turn in thread for part in turn)
                prompt = text[: -len(thread[-1].answer)]
                if prompt != self.render(row.messages[:last], row.tools):
                    yield from (x for x, _ in self._threads(row, done, inf, remarks))
                    return
            yield thread
            done = last + 1

    def _threads(
        self, row: Row, first: int, most_messages: float, remarks: set[str]
    ) -> Iterator[tuple[list[Turn], int]]:
        """Each with the index of its last answer. `first` is the first that may be one."""
        messages, tools = row.messages, row.tools
        thread, last, text = list[Turn](), first - 1, ""  # The text is that of `context`.
        context = messages[:first]
        for index, message in enumerate(messages[first:], first):
            if index and index not in row.masked and _is_answer(message):
                prompt = self.render(context, tools)
                if thread and not prompt.startswith(text):
                    yield thread, last
                    thread, text = [], ""
                    if len(context) < index:
                        prompt = self.render(context := messages[:index], tools)
                remarks.update(
                    _left_out(
                        messages[last + 1 : index], None if text else tools, prompt[len(text) :]
                    )
                )
                answer = self._answer(context, tools, prompt, message, remarks)
                thread.append(Turn(prompt[len(text) :], answer))
                if len(context) >= most_messages:
                    system = [x for x in context[:1] if x["role"] == "system"]
                    context = system + [x for x in context if x["role"] == "user"][-1:]
                    prompt = self.render(context, tools)
                last, text = index, prompt + answer
            context.append(message)
        if thread:
            yield thread, last

    def _answer(
        self, context: list[Message], tools: Any, prompt: str, message: Message, remarks: set[str]
    ) -> str:
        """All that the message holds, as the model is to write it after the prompt, and its end."""
        if not self.end_tokens:
            raise BadRow("neither the chat template nor the tokenizer has a token to end an answer")
        content = message["content"]
        if is_bare(message) and content == content.strip() and END_THINK not in content:
            if (lead := self._lead(context, tools, prompt)) is not None:
                return str(lead + content + self.ending)
        else:
            written = self._written(context, tools, prompt, message)
            has_two_reasonings = written.count(END_THINK) > max(1, content.count(END_THINK))
            if written and _has_all(written, message) and not has_two_reasonings:
                if content not in written and content.strip() and END_THINK not in content:
                    remarks.add(_TRIMMED)
                return written
        remarks.add(COMPLETED)
        if "tool_calls" in message:
            return _spelled_out(message, prompt) + self._calls(context, tools, prompt, message)
        lead = self._lead(context, tools, prompt) or ""
        lead = "" if END_THINK in lead else lead
        return lead + _spelled_out(message, prompt) + (self.ending or self.end_tokens[0])

    def _lead(self, context: list[Message], tools: Any, prompt: str) -> str | None:
        """What the template writes between the prompt and a plain answer. None if it fails to."""
        # Rendering takes most of the time, and rows in one situation have one lead.
        system = context[0]["content"] if context[0]["role"] == "system" else None
        situation = system, bool(tools), len(context), context[-1]["role"], prompt[-_OPENING:]
        if situation not in self._leads:
            written = self._written(context, tools, prompt, _ANSWER)
            lead, found, _ = written.partition(_ANSWER["content"])
            self._leads[situation] = lead if found else None
        return self._leads[situation]

    def _calls(self, context: list[Message], tools: Any, prompt: str, message: Message) -> str:
        """Its tool calls alone, and their end."""
        calls = dict(role="assistant", content="", tool_calls=message["tool_calls"])
        start, think, _ = prompt.rpartition(THINK)
        stem = start if think and _EMPTY_REASONING.fullmatch(prompt, len(start)) else prompt
        if not _has_all(written := self._written(context, tools, stem, calls), calls):
            raise BadRow(
                "the model's chat template does not write tool calls, or not all of these; give "
                "one that does, with --chat-template"
            )
        before, end, after = written.partition(END_THINK)
        return after.lstrip() if end and before.strip() in ("", THINK) else written

    def _written(self, context: list[Message], tools: Any, prompt: str, message: Message) -> str:
        """What the template adds to the prompt for it, up to an end token. Empty if it fails to."""
        whole = self.render([*context, message], tools, prompts=False)
        if not whole.startswith(prompt) and len(context) > 1:
            # Mistral's template drops the system message once there is an answer.
            alone = self.render([_QUESTION])
            if prompt.endswith(alone.rpartition("?")[2]):
                prompt, whole = alone, self.render([_QUESTION, message], prompts=False)
        if not whole.startswith(prompt):
            return ""
        if not self.ending:  # Then only calls need the template's help.
            return (
                whole[len(prompt) :].rstrip() + self.end_tokens[0]
                if "tool_calls" in message
                else ""
            )
        end = self._end.search(whole, len(prompt))
        return whole[len(prompt) : end.end()] if end else ""


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(_parts(message))


def _parts(message: Message) -> list[str]:
    """What must be in its text, however a template arranges it."""
    content = message["content"]
    parts = (
        content.replace(THINK, END_THINK).split(END_THINK) if END_THINK in content else [content]
    )
    if not is_bare(message):
        parts.append(message.get("reasoning_content", ""))
        parts += [call["function"]["name"] for call in message.get("tool_calls", ())]
    return [*filter(None, map(str.strip, parts))]


def _has_all(text: str, message: Message) -> bool:
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    return all(text.count(part) >= max(1, names[part]) for part in _parts(message))


def _spelled_out(message: Message, prompt: str) -> str:
    """Its reasoning and content. The prompt may have opened the reasoning already."""
    text: str = message["content"]
    if reasoning := message.get("reasoning_content"):
        text = f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{text}"
    if not prompt.rstrip().endswith(THINK):
        return text
    if END_THINK not in text:
        return f"\n{END_THINK}\n\n{text}"
    return text.lstrip().removeprefix(THINK).removeprefix(prompt.rpartition(THINK)[2])


def _left_out(messages: Sequence[Message], tools: list[Any] | None, text: str) -> Iterator[str]:
    """Remarks on what the template has not written into the text."""
    for message in messages:
        for part in _parts(message):
            if part not in text and json.dumps(part, ensure_ascii=False)[1:-1] not in text:
                what = _LEFT_OUT.get(message["role"], "part of an unlearnt answer")
                yield f"With {what} that the template leaves out"
    if any(tool["function"]["name"] not in text for tool in tools or ()):
        yield "With tools that the template leaves out"


def read_template(path: Location, tokenizer: Any) -> str:
    """The chat template in a user's file, once it has rendered a message."""
    if not os.path.isfile(path := Path(path).expanduser()):
        raise InputError(f"--chat-template must be a file, and {str(path)[:80]!r} is none")
    template = decoded(path.read_bytes(), path)
    if "messages" not in template or path.suffix.lower() == ".json":
        raise InputError(
            f"{path} is no chat template; that is Jinja text alone, which uses `messages`"
        )
    try:
        tokenizer.apply_chat_template([_QUESTION], chat_template=template, tokenize=False)
    except TemplateError as error:
        line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise InputError(f"{path}{line}: {error}") from error
    return template
