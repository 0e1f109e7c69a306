"""What is learnt is what was given, after the tokens that generation uses, up to where it stops."""

from functools import cache

import numpy as np
import pytest
import tiny_models as tiny
import tiny_tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm._data.dataset import marked
from vkcompute.lm._generation import Generator


def each(body, opening="<|im_start|>assistant\n", start=""):
    prompt = "{{ " + repr(opening) + " if add_generation_prompt }}"
    return start + "{% for m in messages %}" + body + "{% endfor %}" + prompt


def chatml(content, end="<|im_end|>{{ '\n' }}", **options):
    return each(f"<|im_start|>{{{{ m.role }}}}\n{content}{end}", **options)


AFTER_REASONING = "{{ m.content.split('</think>')[-1] }}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = chatml("{{ m.content }}" + CALLS, start="{{ tools | tojson if tools }}")
# Each has a habit of published ones.
TEMPLATES = {
    "ChatML": tiny.CHATML,
    "trims": chatml("{{ m.content | trim }}", start="<s>"),
    "drops reasoning": chatml(AFTER_REASONING),
    "opens reasoning": chatml(AFTER_REASONING, opening="<|im_start|>assistant\n<think>\n"),
    "keeps the last reasoning": chatml(
        "{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content or "
        "m.content.rpartition('</think>')[0].replace('<think>', '') | trim }}\n</think>\n\n"
        "{% endif %}{{ m.content.split('</think>')[-1].lstrip('\n') }}"
    ),
    "always writes reasoning": chatml(
        "{{ '<think>\n\n</think>\n\n' if m.role == 'assistant' }}{{ m.content }}",
        opening="<|im_start|>assistant\n<think>\n",
    ),
    "ends twice": chatml("{{ m.content }}") + "{{ '</s>' if not add_generation_prompt }}",
    "has no end": each("### {{ m.role }}:\n{{ m.content }}{{ '\n\n' }}", "### assistant:\n"),
    "ends after a space": each(
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant' "
        "else ' ' + m.content + ' </s>' }}",
        "",
        "<s>",
    ),
    "moves the system message": each(
        "{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last and messages[0].role "
        "== 'system' }}{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% endif %}",
        "",
        "<s>",
    ),
    "opens with a blank line": each(
        "<|im_start|>{{ m.role }}\n\n{{ m.content }}<|im_end|>", "<|im_start|>assistant\n\n"
    ),
    "numbers the turns": chatml("{{ loop.index if m.role == 'user' }}{{ m.content }}"),
}
TEXTS = (
    st.lists(
        st.sampled_from(["the", " ", "    ", "\n", "class", "日", "7", ".", "🙂"]),
        min_size=1,
        max_size=5,
    )
    .map("".join)
    .filter(str.strip)
)
TURNS = st.tuples(TEXTS, TEXTS, st.sampled_from(["none", "none", "inline", "field", "masked"]))


@cache
def tokenizer_with(kind, template):
    return tiny_tokenizers.new(kind, template)


def learnt(examples):
    """Each run of targets, with all the tokens before it."""
    for example in examples:
        edges = np.flatnonzero(np.diff(example.labels != -100, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            yield example.tokens[:start].tolist(), example.tokens[start:stop].tolist()


def user(content):
    return dict(role="user", content=content)


def assistant(content, **more):
    return dict(role="assistant", content=content, **more)


def shown(rows, tokenizer, **options):
    return [marked(x, tokenizer) for x in lm.read_examples(rows, tokenizer, **options)]


@pytest.fixture(scope="module")
def any_model(tmp_path_factory):
    return lm.load(
        tiny.save(tmp_path_factory.mktemp("model"), eos_token_id=1, max_position_embeddings=4096),
        "cpu",
    )[0]


def scripted(model, tokenizer, prompt, tokens, **options):
    """The prompt's tokens in `generate`, and its text and last token if the model writes these."""
    prompts, left = [], ([x] for x in [*tokens, 99])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generator, "_tokens", lambda _, given, count: prompts.extend(given) or left)
        text = lm.generate(model, tokenizer, prompt, **options)
    return prompts[0], text, [*left] == [[99]]


@pytest.mark.parametrize("habit", TEMPLATES)
@settings(max_examples=25)
@given(
    st.sampled_from(["smollm", "llama3", "sentencepiece", "legacy sentencepiece"]),
    st.booleans(),
    st.lists(TURNS, min_size=1, max_size=3),
    st.sampled_from([1, 1, 5]),
)
def test_each_answer_is_learnt_as_generation_would_give_it(
    any_model, habit, kind, has_system, turns, repeats
):
    tokenizer, expected = tokenizer_with(kind, TEMPLATES[habit]), []
    messages = [dict(role="system", content="Be brief.")] if has_system else []
    for question, answer, form in [*turns * repeats, ("Last?", "Yes", "none")]:
        messages.append(user(question))
        if form != "masked":
            expected.append(([*messages], answer.strip(), form != "none"))
        more = dict(field=dict(reasoning_content="hm", thinking="hm"), masked=dict(weight=0)).get(
            form, {}
        )
        messages.append(
            assistant(f"<think>\nhm\n</think>\n\n{answer}" if form == "inline" else answer, **more)
        )
    runs = [*learnt(lm.read_examples([dict(messages=messages)], tokenizer, max_length=4096))]
    for (before, targets), (earlier, answer, reasons) in zip(runs, expected, strict=True):
        prompt, text, stops_at_the_last = scripted(any_model, tokenizer, earlier, targets)
        assert (
            before
            == prompt
            == tokenizer.apply_chat_template(earlier, add_generation_prompt=True)["input_ids"]
        )
        assert stops_at_the_last
        reasoning, _, rest = text.rpartition("</think>")
        assert (reasoning.replace("<think>", "").strip(), rest.strip()) == (
            "hm" if reasons else "",
            answer,
        )
        whole = tokenizer.decode(before + targets).rpartition("assistant")[2]
        assert "[INST]" in whole or whole.count("<think>") == whole.count("</think>") <= 1


@pytest.mark.parametrize(
    ("habit", "answer", "expected"),
    [
        (
            "drops reasoning",
            "<think>\n3+4\n</think>\n\n7",
            "\n«<think>\n3+4\n</think>\n\n7<|im_end|>»",
        ),
        (
            "opens reasoning",
            "<think>\n3+4\n</think>\n\n7",
            "\n<think>\n«3+4\n</think>\n\n7<|im_end|>»",
        ),
        ("opens reasoning", "7", "\n<think>\n«\n</think>\n\n7<|im_end|>»"),
        ("ends twice", "7", "\n«7<|im_end|>»"),
        ("has no end", "Yes", ":\n«Yes</s>»"),
        ("ChatML", "    return 1", "\n«    return 1<|im_end|>»"),
    ],
)
def test_known_answers(habit, answer, expected):
    (text,) = shown(
        [dict(prompt="a", completion=answer)], tokenizer_with("smollm", TEMPLATES[habit])
    )
    assert text.endswith(f"assistant{expected}")


def test_an_end_that_the_tokenizer_appends_is_not_in_a_prompt(any_model):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_tokenizers.new("sentencepiece", None)
    ends = TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = ends
    rows = [dict(prompt="a", completion="b"), dict(text="c")]
    completion, text = (
        tokenizer.convert_ids_to_tokens(x.tokens.tolist())
        for x in lm.read_examples(rows, tokenizer)
    )
    assert ("".join(completion), "".join(text)) == ("<s>▁ab</s>", "<s>▁c</s>")
    ((before, targets),) = learnt(lm.read_examples(rows[:1], tokenizer))
    assert scripted(any_model, tokenizer, "a", targets) == (before, "b", True)


def test_what_a_template_leaves_out_is_reported(caplog):
    template = chatml("{{ m.content | trim if m.role in ('user', 'assistant') }}")
    messages = [
        dict(role="system", content="Be kind"),
        user("a"),
        dict(role="tool", content="sunny"),
        assistant(" b"),
    ]
    lm.read_examples(
        [dict(messages=messages, tools=[dict(name="weather")])], tiny.new_tokenizer(template)
    )
    for words in ("a system message that", "a tool's result that", "tools that", "blanks around"):
        assert words in caplog.text


CALL = dict(name="add", arguments=dict(a=1.5, b="<|im_end|>"))
TOOL = dict(name="add", parameters={})


@pytest.mark.parametrize(
    "row",
    [
        dict(
            tools=[dict(type="function", function=TOOL)],
            messages=[
                user("Sum?"),
                assistant(
                    None, tool_calls=[dict(type="function", id="1", function=CALL)], refusal=None
                ),
                dict(role="tool", tool_call_id="1", content=dict(sum=3)),
                assistant("3"),
            ],
        ),
        dict(
            functions=[TOOL],
            messages=[
                user([dict(type="text", text="Sum"), dict(type="text", text="?")]),
                assistant("", function_call=CALL | dict(arguments='{"a":1.5,"b":"<|im_end|>"}')),
                dict(role="function", name="add", content='{"sum": 3}'),
                assistant([dict(type="text", text="3")]),
            ],
        ),
        dict(
            tools='[{"name": "add", "parameters": {}}]',
            conversations=[
                {"from": "human", "value": "Sum?"},
                {
                    "from": "function_call",
                    "value": '{"name": "add", "arguments": {"a": 1.5, "b": "<|im_end|>"}}',
                },
                {"from": "observation", "value": '{"sum": 3}'},
                {"from": "gpt", "value": 3},
            ],
        ),
    ],
    ids=["OpenAI", "functions", "ShareGPT"],
)
def test_tool_calls_are_learnt_and_their_results_are_not(any_model, row):
    call = '{"name": "add", "arguments": {"a": 1.5, "b": "<|im_end|>"}}'
    tokenizer = tiny.new_tokenizer(TOOLS)
    assert shown([row], tokenizer) == [
        '[{"type": "function", "function": {"name": "add", "parameters": {}}}]'
        f"<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n«<call>{call}</call><|im_end|>»\n"
        '<|im_start|>tool\n{"sum": 3}<|im_end|>\n<|im_start|>assistant\n«3<|im_end|>»'
    ]
    assert (lm.read_examples([row], tokenizer)[0].tokens == tokenizer.eos_token_id).sum() == 4
    if "messages" in row:
        tools, (_, (before, targets)) = (
            row.get("tools", [TOOL]),
            learnt(lm.read_examples([row], tokenizer)),
        )
        assert (
            scripted(any_model, tokenizer, row["messages"][:-1], targets, tools=tools)[0] == before
        )
    assert f"«<tool_call>{call}</tool_call><|im_end|>»" in shown([row], tiny.new_tokenizer(None))[0]
    with pytest.raises(vkc.Error, match=r"row 1.*does not write tool calls.*--chat-template"):
        shown([row], tiny.new_tokenizer())


def test_a_template_that_writes_only_the_first_call_is_refused():
    tokenizer = tiny.new_tokenizer(TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
    with pytest.raises(vkc.Error, match="not all of these"):
        shown([[user("a"), assistant("", tool_calls=[CALL, CALL])]], tokenizer)


def test_a_conversation_costs_as_much_as_its_turns(monkeypatch):
    def rendered(turns):
        counts.clear()
        (example,) = lm.read_examples(
            [[user("a"), assistant("b")] * turns], tokenizer, max_length=10**5
        )
        assert (example.labels != -100).sum() == 2 * turns
        return sum(counts)

    tokenizer, counts = tiny.new_tokenizer(), []
    real = type(tokenizer).apply_chat_template
    monkeypatch.setattr(
        type(tokenizer),
        "apply_chat_template",
        lambda self, x, *a, **k: counts.append(len(x)) or real(self, x, *a, **k),
    )
    assert rendered(400) < 4.2 * rendered(100)
