import gzip
import json
import random

import msgspec
import pytest

from latbench.datasets import source
from latbench.datasets.conversations import RowConverter
from latbench.datasets.prompts import read_prompts
from latbench.datasets.rows import Row, Skipped, Turn
from latbench.errors import BadInput

CSV = 'id,prompt,output_tokens\n1,"Hello, café",12\n2,"Say ""hi""\nto me",1200\n3,What is up?,\n'
RECORDS = [
    {"prompt": "Hello, café", "output_tokens": 12},
    {"prompt": 'Say "hi"\nto me', "output_tokens": 1200},
    {"prompt": "What is up?"},
]
TOOL = {"name": "f", "parameters": {"properties": {"z": {}, "a": {}}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "auto"}}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def sharegpt(*turns):
    return {"id": "x", "conversations": [{"from": role, "value": value} for role, value in turns]}


def batch(url, **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "theirs", **body}}


def in_file_order(prompts):
    return sorted(prompts.rows, key=lambda row: row.line)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", seed=0, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(str(tmp_path / name), seed, **options)

    return read


def test_a_csv_file_gives_its_prompts_lengths_and_lines(read):
    prompts = read(CSV)
    assert in_file_order(prompts) == [
        Row([user("Hello, café")], 12, line=2),
        Row([user('Say "hi"\nto me')], 1200, line=3),
        Row([user("What is up?")], None, line=5),
    ]
    assert (prompts.format, prompts.total, prompts.skipped, prompts.notes) == ("CSV", 3, [], [])


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
        "old-mac": CSV.replace("\n", "\r"),
        "gzip": gzip.compress(CSV.encode()),
        "title.csv": "Prompt\n\n" + CSV.replace("\n3", "\n,,\n\n3"),
        "pandas": CSV.replace("id,", ",").replace("12\n", "12.0\n").replace("1200", "1.200e+03"),
        "german": 'sep=;\nPROMPT ;Output Tokens;\nHello, café;12\n"Say ""hi""\nto me";1.200\nWhat is up?',
        "jsonl": jsonl(*RECORDS).replace("\n", "\n\n").replace('up?"', 'up?", "output_tokens": NaN'),
        "array": json.dumps(RECORDS),
        "indented": json.dumps(RECORDS, indent=2, sort_keys=True),
        "from-jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    }.items(),
    ids=lambda value: value[:12],
)
def test_the_rows_and_digest_do_not_depend_on_how_the_file_was_saved(read, name, content):
    saved, clean = read(content, name), read(CSV)
    assert (saved.digest, saved.total) == (clean.digest, 3)
    assert [row.messages for row in saved.rows] == [row.messages for row in clean.rows]


def test_the_digest_follows_the_content(read):
    assert len({read(content).digest for content in (CSV, CSV.replace("12\n", "13\n"), CSV.replace("up", "in"))}) == 3


@pytest.mark.parametrize("first", ["[INST] Hi [/INST]", "{name}, hello", "Hello, question, anyone?", '"Quoted" start'])
def test_plain_text_is_one_prompt_a_line(read, first):
    prompts = read(f"{first}\n\ntext\nlast")
    assert [row.messages for row in in_file_order(prompts)] == [[user(first)], [user("text")], [user("last")]]
    assert prompts.format == "text"


def test_a_lone_column_may_hold_commas(read):
    assert read("prompt\nOne, two; three\n").rows[0].messages == [user("One, two; three")]


def test_an_instruction_is_joined_to_its_input_and_unused_fields_are_named(read):
    prompts = read(jsonl({"system": "Be brief", "instruction": "Add", "input": "1+1", "output": "It is 2.", "tag": 1}))
    assert prompts.rows == [Row([{"role": "system", "content": "Be brief"}, user("Add\n\n1+1")], 2, line=1)]
    assert "4 bytes a token" in prompts.notes[0]
    assert prompts.notes[1] == "These fields are not used: 'tag'."


def test_sharegpt_starts_at_the_first_user_turn_and_keeps_the_later_ones(read):
    turns = [("system", "s"), ("human", "a"), ("gpt", "x" * 40), ("human", "b"), ("gpt", "中文"), ("human", "c")]
    prompts = read(json.dumps([sharegpt(*turns)]))
    first = [{"role": "system", "content": "s"}, user("a")]
    assert (prompts.format, prompts.rows) == ("ShareGPT", [Row(first, 10, [Turn("b", 2), Turn("c")], line=1)])


def test_messages_are_one_request_unless_conversations_are_wanted(read):
    history = [user([IMAGE]), assistant("1234"), user("b")]
    content = jsonl(
        {"messages": [*history, assistant("12345") | {"weight": 1}], "tools": [TOOL]}, {"messages": history}
    )
    request = Row(history, line=2)
    assert in_file_order(read(content)) == [Row(history, 2, body={"tools": [TOOL]}, line=1), request]
    played = Row(history[:1], 1, [Turn("b", 2)], {"tools": [TOOL]}, 1)
    assert in_file_order(read(content, conversations=True)) == [played, request]


def test_a_batch_line_keeps_its_request_but_not_what_latbench_sets(read):
    owned = {"stream": True, "stream_options": {}, "n": 2, "max_completion_tokens": 9, "max_tokens": None}
    chat = batch("/v1/chat/completions", messages=[user("a")], temperature=0, tools=[TOOL], **owned)
    prompts = read(jsonl(chat, batch("/v1/completions", prompt=["b"], max_tokens=5, stop=["."])))
    assert in_file_order(prompts) == [
        Row([user("a")], 9, body={"temperature": 0, "tools": [TOOL]}, line=1),
        Row([user("b")], 5, body={"stop": ["."]}, line=2),
    ]
    assert list(in_file_order(prompts)[0].body["tools"][0]["parameters"]["properties"]) == ["z", "a"]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(prompts.rows), type=list[Row]) == prompts.rows


def test_a_responses_request_becomes_a_chat_request(read):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": IMAGE["image_url"]["url"]}]
    call = {"name": "f", "arguments": "{}"}
    items = [user(parts), {"type": "function_call", "call_id": "c", **call}]
    items.append({"type": "function_call_output", "call_id": "c", "output": "4"})
    rest = {"tools": [{"type": "function", **TOOL}], "text": {"format": {"type": "json_schema", "name": "s"}}}
    prompts = read(
        jsonl(batch("/v1/responses", instructions="s", input=items, max_output_tokens=7, store=True, **rest))
    )
    messages = [
        {"role": "system", "content": "s"},
        user([{"type": "text", "text": "a"}, IMAGE]),
        assistant(None) | {"tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "content": "4", "tool_call_id": "c"},
    ]
    body = {
        "tools": [{"type": "function", "function": TOOL}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s"}},
    }
    assert (prompts.rows, prompts.notes) == ([Row(messages, 7, [], body, 1)], ["These fields are not used: 'store'."])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [assistant("hi")]}, "no user turn"),
        (sharegpt(), "no user turn"),
        (sharegpt(("narrator", "a")), "a role other than"),
        ({"prompt": " "}, "an empty prompt"),
        ({"prompt": None}, "no field such as prompt"),
        ({"prompt": [1, 2]}, "token ids"),
        ({"prompt": "\ud83d"}, "half of a Unicode surrogate pair"),
        ({"prompt": "a", "output_tokens": 0}, "an output length outside"),
        ({"prompt": "a", "tools": json.loads("[" * 70 + "]" * 70)}, "nested more than 64"),
        ({"prompt": "a" * 5000}, "larger than"),
        (batch("/v1/embeddings", input="a"), "generates no text"),
        (batch("/v1/responses", input="a", previous_response_id="r"), "stored at OpenAI"),
    ],
)
def test_rows_that_cannot_be_sent_are_counted_and_explained(read, record, reason):
    prompts = read(jsonl({"prompt": "a"}, *[record] * 6), keep_bytes=5000)
    [skipped] = prompts.skipped
    assert (len(prompts.rows), prompts.total, skipped) == (1, 7, Skipped(skipped.reason, 6, [2, 3, 4, 5, 6]))
    with pytest.raises(BadInput, match=f"no row can be sent: 1 row skipped: .*{reason}.*line 1"):
        read(jsonl(record), keep_bytes=5000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", '{"prompt": "a"}\n\n{"prompt": "b",}\n', "a, line 3: not valid JSON"),
        ("a", "{'prompt': 'a'}\n", "line 1: not valid JSON"),
        ("a", 'My prompts\n{"prompt": "a"}\n', "line 1: not valid JSON"),
        ("a", '[\n{"prompt": "a"},\n{"prompt":\n b}]', "line 4: not valid JSON"),
        ("a", '[\n{"prompt": "a"}\n', "cut short"),
        ("a", '{"prompt": "a"}\n7\n', "line 2: found 7; each row must be a JSON object"),
        ("a", '{"prompt": 7}', "line 1: prompt is 7; write text"),
        ("a", '{"messages": ["a"]}', "line 1: found the turn 'a'"),
        ("a", '{"prompt": ' + "[" * 100_000, "line 1: not usable JSON"),
        ("a", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: not valid CSV"),
        ("a", "id,prompt\n1,Hello, you\n", "line 2: 3 values under 2 column names; put quotes"),
        ("a", "prompt,Prompt\na,b\n", "line 1: two columns are named prompt"),
        ("a", "prompt,max_tokens\na,1.5\n", "line 2: the output length is '1.5'"),
        ("a", "prompt,max_tokens\na,4.000\n", "may mean 4 or 4000"),
        ("a", "id,body\n1,a\n", "needs a column named prompt"),
        ("a.csv", "Hello there\n", "needs a column named prompt"),
        ("a", b"a\nb\ncaf\xe9 noir\n", "line 3: not UTF-8"),
        ("a", b"PK\x03\x04\x00", "binary data"),
        ("a", gzip.compress(CSV.encode())[:-9], "damaged or cut short"),
        ("a", "<!DOCTYPE html>\n<p>Sign in", "a web page"),
        ("a", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a", "\n", "the file has none"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_malformed_file_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(content, name)


@pytest.mark.parametrize("start", ["", '{"prompt": "', '[{"prompt": "'])
def test_a_row_past_the_size_limit_is_refused(read, start):
    with pytest.raises(BadInput, match="line 2: this row is longer than the limit"):
        read(gzip.compress(f"\n{start}".encode() + b"a" * 18 * 2**20, 1))


def test_a_large_file_gives_a_seeded_sample_that_favours_neither_early_nor_short_rows(read):
    content = jsonl(*({"prompt": f"{index}".ljust(2000 if index % 2 else 5)} for index in range(4000)))
    prompts = read(content, keep_bytes=1_000_000)
    lines = [row.line for row in prompts.rows]
    assert 800_000 < len(msgspec.msgpack.encode(prompts.rows)) <= 1_000_000
    assert sum(line % 2 for line in lines) / len(lines) == pytest.approx(0.5, abs=0.05)
    assert sum(line <= 2000 for line in lines) / len(lines) == pytest.approx(0.5, abs=0.05)
    assert lines != sorted(lines)
    assert prompts.notes == [f"A uniform sample of {len(lines)} of the 4,000 rows is used."]
    assert read(content, keep_bytes=1_000_000) == prompts
    other = read(content, seed=1, keep_bytes=1_000_000)
    assert (other.digest, other.rows == prompts.rows) == (prompts.digest, False)


@pytest.mark.parametrize("indent", [None, 1])
def test_the_result_does_not_depend_on_where_the_chunks_are_cut(read, monkeypatch, indent):
    records = [{"prompt": f'é😀 "{n}"\n', "a": [True, None, -1.5e-7], "output_tokens": 10**n} for n in range(6)]
    content = (json.dumps(records, indent=indent) if indent else jsonl(*records)).replace("\n", "\r\n")
    whole = read(content)
    for size in range(16, 80):
        monkeypatch.setattr(source, "CHUNK_BYTES", size)
        assert read(content) == whole


def test_a_row_with_any_value_in_any_place_is_read_or_refused(read):
    rng = random.Random(0)
    records = [
        sharegpt(("human", "a"), ("gpt", "b")),
        {"messages": [user([IMAGE]), assistant("b") | {"tool_calls": [{"function": TOOL}]}], "max_tokens": 1},
        batch("/v1/completions", prompt="a", max_tokens=1),
        batch("/v1/responses", input=[user([{"type": "input_text", "text": "a"}])], text={"format": {"type": "text"}}),
    ]

    def damage(value):
        if not isinstance(value, dict | list) or rng.random() < 0.2:
            return rng.choice([None, True, -1, 2**70, 1e400, "", "a", [], [[]], {}, {"a": 1}])
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damage(copy[key]) if copy[key] else None
        return copy

    for _ in range(600):
        try:
            prompts = read(jsonl({"prompt": "a"}, damage(rng.choice(records))))
            assert len(prompts.rows) + len(prompts.skipped) == 2
        except BadInput as error:
            assert "line 2" in str(error)


def test_the_quick_way_for_plain_prompts_gives_the_same_rows_and_notes():
    draw, quick_rows = random.Random(0), 0
    keys = ["Prompt", "question", "input", "instruction", "Answer", "output", "id", "topic", "", "system", "tools"]
    for _ in range(3000):
        values = ["text", "é" * 9, "[1]", " ", "", None, 3, ["a"]]
        record = {key: draw.choice(values) for key in draw.sample(keys, draw.randint(1, 3))}
        quick, general = (RowConverter(conversations) for conversations in [draw.random() < 0.5] * 2)
        if row := quick._plain_row(record):
            quick_rows += 1
            assert (row, vars(quick)) == (general._any_row(record, 1), vars(general)), record
    assert quick_rows > 200
