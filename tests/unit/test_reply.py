import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from latbench.protocol.events import assistant_message
from latbench.protocol.reply import Reply
from support.scripted import event, usage

CAPTURES = Path(__file__).parents[1] / "captures"
EXCHANGES = sorted(
    path.with_suffix("") for path in CAPTURES.glob("*/*.request") if b"completions HTTP" in path.read_bytes()[:40]
)
HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
MS = 1_000_000


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def read(*timed, **options):
    reply = Reply(True, 100, **options)
    reply.feed(HEAD, 1)
    for at_ms, data in timed:
        reply.feed(chunk(data), at_ms * MS)
    reply.feed(b"0\r\n\r\n", 10**6 * MS)
    return reply


def times_ms(reply):
    return [time / MS for time in reply.times]


def replay(exchange, pieces=None):
    """Each recorded read keeps its time, and `pieces` cuts it further."""
    request, response = (Path(f"{exchange}.{end}").read_bytes() for end in ("request", "response"))
    reply = Reply(b'"stream": true' in request, 4096)
    for recv in json.loads(Path(f"{exchange}.recv.json").read_text())["recvs"]:
        data = response[recv["offset"] : recv["offset"] + recv["length"]]
        for piece in pieces(data) if pieces else [data]:
            reply.feed(piece, round(recv["ms"] * MS))
    reply.closed()
    return reply


def essence(reply):
    return list(reply.times), reply.answer_ns, reply.output_tokens, reply.finish_reason, reply.error, reply.usage


def name_of(exchange):
    return f"{exchange.parent.name}/{exchange.name}"


@pytest.mark.parametrize("exchange", EXCHANGES, ids=name_of)
def test_a_recorded_exchange_gives_its_record_however_the_bytes_are_split(exchange):
    reply, response = replay(exchange), Path(f"{exchange}.response").read_bytes()
    status = int(response[9:12])
    if status != 200:
        assert reply.error[0] == f"HTTP {status}"
        assert reply.error[1] and not reply.error[1].startswith("{")
    elif b'{"error"' in response:
        assert reply.error[0] == "ErrorEvent"
    elif "sigterm" in exchange.name:
        assert reply.error[0] == "Disconnected"
    else:
        assert reply.error is None
        counts = re.findall(rb'"completion_tokens": ?(\d+)', response)
        texts = re.findall(rb'"(?:content|text)":"[^"]', response)
        assert reply.output_tokens == (int(counts[-1]) if counts else len(texts))
        # In these the server bundles tokens or its parsers swallow some.
        bundled = "speculative|interval|tool_call$|reasoning|chat_per_request|multibyte|stop_string|n_2"
        if b"data:" in response and not re.search(bundled, exchange.name):
            assert len(reply.times) == reply.output_tokens

    def at_random(data):
        cuts = sorted(rng.sample(range(len(data) + 1), min(len(data), rng.randint(1, 12))))
        return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True) if start < end]

    rng = random.Random(exchange.name)
    for pieces in (lambda data: [bytes([byte]) for byte in data], *[at_random] * 5):
        assert essence(replay(exchange, pieces)) == essence(reply)


def test_recorded_times_are_those_of_the_tokens_and_not_of_the_headers_or_the_role():
    assert times_ms(replay(CAPTURES / "v0.32.0-cpu-model/chat_long_prefill"))[0] == pytest.approx(2218, abs=1)
    assert len(replay(CAPTURES / "v0.32.0-cpu-model-speculative/completions_speculative").times) == 9
    assert len(replay(CAPTURES / "v0.36.0-rust-stub/chat_request_stream_interval_4").times) == 4
    thinking = replay(CAPTURES / "v0.36.0-python-stub-features/chat_reasoning")
    assert thinking.content.reasoned and thinking.answer_ns > thinking.times[0]
    assert replay(CAPTURES / "v0.36.0-python-stub-features/chat_reasoning_cut_by_length").answer_ns == 0


def test_the_role_event_and_comments_are_not_tokens():
    role = event({"role": "assistant", "content": ""})
    reply = read((1, b": ping\n\n"), (5, role), (200, event("a")), (220, event("b", "stop")), (300, usage(9, 2)))
    assert (times_ms(reply), reply.error, reply.keep_alive) == ([200, 220], None, True)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_the_first_token_and_the_answer_is_timed_apart(field):
    reply = read((100, event({field: "hm"})), (3000, event("yes", "stop")))
    assert (times_ms(reply)[0], reply.answer_ns / MS) == (100, 3000)


def test_thinking_as_plain_text_is_not_the_answer():
    pieces = ["<think>", "hm", "</thi", "nk>", "\n\n", "Yes"]
    reply = read(*[(10 + place, event(text)) for place, text in enumerate(pieces)], (20, event(finish="stop")))
    assert (times_ms(reply)[0], reply.answer_ns / MS, reply.content.inline_thinking) == (10, 15, True)


def test_a_running_count_reveals_tokens_that_a_parser_holds_back():
    def running(count, content, finish=None):
        return event(content, finish, usage={"completion_tokens": count})

    reply = read(
        (5, running(0, {"role": "assistant"})),
        (50, running(3, {})),
        (90, running(4, "a")),
        (95, running(4, {}, "stop")),
    )
    assert (times_ms(reply), reply.output_tokens) == ([50, 90], 4)


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([*[event("a")] * 5, b'data: {"error": {"message": "died"}}\n\n', b"data: [DONE]\n\n"], "ErrorEvent"),
        ([event("a"), b'error: {"message": "died"}\n\n'], "ErrorEvent"),
        ([b"data: [DONE]\n\n"], "EmptyReply"),
        ([event("a"), b"data: [DONE]\n\n"], "Unfinished"),
        ([event("a"), event(finish="abort")], "Aborted"),
        ([event("a"), b"data: {oops\n\n", event("b", "stop")], "BadReply"),
        ([b"data: " + b'{"x":' * 100_000 + b"\n\n"], "BadReply"),
        ([event("a", "stop"), usage(1, 2**40)], "BadReply"),
    ],
    ids=range(8),
)
def test_http_200_is_not_success(events, kind):
    assert read(*enumerate(events, 1)).error[0] == kind


@pytest.mark.parametrize("ending", [b"\r\n\r\n", b"\r\r", b"\n"])
def test_any_line_ending_and_a_missing_space_are_read(ending):
    events = [data.replace(b"\n\n", ending).replace(b"data: ", b"data:") for data in (event("a"), event("b", "stop"))]
    assert times_ms(read(*enumerate(events, 1))) == [1, 2]


def test_an_interim_reply_is_skipped():
    reply = Reply(True, 1)
    reply.feed(b"HTTP/1.1 100 Continue\r\n\r\n" + HEAD + chunk(event("a", "stop")) + b"0\r\n\r\n", MS)
    assert (reply.done, reply.error) == (True, None)


def test_a_tool_call_is_put_together_for_the_next_turn():
    opening = {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "f"}}]}
    pieces = [{"tool_calls": [{"index": 0, "function": {"arguments": text}}]} for text in ('{"a"', ": 1}")]
    reply = read(*enumerate(map(event, [opening, *pieces]), 1), (9, event(finish="tool_calls")), keep_parts=True)
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    assert assistant_message(reply.parts) == {"role": "assistant", "content": "", "tool_calls": [call]}


def test_a_late_read_doubts_only_the_tokens_that_its_stamp_is_not_for():
    reply = Reply(True, 9)
    reply.feed(HEAD + chunk(event({"role": "assistant"}) + event("a")), MS)
    assert not reply.mark_late_read(0, 7)
    reply = Reply(True, 9)
    reply.feed(HEAD + chunk(event("a") + event("b")), MS)
    assert reply.mark_late_read(0, 7) and (reply.first_uncertainty_ns, reply.last_uncertainty_ns) == (7, 0)
    reply.feed(chunk(event("c", "stop") + usage(1, 3)), 2 * MS)
    assert reply.mark_late_read(2, 5) and reply.last_uncertainty_ns == 5


def test_a_late_read_that_ends_with_a_comment_doubts_the_token_before_it():
    reply = Reply(True, 9)
    reply.feed(HEAD + chunk(event("a")) + chunk(b": ping\n\n"), MS)
    assert reply.events == 2 and reply.mark_late_read(0, 7) and reply.first_uncertainty_ns == 7


def test_a_late_read_keeps_its_doubt_when_empty_events_prove_to_be_tokens():
    reply = Reply(True, 9)
    reply.feed(HEAD + chunk(event({"role": "assistant"}) + event("")), 10 * MS)
    reply.mark_late_read(0, 4 * MS, stamped=False)
    reply.feed(chunk(event(" a")), 20 * MS)
    reply.feed(chunk(event(" b") + event(" c")), 40 * MS)
    reply.mark_late_read(1, 9 * MS)
    reply.feed(chunk(event(" d", "length") + usage(1, 5)) + b"0\r\n\r\n", 50 * MS)
    assert (times_ms(reply), list(reply.untimed_gaps), reply.first_uncertainty_ns) == (
        [10, 20, 40, 40, 50],
        [2, 3],
        4 * MS,
    )


def test_an_event_that_is_never_completed_fails_the_reply():
    assert read((1, event("a")), (2, b'data: {"choices": [\n\n'), (3, event("b", "stop"))).error[0] == "BadReply"


def test_no_damage_to_a_reply_raises_or_leaves_it_open():
    rng = random.Random(1)
    responses = [Path(f"{exchange}.response").read_bytes()[:4000] for exchange in EXCHANGES]
    oddities = [b"null", b"[]", b"{}", b'""', b"-1", b"1e999", b"\xff", b"\r\n", b"\n\n", b"0\r\n\r\n", b"data:"]
    outcomes = set()
    for _ in range(4000):
        data = bytearray(rng.choice(responses))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            patch = rng.choice([rng.randbytes(rng.randint(1, 4)), *oddities])
            data[at : at + rng.choice([len(patch), len(patch), 0, 30])] = patch
        reply = Reply(rng.random() < 0.9, 16, keep_parts=True, keep_id=True)
        for start in range(0, len(data), step := rng.randint(50, 2000)):
            reply.feed(bytes(data[start : start + step]), start + 1)
        reply.closed()
        assert reply.done and (reply.error or (reply.times and reply.finish_reason))
        assistant_message(reply.parts)
        assert reply.count().timed >= 0
        outcomes.add(reply.error and reply.error[0])
    assert {None, "BadReply", "Disconnected"} <= outcomes


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        (b"HTTP/1.1 200 OK\r\nx: ", b"a" * 65536),
        (b"HTTP/1.1 200 OK\r\n", b"x: y\r\n" * 10000),
        (HEAD, chunk(b"a" * 65536)),
        (HEAD, chunk(event("a") * 1000)),
        (HEAD, chunk(b": ping\n" * 9000)),
        (b"HTTP/1.1 500 No\r\n\r\n", b"a" * 65536),
        (b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n", b" " * 65536),
    ],
    ids=["header", "headers", "line", "events", "comments", "error", "body"],
)
def test_an_endless_reply_fails_in_bounded_memory(opening, repeated):
    tracemalloc.start()
    reply = Reply(True, 16)
    reply.feed(opening, 1)
    for _ in range(200):
        reply.feed(repeated, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reply.error
    assert peak < 20e6


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        (b"HTTP/1.1 200 ", b"a"),
        (b"HTTP/1.1 200 OK\r\nx: ", b"a"),
        (b"HTTP/1.1 200 OK\r\n", b"x: y\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (HEAD + chunk(event("a")) + b"0\r\nx: ", b"a"),
        (b"HTTP/1.1 500 No\r\n\r\n", b"a"),
    ],
    ids=["status", "header", "headers", "interim", "trailer", "error"],
)
def test_headers_and_errors_are_read_no_further_than_64_kib_however_many_tokens_were_asked_for(opening, repeated):
    reply = Reply(True, 100_000)
    reply.feed(opening, 1)
    for _ in range(66):
        reply.feed(repeated * (1024 // len(repeated)), 2)
    assert reply.error


def test_endless_lines_on_many_streams_share_one_limit_and_spare_a_sound_reply():
    endless, piece = [Reply(True, 16) for _ in range(100)], chunk(b"a" * 65536)
    tracemalloc.start()
    for data in (HEAD, *[piece] * 60):
        for reply in endless:
            reply.feed(data, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = event("a", "stop")
    assert read((1, whole[:9]), (2, whole[9:])).error is None
    for reply in endless:
        reply.closed()
    assert peak < 160e6
    assert read((1, b"data: " + b" " * (7 << 20)), (2, whole[6:])).error is None


@pytest.mark.parametrize("seed", range(40))
def test_reads_that_are_parsed_together_give_what_they_give_one_by_one(seed):
    rng = random.Random(seed)
    kinds = [
        chunk(event("a")),
        chunk(event("")),
        chunk(event("</think>")),
        chunk(b": keep-alive\n\n"),
        chunk(b"event: delta\n" + event("b")),
        chunk(b"id: 1\n") + chunk(event("c")),
        chunk(b": ping\r\n\r\n") + chunk(event("d")),
        chunk(b": ping\r\n\r\n" + event("e")),
    ]
    reads = rng.choices(kinds[: rng.randint(1, len(kinds))], k=rng.randint(1, 48))
    times_ns = [(number + 2) * MS for number in range(len(reads))]
    apart, together = Reply(True, 100), Reply(True, 100)
    for reply in apart, together:
        reply.feed(HEAD + chunk(event("a")), MS)
    for data, at_ns in zip(reads, times_ns, strict=True):
        apart.feed(data, at_ns)
    together.feed_events(reads, times_ns)
    assert together.now_ns == apart.now_ns
    for reply in apart, together:
        reply.feed(chunk(event("z", "stop")) + b"0\r\n\r\n", 99 * MS)
    assert essence(together) == essence(apart) and together.error is None


def test_a_stream_is_urgent_for_its_first_and_its_last_token():
    reply, tokens_until_urgent = Reply(True, 4), []
    reply.feed(HEAD, MS)
    for number in range(4):
        tokens_until_urgent.append(reply.tokens_until_urgent)
        reply.feed(chunk(event("a")), (number + 2) * MS)
    assert tokens_until_urgent == [0, 2, 1, 0]


def test_a_stream_that_is_read_many_tokens_at_a_time_becomes_urgent_a_read_before_its_end():
    reply, urgent = Reply(True, 100), []
    reply.feed(HEAD + chunk(event("a")), MS)
    for number in range(4):
        reply.feed(chunk(event("a")) * 20, (number + 2) * MS)
        reply.mark_late_read(len(reply.times) - 20, 200 * MS)
        urgent.append(not reply.tokens_until_urgent)
    assert urgent == [False, False, False, True]


@pytest.mark.parametrize(("uncertainty_ms", "untimed_gaps"), [(3, []), (5, [1])])
def test_a_gap_is_left_out_only_if_its_doubt_is_over_a_hundredth_of_it(uncertainty_ms, untimed_gaps):
    reply = Reply(True, 2)
    reply.feed(HEAD + chunk(event("a")), MS)
    reply.feed(chunk(event("b", "length") + usage(1, 2)), 401 * MS)
    assert reply.mark_late_read(1, uncertainty_ms * MS)
    assert (list(reply.untimed_gaps), reply.last_uncertainty_ns) == (untimed_gaps, uncertainty_ms * MS)
