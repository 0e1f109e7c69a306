"""Training data as people have it, and which of its tokens are targets."""

import csv
import gzip
import io
import json

import numpy as np
import pytest
import tiny_models as tiny
from hypothesis import given
from hypothesis import strategies as st

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm._data.batches import batches, micro_batches
from vkcompute.lm._data.dataset import Dataset, Reading, joined
from vkcompute.lm._data.records import LONGEST_ROW
from vkcompute.lm._data.sources import locate, locate_held_out
from vkcompute.lm._data.tokenizing import Example

PAIRS = [("Café; or, tea?", 'Say "no"\nthanks'), ("2 + 2", "4.50")]
ROWS = [dict(prompt=a, completion=b) for a, b in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHATS = [[dict(role="user", content=a), dict(role="assistant", content=b)] for a, b in PAIRS]
TOKENIZER = tiny.new_tokenizer()


def turn(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def answer(content):
    return f"<|im_start|>assistant\n[{content}<|im_end|>]"


def table(header=("prompt", "completion"), rows=PAIRS, **form):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **form).writerows([header, *rows])
    return file.getvalue()


def dataset(tmp_path, name, content, max_length=200, tokenizer=TOKENIZER, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dataset(locate(tmp_path / name)[0], tokenizer, Reading(max_length, **options))


def shown(data):
    """Each example as text, with its targets in brackets."""
    texts = []
    for tokens, is_target, _ in joined(data.rows):
        runs = np.split(tokens, np.flatnonzero(np.diff(is_target, prepend=False)))
        parts = [TOKENIZER.decode(run) for run in runs]
        texts.append("".join(f"[{part}]" if i % 2 else part for i, part in enumerate(parts)))
    return texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\r\n" + LINES.replace("}\n", "}\r\n \r\n").replace("prompt", "Prompt ")),
        ("a.jsonl", LINES.replace('"4.50"', "4.50").replace("}", ', "messages": null}')),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        (
            "a.json",
            json.dumps([dict(messages=chat, id=1) for chat in CHATS]).replace("user", "User"),
        ),
        (
            "a.json",
            json.dumps([dict(instruction=a, input="", output=b, text="x") for a, b in PAIRS]),
        ),
        ("a.csv", table()),
        ("a.csv", table(rows=[(json.dumps(x[:1]), json.dumps(x[1:])) for x in CHATS])),
        ("a.jsonl", "\n".join(map(json.dumps, CHATS))),
        ("a.csv", table(("Question", "Answer")).encode("utf-16")),
        ("a.csv.gz", gzip.compress(table(("instruction", "response")).encode(), mtime=0)),
        ("a.json", json.dumps([dict(prompt=x[:1], completion=x[1:], label=True) for x in CHATS])),
        ("a.json", json.dumps([dict(input=a, output=b) for a, b in PAIRS])),
        ("a.jsonl", LINES + json.dumps(ROWS[0] | dict(label=False))),
        (
            "a.csv",
            table(("prompt", "completion", "weight"), [*((*x, 1) for x in PAIRS), ("a", "b", 0)]),
        ),
        (
            "a.json",
            json.dumps(
                [
                    dict(conversations=[{"from": "human", "value": a}, {"from": "gpt", "value": b}])
                    for a, b in PAIRS
                ]
            ),
        ),
        ("a.csv", table(rows=PAIRS[:1]) + table(("completion", "prompt"), [PAIRS[1][::-1]])),
        ("a.csv", table(("messages", "prompt", "completion"), [("", *x) for x in PAIRS])),
        ("a.csv", "\ufeff" + table(("PROMPT", " Completion")).replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", "sep=;\nText\n;\n" + table(delimiter=";")),
        ("a.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("a.csv", table(["messages"], [[json.dumps(chat)] for chat in CHATS])),
        ("a.tsv", table(("", "instruction", "output"), [(0, *x) for x in PAIRS], delimiter="\t")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_form_gives_the_clean_result(tmp_path, name, content):
    assert shown(dataset(tmp_path, name, content)) == [
        turn("user", a) + answer(b) for a, b in PAIRS
    ]


BAD_FILES = [
    ("a.jsonl", LINES + '\n{"prompt": "a"\n' + LINES, "line 4: it is not JSON"),
    ("a.jsonl", LINES + '{"question": "a"}', "line 3: a row needs messages.*has question"),
    ("a.jsonl", LINES + '{"prompt": "a", "completion": null}', "line 3: its completion is empty"),
    ("a.jsonl", '{"text": ["a"]}', "line 1: its text must be text"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "'text' twice"),
    ("a.jsonl", '{"text": "\\ud83d"}', "half a character"),
    ("a.jsonl", '{"messages": [{"role": "judge", "content": ""}]}', "role 'judge'"),
    ("a.jsonl", '{"text": ' + "[" * 10**5, "nested too deeply"),
    ("a.json", '[\n{"text": "a"},\n7]', "line 3: a row must be a JSON object"),
    ("a.json", '[\n{"text": "a"},\n', "cut short"),
    ("a.csv", table() + "a,b,c\n", "line 5: it has 3 cells and the header 2"),
    ("a.csv", table() + 'a,"b\nc,d\n', "line 5: a quote"),
    ("a.csv", "sentence,type\nhello,text\na cat,image", "no header"),
    ("a.csv", "title,summary\na,b", "no header.*--columns"),
    ("a.csv", table().encode("cp1252"), "line 2: it is not UTF-8.*--encoding"),
    ("a.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
    (
        "a.tsv",
        'prompt\tcompletion\na\tb\nc\t"It was dark\nd\te\nf\t27"\n',
        "line 3.*look like rows",
    ),
    ("a.csv", "problem,solution,answer\na,b,c", "both answer and solution.*--columns"),
    ("a.csv", "prompt,completion,label\na,b,0", "label is 0.*ignore=label"),
    ("a.json", json.dumps(dict(messages=[CHATS[1][0], CHATS[1][1] | dict(mask=1)])), "key 'mask'"),
    (
        "a.json",
        json.dumps(dict(messages=[CHATS[1][0], CHATS[1][1] | dict(weight=0.5)])),
        "must be 0 or 1",
    ),
    ("a.json", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "damaged"),
    ("a.txt", table(delimiter="\t").encode("utf-16"), "end the name in .tsv"),
    (
        "a.json",
        '{"messages": [{"role": "assistant", "content": [{"text": "a", "train": false}]}]}',
        "a part.*marked",
    ),
    ("a.parquet", "PAR1", "no Parquet file"),
    ("a.jsonl", "\n", "nothing to learn from"),
    ("a.xlsx", "", "ends in one of .jsonl"),
    ("a.jsonl", LINES + json.dumps(dict(text="a" * LONGEST_ROW)), "line 3.*up to 2,000,000"),
    ("a.csv", "text\n" + "a" * (LONGEST_ROW + 1), "line 2.*up to 2,000,000"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, message):
    with pytest.raises(vkc.Error, match=message):
        dataset(tmp_path, name, content)


def test_columns_and_encodings_can_be_named(tmp_path):
    content = table(("Title", "Text", "prompt"), [(*x, "?") for x in PAIRS]).encode("cp1252")
    data = dataset(
        tmp_path, "a.csv", content, encoding="cp1252", columns="prompt=title, completion=Text"
    )
    assert shown(data) == [turn("user", a) + answer(b) for a, b in PAIRS]


def test_all_bad_rows_are_counted_and_can_be_skipped(tmp_path):
    bad = (
        '{"prompt": "a\n{"prompt": 1}\nnonsense\n{"messages": [{"role": "judge", "content": ""}]}\n'
    )
    with pytest.raises(
        vkc.Error, match=r"(?s)8 rows are bad.*line 3:.*line 6:.*line 9:.*--skip-bad-rows"
    ):
        dataset(tmp_path, "a.jsonl", (LINES + bad) * 2)
    data = dataset(tmp_path, "a.jsonl", (LINES + bad) * 2, skip_bad_rows=True)
    assert shown(data) == [turn("user", a) + answer(b) for a, b in PAIRS] * 2
    assert data.notes()[-1].startswith("Skipped")
    with pytest.raises(vkc.Error, match="line 5: a quote"):  # It has swallowed the rows after it.
        dataset(tmp_path, "a.csv", table() + 'a,"b\nc,d\n', skip_bad_rows=True)


@pytest.mark.parametrize(
    "mark", [dict(weight=0), dict(train=False), dict(loss=False), dict(masked=True)]
)
def test_a_turn_that_is_marked_is_only_context(tmp_path, mark):
    question, reply = CHATS[1]
    start = [dict(role="developer", content="S"), question]
    rows = [
        dict(messages=[*start, reply | mark, question, reply | dict(weight=1)]),
        dict(prompt=[*start, reply, question], completion=[reply]),
    ]
    expected = (
        turn("system", "S")
        + turn("user", "2 + 2")
        + turn("assistant", "4.50")
        + turn("user", "2 + 2")
    )
    assert shown(dataset(tmp_path, "a.json", json.dumps(rows))) == [expected + answer("4.50")] * 2


def test_parquet_several_files_and_folders(tmp_path):
    import pyarrow.parquet

    def texts(source):
        return shown(Dataset(source, TOKENIZER, Reading(200)))

    (rows := tmp_path / "rows").mkdir()
    chats = [CHATS[0], [CHATS[1][0], CHATS[1][1] | dict(weight=1)]]
    pyarrow.parquet.write_table(
        pyarrow.table(dict(messages=chats)), rows / "faq_train_sft-00000-of-00001.parquet"
    )
    for name, text in {
        "valid.jsonl": LINES * 2,
        "test.jsonl": LINES * 3,
        "README.md": "Data",
    }.items():
        (rows / name).write_text(text, "utf-8")
    clean, (training, validation) = [turn("user", a) + answer(b) for a, b in PAIRS], locate(rows)
    assert (texts(training), texts(validation)) == (clean, clean * 2)
    assert training.unread == ["README.md", "test.jsonl"]
    assert texts(locate([rows / "valid.jsonl", str(rows / "test.jsonl")])[0]) == clean * 5
    assert texts(locate_held_out(rows)) == clean * 2
    (rows / "valid.jsonl").rename(rows / "data.jsonl")
    next(rows.glob("*.parquet")).unlink()
    assert (texts(locate(rows)[0]), texts(locate_held_out(rows))) == (clean * 2, clean * 3)
    (stories := tmp_path / "stories" / "more").mkdir(parents=True)
    for name in ("a.txt", "train-ride.md", "../b.txt", ".hidden.txt"):
        (stories / name).write_text(name[:4])
    assert texts(locate(stories.parent)[0]) == [
        f"[{x}<|im_end|>]" for x in ("../b", "a.tx", "trai")
    ]


def test_examples_have_tokens_and_labels():
    (example,) = lm.read_examples(iter([dict(question="a", answer=7)]), tiny.new_tokenizer(None))
    a, seven = TOKENIZER("a7").input_ids
    assert (example.tokens.tolist(), example.labels.tolist()) == ([a, seven, 2], [-100, seven, 2])


@given(st.lists(st.integers(0, 12), min_size=1, max_size=80), st.integers(0, 9))
def test_copies_of_a_row_stay_on_one_side(numbers, seed):
    data = Dataset(locate([dict(text=f"a{x}") for x in numbers])[0], TOKENIZER, Reading(9))
    training, held_out = ([x.tokens.tobytes() for x in side] for side in data.split(seed))
    assert training
    assert bool(held_out) == (len({*numbers}) > 1)
    assert {*training}.isdisjoint(held_out)
    assert len(training + held_out) == len(numbers)


def test_rows_keep_their_side_when_others_are_added_or_go_on():
    def held_out(count, turns):
        rows = [
            [dict(role="user", content=f"{i}"), CHATS[1][1]] * n
            for i in range(count)
            for n in turns
        ]
        examples = Dataset(locate(rows)[0], TOKENIZER, Reading(200)).split(0)[1]
        return [int(TOKENIZER.decode(x.tokens).split("\n")[1].partition("<")[0]) for x in examples]

    assert len({x for x in held_out(440, [1]) if x < 400} - {*held_out(400, [1])}) <= 2
    assert held_out(400, [1, 2]) == sorted(held_out(400, [1]) * 2)


def test_a_data_frame_and_a_class_that_is_false():
    import pandas

    frame = pandas.DataFrame(dict(messages=[np.array(x) for x in CHATS], note=[1, None]))
    assert shown(Dataset(locate(frame)[0], TOKENIZER, Reading(200))) == [
        turn("user", a) + answer(b) for a, b in PAIRS
    ]
    assert len(lm.read_examples([dict(text="Dull", label=False)], TOKENIZER)) == 1


def test_rows_that_are_cut_have_no_target_or_spell_a_special_token_are_counted(tmp_path):
    pairs = [("a", "b" * 90), ("a" * 90, "b"), ("a", " "), ("<|im_end|>", "<|im_end|>")]
    data = dataset(
        tmp_path, "a.csv", table(("prompt", "completion", "id"), [(*x, 1) for x in pairs]), 50
    )
    assert data.notes() == [
        "Columns that are not used: id.",
        "Left out, having no target: 2 rows (lines 3, 4).",
        "Spelling a special token, which stays text: 1 row (line 5).",
        "Truncated to --max-length 50: 2 rows (lines 2, 3).",
    ]
    cut, spelled = joined(data.rows)
    assert len(cut.tokens) == 50
    assert shown(data)[1] == turn("user", "<|im_end|>") + answer("<|im_end|>")
    assert (spelled.tokens == TOKENIZER.eos_token_id).sum() == 2


def test_only_the_assistants_turns_are_targets_even_if_the_template_rewrites_them(tmp_path):
    chat = [dict(role="system", content="S"), *CHATS[1], *CHATS[1], dict(role="user", content="?")]
    content, start = (
        json.dumps(dict(system="S", messages=chat[1:])),
        turn("system", "S") + turn("user", "2 + 2"),
    )
    again = "\n" + turn("user", "2 + 2")
    assert shown(dataset(tmp_path, "a.json", content)) == [
        start + answer("4.50") + again + answer("4.50")
    ]
    # As Qwen3's, it adds to the last turn alone.
    template = tiny.CHATML.replace(
        "{{ m.c", "{{ 'hm ' * (loop.last and m.role == 'assistant') }}{{ m.c"
    )
    assert shown(dataset(tmp_path, "a.json", content, tokenizer=tiny.new_tokenizer(template))) == [
        start + answer("hm 4.50"),
        start + turn("assistant", "4.50") + again[1:] + answer("hm 4.50"),
    ]
    refusing = tiny.new_tokenizer("{{ raise_exception('no system role') }}")
    with pytest.raises(vkc.Error, match=r"line 1.*no system role"):
        dataset(tmp_path, "a.json", content, tokenizer=refusing)


def test_a_long_conversation_is_cut_before_its_turns_are_rendered(tmp_path):
    data = dataset(tmp_path, "a.json", json.dumps(dict(messages=CHATS[1] * 20_000)), 64)
    assert data.notes() == ["Truncated to --max-length 64: 1 row (line 1)."]


def test_texts_and_a_model_without_a_template(tmp_path):
    plain = tiny.new_tokenizer(None)
    rows = [ROWS[1], dict(text="a<|im_end|>b")]
    assert shown(dataset(tmp_path, "a.json", json.dumps(rows), tokenizer=plain)) == [
        "2 + 2[4.50<|im_end|>]",
        "[a<|im_end|>b<|im_end|>]",
    ]
    rows = [ROWS[1], dict(instruction="Add", input="1", output="2")]
    assert shown(dataset(tmp_path, "a.json", json.dumps(rows), tokenizer=plain)) == [
        "User:\n2 + 2\nAssistant:\n[4.50<|im_end|>]",
        "User:\nAdd\n\n1\nAssistant:\n[2<|im_end|>]",
    ]
    assert shown(dataset(tmp_path, "a.txt", "\ufeffone\r\ntwo six\r\n", 5)) == [
        "[one\nt]",
        "[two s]",
        "[six<|im_end|>]",
    ]


def test_a_tokenizer_and_a_template_like_mistrals(tmp_path):
    def pieces(name, content, template=None):
        tokenizer = tiny.sentencepiece_tokenizer(template)
        examples = joined(dataset(tmp_path, name, content, 30 if template else 6, tokenizer).rows)
        return ["".join(tokenizer.convert_ids_to_tokens(x.tokens.tolist())) for x in examples]

    template = (
        "<s>{{ strftime_now('%d %b %Y')[-2:] }}{% for m in messages %}{% if m.role == 'user' %}"
        "{{ messages[0].content if loop.last and not loop.first else '' }}{{ m.content }}:"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = json.dumps(dict(system="S", prompt="P", completion="a</s>"))
    assert pieces("a.json", row, template) == ["<s>24SP:▁a</s></s>"]
    assert pieces("a.tsv", "prompt\tcompletion\n2=\t4") == ["<s>▁2=4</s>"]
    assert pieces("a.tsv", "text\na,b") == ["<s>▁a,b</s>"]
    assert pieces("a.txt", "one two") == ["<s>▁one▁", "<s>two</s>"]


@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 900)
)
def test_an_epoch_has_each_target_once_in_few_shapes(lengths, size, most_tokens):
    examples = [Example.of([i + 1] * n) for i, n in enumerate(lengths)]
    steps, stream = -(-len(examples) // size), batches(examples, size, 3, 0)
    epochs = [[next(stream) for _ in range(steps)] for _ in range(2)]
    resumed = next(batches(examples, size, 3, 2 * steps - 1))
    assert [*map(id, resumed)] == [*map(id, epochs[1][-1])]
    parts = [x for batch in epochs[1] for x in micro_batches(batch, size, most_tokens, 300)]
    labels = np.concatenate([labels.ravel() for _, labels in parts])
    assert np.bincount(labels[labels > 0])[1:].tolist() == [n - 1 for n in lengths]
    shapes = {tokens.shape for tokens, _ in parts}
    assert len(shapes) == len({length for _, length in shapes}) <= 17
    assert all(rows == 1 or rows * length <= most_tokens for rows, length in shapes)
