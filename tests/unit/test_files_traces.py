import json
import random
from itertools import pairwise

import pytest

from latbench.datasets.rows import Skipped
from latbench.datasets.traces import read_trace
from latbench.errors import BadInput

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


def azure(*times):
    return AZURE + "".join(f'"{time}",{4808 + index},{10 + index}\n' for index, time in enumerate(times))


def burst(*rows):
    return BURST + "".join(f"{at},s,1,GPT-4,{prompt},{output},0,API log\n" for at, prompt, output in rows)


def mooncake(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows)


def blocks(trace):
    return [trace.blocks[start:end].tolist() for start, end in pairwise(trace.block_offsets)]


CLEAN = azure("2023-11-16 23:59:59.2500010", "2023-11-17 00:00:01.0000000")


@pytest.fixture
def read(tmp_path):
    def read(content, start_s=0, duration_s=None, unit=None):
        (tmp_path / "trace").write_bytes(content.encode())
        return read_trace(str(tmp_path / "trace"), start_s, duration_s, unit)

    return read


def test_an_azure_trace_is_read_to_the_microsecond(read):
    trace = read(CLEAN)
    assert trace.at_s.tolist() == [0, 1.749999]
    assert (trace.prompt_tokens.tolist(), trace.output_tokens.tolist()) == ([4808, 4809], [10, 11])
    assert (trace.format, trace.total, trace.blocks, trace.tick_s, trace.notes) == ("Azure", 2, None, 0, [])


@pytest.mark.parametrize(
    "content",
    [
        azure("2023-11-16 23:59:59.250001+00:00", "2023-11-17T01:00:01+01:00"),
        azure("2023-11-16T23:59:59,250001Z", "2023-11-17 00:00:01 UTC"),
        azure("11/16/2023 11:59:59.250001 PM", "11/17/2023 12:00:01 AM"),
        azure("16.11.23 23:59:59,250001", "17.11.23 0:00:01"),
        azure("2023/11/16 23:59:59.250001", "2023/11/16 19:00:01 -05:00"),
        azure("16-Nov-2023 23:59:59.250001", "November 17, 2023, 00:00:01"),
        azure("01/02/2023 10:00:00.250001", "01/02/2023 10:00:02"),
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        "Export, November\n\n" + CLEAN.replace("10\n", f"10\n,,\n{AZURE}"),
        CLEAN.replace(",", ";").replace("4808", "4.808").replace("ContextTokens", "context tokens "),
        CLEAN.replace(",", "\t").replace("4808", "4,808").replace("4809", "4809.0"),
        "GeneratedTokens,NumImages,ContextTokens,TIMESTAMP\n"
        "11,0,4809,2023-11-17 00:00:01\n10,0,4808,2023-11-16 23:59:59.250001\n",
    ],
    ids=range(12),
)
def test_other_spellings_give_the_same_trace(read, content):
    assert read(content).digest == read(CLEAN).digest


def test_the_digest_follows_the_content(read):
    changed = (CLEAN, CLEAN.replace("01.0", "01.1"), CLEAN.replace("4808", "4807"), CLEAN.replace(",11", ",12"))
    assert len({read(content).digest for content in changed}) == 4


def test_a_later_date_settles_whether_the_day_comes_first(read):
    assert read(azure("11/02/2024 0:00", "12/02/2024 0:00", "13/02/2024 0:00")).at_s.tolist() == [0, 86400, 172800]


def test_a_window_starts_at_zero_and_counts_its_own_failed_requests(read):
    trace = read(burst((100, 1, 0), (105, 2, 2), (110, 3, 3), (112.5, 4, 4), (115, 5, 0), (120, 6, 6)), 10, 10)
    assert (trace.at_s.tolist(), trace.prompt_tokens.tolist(), trace.total) == ([0, 2.5], [3, 4], 6)
    assert trace.skipped == [Skipped("no output tokens, which marks a failed request", 1, [6])]


def test_rows_that_share_a_coarse_time_are_spread_over_the_tick(read):
    trace = read(mooncake(*[(at, 1, 1) for at in (0, 0, 0, 2999, 6000, 6000, 30000, 30000)]))
    assert trace.at_s.tolist() == pytest.approx([0, 1, 2, 3, 6, 7.5, 30, 31.5], abs=0.002)
    assert trace.tick_s == 3
    assert "spread evenly over the next 3 s" in trace.notes[0]


def test_bursts_far_apart_stay_bursts_and_are_pointed_out(read):
    trace = read(burst((0, 1, 1), (0, 1, 1), (60, 1, 1)))
    assert (trace.at_s.tolist(), trace.tick_s) == ([0, 0, 60], 0)
    assert "sent at once" in trace.notes[0]


def test_block_ids_of_any_kind_keep_what_is_shared(read):
    trace = read(mooncake((0, 1025, 1, [0, 2**63, -7]), (3, 1536, 1, ["0", 2**63, "ab"]), (6, 9, 1), (9, 9, 1, [0.0])))
    first, second, none, last = blocks(trace)
    assert (first[:2], none, last, trace.block_tokens) == (second[:2], [], first[:1], 512)
    assert len({*first, *second}) == 4


def test_another_block_size_is_recognised_and_pointed_out(read):
    trace = read(mooncake((0, 40, 1, [1, 2, 3])))
    assert trace.block_tokens == 16
    assert "blocks of 16 tokens" in trace.notes[0]


@pytest.mark.parametrize("shuffled", [False, True])
def test_each_row_keeps_its_blocks_through_sorting_skipping_and_the_window(read, shuffled):
    rng = random.Random(0)
    ids = [[rng.randrange(10**6) for _ in range(rng.randint(1, 4))] for _ in range(12_000)]
    rows = [(index, 512 * len(own), rng.randrange(9), own) for index, own in enumerate(ids)]
    wanted = [row for row in rows[1000:11_000] if row[2]]
    trace = read(mooncake(*rng.sample(rows, len(rows)) if shuffled else rows), 1, 10, "Milliseconds")
    assert blocks(trace) == [row[3] for row in wanted]
    assert trace.at_s.tolist() == pytest.approx([row[0] / 1000 - 1 for row in wanted])
    assert trace.skipped[0].count == 10_000 - len(wanted)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (azure("01/02/2024 10:00", "02/02/2024 10:00"), "line 3: in '02/02/2024' the day or the month may come first"),
        (azure("13/02/2024 10:00", "02/14/2024 10:00"), "line 3: '02/14/2024' is no date, or is not written like"),
        (azure("17:04.0"), "line 2: the time '17:04.0' is not a date with a time of day"),
        (azure("2024-02-01"), "line 2: the time '2024-02-01' is not a date with a time of day"),
        (azure("1700158623"), "TIMESTAMP holds numbers, .* set load.replay.trace.timeUnit"),
        (CLEAN.replace("4809", "-3"), "line 3: ContextTokens is '-3'"),
        (CLEAN.replace("4809", "4.81E+03"), "line 3: ContextTokens is '4.81E"),
        (CLEAN.replace(",11", ""), "line 3: GeneratedTokens is missing"),
        (burst(("nan", 1, 1)), "line 2: the time is 'nan'; write a number"),
        (burst(('"1,118"', 1, 1)), "line 2: the time 1,118 may have thousands or decimals"),
        (burst((1, 0, 1), (2, 10**30, 1)), "no row of the window can be sent: .*no prompt.*more than 2,000,000"),
        (mooncake((0, 1, 1), (None, 1, 1)), "line 2: the time is None"),
        (mooncake((0, 1, 1, 7)), "line 1: hash_ids is 7"),
        (mooncake((0, 1024, 1, [1, 2]), (1, 9000, 1, [1])), "line 2: 1 hash_ids for 9000 tokens"),
        ('{"prompt": "a"}', "line 1: found .*a trace needs the columns"),
        ("a,b\n1,2\n", "line 1: found 'a,b'; a trace needs the columns"),
        (AZURE, "the trace has no rows"),
    ],
    ids=range(17),
)
def test_a_malformed_or_ambiguous_trace_is_refused_with_its_line(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_a_window_past_the_end_names_the_length_of_the_trace(read):
    with pytest.raises(BadInput, match="no row lies from 50 s; the trace is 40 s long"):
        read(burst((5, 1, 1), (45, 1, 1)), 50)
