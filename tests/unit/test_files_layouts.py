"""The layouts of well-known prompt and trace files, in each container."""

import csv
import gzip
import json
import random
import subprocess
import sys
from datetime import UTC, datetime

import pyarrow
import pyarrow.parquet
import pytest

from latbench.datasets.prompts import read_prompts
from latbench.datasets.rows import Turn
from latbench.datasets.traces import read_trace
from latbench.errors import BadInput


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, AGAIN, SYSTEM = turn("user", "Why?"), turn("user", "Go on."), turn("system", "Be brief.")
EIGHT_BYTES = "Because."
ANSWER = turn("assistant", EIGHT_BYTES)
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
RESULT = turn("tool", "rain", tool_call_id="c1")
TOOLS = [{"type": "function", "function": {"name": "f"}}]
WITH_CALL = [ASK, turn("assistant", None, tool_calls=[CALL]), RESULT]
PARSED_CALL = {**CALL, "function": {"name": "f", "arguments": {"a": 1}}}
TWO_TURNS = [ASK], 2, [Turn("Go on.", 2)]
# By name: a row, and the messages, output length and later turns that it stands for.
LAYOUTS = {
    "Alpaca": ({"instruction": "Why?", "input": "", "output": EIGHT_BYTES, "text": "all"}, [ASK], 2, []),
    "Alpaca with history": (
        {"instruction": "Go on.", "history": [["Why?", EIGHT_BYTES]]},
        [ASK, ANSWER, AGAIN],
        None,
        [],
    ),
    "Dolly": ({"instruction": "a", "context": "b", "response": EIGHT_BYTES}, [turn("user", "a\n\nb")], 2, []),
    "OpenOrca": ({"system_prompt": "Be brief.", "question": "Why?", "response": EIGHT_BYTES}, [SYSTEM, ASK], 2, []),
    "UltraChat": ({"id": "0", "data": ["Why?", EIGHT_BYTES, "Go on.", EIGHT_BYTES]}, *TWO_TURNS),
    "UltraChat 200k": ({"prompt": "Why?", "prompt_id": "a", "messages": [ASK, ANSWER]}, [ASK], 2, []),
    "WildChat": (
        {"turn": 2, "conversation": [{**one, "toxic": False} for one in (ASK, ANSWER, AGAIN, ANSWER)]},
        *TWO_TURNS,
    ),
    "Chatbot Arena": ({"conversation_a": [ASK, ANSWER, AGAIN, ANSWER], "conversation_b": [ASK]}, *TWO_TURNS),
    "GSM8K": ({"question": "Why?", "answer": EIGHT_BYTES}, [ASK], 2, []),
    "MATH": ({"problem": "Why?", "solution": EIGHT_BYTES}, [ASK], 2, []),
    "HumanEval": ({"task_id": "0", "prompt": "Why?", "canonical_solution": EIGHT_BYTES}, [ASK], 2, []),
    "MT-Bench": ({"question_id": 1, "turns": ["Why?", "Go on."]}, [ASK], None, [Turn("Go on.")]),
    "Arena-Hard": ({"question_id": "a", "turns": [{"content": "Why?"}]}, [ASK], None, []),
    "ShareGPT in pairs": (
        {"conversation": [{"human": q, "assistant": EIGHT_BYTES} for q in ("Why?", "Go on.")]},
        *TWO_TURNS,
    ),
    "ShareGPT with text": ({"items": [{"from": "user", "text": "Why?"}]}, [ASK], None, []),
    "a count of turns": ({"prompt": "Why?", "turns": 3}, [ASK], None, []),
    "fine-tuning": (
        {"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}, RESULT, ANSWER], "tools": TOOLS},
        WITH_CALL,
        2,
        [],
    ),
    "parsed arguments": (
        {"messages": [ASK, {"role": "assistant", "tool_calls": [PARSED_CALL]}, RESULT]},
        WITH_CALL,
        None,
        [],
    ),
    "batch": (
        {
            "custom_id": "a",
            "url": "/v1/chat/completions",
            "body": {"messages": WITH_CALL, "tools": TOOLS, "max_tokens": 9},
        },
        WITH_CALL,
        9,
        [],
    ),
    "vllm bench": ({"prompt": "Why?", "output_tokens": 9}, [ASK], 9, []),
    "AIPerf": (
        {"session_id": "a", "turns": [{"text": "Why?", "output_length": 9}, {"text": "Go on.", "output_length": 7}]},
        [ASK],
        9,
        [Turn("Go on.", 7)],
    ),
    "GuideLLM": ({"prompt": "Why?", "output_tokens_count": 9}, [ASK], 9, []),
}
CONTAINERS = ("jsonl", "json", "csv", "parquet")


def write(folder, container, rows):
    path = folder / f"file.{container}"
    if container == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7)
    elif container == "csv":
        with path.open("w", newline="") as file:
            cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text(json.dumps(rows, indent=1) if container == "json" else "\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_well_known_layout_gives_the_same_request_in_every_container(tmp_path, layout, container):
    record, *expected = LAYOUTS[layout]
    prompts = read_prompts(write(tmp_path, container, [record]), 0)
    [row] = prompts.rows
    assert [row.messages, row.output_tokens, row.follow_ups] == expected
    assert row.body == ({"tools": TOOLS} if layout in ("fine-tuning", "batch") else {})


def test_parquet_is_sampled_and_digested_like_the_same_rows_as_text(tmp_path):
    rows = [{"prompt": f"question {number}", "image": "x"} for number in range(100)]
    parquet, text = (read_prompts(write(tmp_path, kind, rows), 3, keep_bytes=2000) for kind in ("parquet", "jsonl"))
    assert (parquet.rows, parquet.digest, parquet.notes) == (text.rows, text.digest, text.notes)
    assert len(parquet.rows) < parquet.total == 100


def test_parquet_is_recognised_by_its_content_and_inside_gzip(tmp_path):
    write(tmp_path, "parquet", [{"turns": ["Why?"], "at": datetime(2024, 1, 1, tzinfo=UTC)}])
    (packed := tmp_path / "data").write_bytes(gzip.compress((tmp_path / "file.parquet").read_bytes()))
    assert read_prompts(str(packed), 0).rows[0].messages == [ASK]
    packed.write_text("PAR1 is a gene.\n")
    assert read_prompts(str(packed), 0).format == "text"


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"title": "a"}], "found the columns .*title"),
        ([{"prompt": "a", "max_tokens": 1}, {"prompt": "a", "max_tokens": -1}], "row 2: the output length is -1"),
        ([{"prompt": b"a"}], "row 1: prompt is b'a'; write text"),
    ],
)
def test_parquet_that_holds_no_requests_is_refused(tmp_path, rows, problem):
    with pytest.raises(BadInput, match=problem):
        read_prompts(write(tmp_path, "parquet", rows), 0)


def test_damaged_parquet_is_read_or_refused_and_never_crashes(tmp_path):
    path = write(tmp_path, "parquet", [LAYOUTS["fine-tuning"][0]] * 3)
    whole, draw, refused = (tmp_path / "file.parquet").read_bytes(), random.Random(0), 0
    for number in range(200):
        damaged = bytearray(whole if number % 10 else whole[: draw.randrange(8, len(whole))])
        damaged[draw.randrange(5, len(damaged))] = draw.randrange(256)
        (tmp_path / "file.parquet").write_bytes(damaged)
        try:
            assert read_prompts(path, 0).rows
        except BadInput:
            refused += 1
    assert refused >= 20


def test_the_parquet_library_is_loaded_only_for_parquet():
    code = "import sys, latbench.datasets.prompts, latbench.datasets.traces; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def trace_rows(columns, times, **more):
    return [{**dict(zip(columns.split(","), (time, 600, 20), strict=True)), **more} for time in times]


MOONCAKE = "timestamp,input_length,output_length"
HALF_SECONDS = [0.0, 0.5, 1.0]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("rows", "unit"),
    [
        (trace_rows(MOONCAKE, [0, 500, 1000], hash_ids=[1, 2]), None),
        (trace_rows(MOONCAKE, [0.25, 500.25, 1000.25]), None),
        (trace_rows(MOONCAKE, HALF_SECONDS, chat_id=1, parent_chat_id=-1), None),
        (trace_rows(MOONCAKE, [1234500.0, 1234500.5, 1234501.0]), "Seconds"),
        (trace_rows(MOONCAKE, [1_700_000_000_000_000 + 500_000 * step for step in range(3)]), "Microseconds"),
        (trace_rows("Timestamp,Request tokens,Response tokens", HALF_SECONDS), None),
        (trace_rows("arrived_at,num_prefill_tokens,num_decode_tokens", HALF_SECONDS), None),
        (trace_rows("time_ms,prompt_tokens,completion_tokens", [0, 500, 1000]), None),
        (trace_rows("TIMESTAMP,ContextTokens,GeneratedTokens", [f"2024-01-01 10:00:0{s}" for s in HALF_SECONDS]), None),
    ],
)
def test_a_well_known_trace_gives_the_same_arrivals_in_every_container(tmp_path, rows, unit, container):
    trace = read_trace(write(tmp_path, container, rows), unit=unit)
    assert (trace.at_s.tolist(), trace.prompt_tokens.tolist()) == (HALF_SECONDS, [600] * 3)
    assert (trace.blocks is not None) == ("hash_ids" in rows[0])


@pytest.mark.parametrize(
    "rows",
    [
        trace_rows(MOONCAKE, HALF_SECONDS),
        trace_rows(MOONCAKE, [0.3, 21.7, 48.1], hash_ids=[1, 2]),
        trace_rows(MOONCAKE, [0, 2, 5]),
        trace_rows(MOONCAKE, [1_700_000_000, 1_700_000_600]),
        trace_rows(MOONCAKE, [1_700_000_000_000_000, 1_700_000_000_500_000]),
        trace_rows("time,prompt_tokens,completion_tokens", [0, 500]),
    ],
)
def test_a_time_unit_in_doubt_is_asked_for(tmp_path, rows):
    with pytest.raises(BadInput, match=r"set load\.replay\.trace\.timeUnit to Seconds"):
        read_trace(write(tmp_path, "jsonl", rows))


def test_an_assumed_time_unit_is_noted(tmp_path):
    path = write(tmp_path, "jsonl", trace_rows(MOONCAKE, [0, 500]))
    assert "read as milliseconds" in read_trace(path).notes[0]
    assert read_trace(path, unit="Milliseconds").notes == []


def test_a_parquet_trace_may_have_timestamps_in_nanoseconds(tmp_path):
    times = pyarrow.array([1_700_000_000_000_000_001, 1_700_000_000_500_000_002], pyarrow.timestamp("ns", "Asia/Tokyo"))
    table = pyarrow.table({"TIMESTAMP": times, "ContextTokens": [5, 6], "GeneratedTokens": [7, 8]})
    pyarrow.parquet.write_table(table, tmp_path / "trace")
    assert read_trace(str(tmp_path / "trace")).at_s.tolist() == [0, 0.5]


def test_a_spreadsheets_trace_keeps_its_decimals_and_loses_its_totals(tmp_path):
    rows = "a;0.0;5;6\nb;1.513;5;6\nc;1,204.75;5;6\nTotal;1206.263;15;18\n"
    (tmp_path / "trace").write_text("id;time_seconds;prompt_tokens;completion_tokens\n" + rows)
    assert read_trace(str(tmp_path / "trace")).at_s.tolist() == [0, 1.513, 1204.75]
