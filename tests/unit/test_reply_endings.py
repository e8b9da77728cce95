"""Which endings make a reply a failure, alone or beside the other replies."""

import random

import pytest

from support.dialects import chunk, read, stage_of, stream, timeline, usage, vllm


def reply(length, finish, last=" word", asked=100):
    tokens = timeline(random.Random(length), answer=length)
    tokens[-1].text = last
    return read(stream(tokens, finish=finish), asked)


def errors(stage):
    return {error.kind: error.count for error in stage.errors}


def kinds(stage):
    return {problem.kind for problem in stage.problems}


@pytest.mark.parametrize(
    ("finish", "kind"),
    [("content_filter", "ContentFiltered"), ("SAFETY", "ContentFiltered"), ("error", "Aborted"), (None, "Unfinished")],
)
def test_a_reply_that_was_stopped_from_outside_fails(finish, kind):
    assert reply(40, finish).error[0] == kind


def test_an_error_beside_the_choices_fails_the_reply():
    events = [(1, chunk({"content": "a"})), (2, chunk({}, "stop", x_groq={"error": "over_capacity"}))]
    assert read(events, 1).error == ("ErrorEvent", "over_capacity")


@pytest.mark.parametrize("counts", [usage(100, 100), usage(100), usage(0, 100, total=100), None])
def test_a_reply_with_nothing_visible_has_no_answer_and_blames_no_proxy(counts):
    opening, *_, last = vllm(timeline(random.Random(0), reasoning=100))
    events = [opening, (900, chunk({}, "length", usage=usage(100))), last]
    if counts:
        events = [(1, chunk({})), (900, chunk({}, "length")), (900, {"choices": [], "usage": counts})]
    stage = stage_of([read(events, 100)] * 3, 100)
    assert errors(stage) == {"NoAnswer": 3}
    assert "NoAnswer" in kinds(stage) and "StreamBuffered" not in kinds(stage)


def test_replies_that_a_gateway_cut_and_ended_with_stop_fail():
    cut = [reply(7, "stop"), reply(55, "stop"), reply(90, "stop", last=".")]
    stage = stage_of([*cut, *[reply(100, "length")] * 9], 100)
    assert (errors(stage), stage.requests.failed, stage.e2e_ms.count) == ({"CutShort": 3}, 3, 9)
    assert "OutputLength" not in kinds(stage)


@pytest.mark.parametrize(
    ("short", "full", "last"), [(6, 0, " word"), (6, 3, " word"), (3, 9, ".")], ids=["always", "mostly", "at times"]
)
def test_a_server_that_does_not_honour_ignore_eos_may_end_its_replies(short, full, last):
    stage = stage_of([*[reply(40 + more, "stop", last) for more in range(short)], *[reply(100, "length")] * full], 100)
    assert not stage.errors and "OutputLength" in kinds(stage)


@pytest.mark.parametrize("body", [{"stop": ["\n"]}, {"ignore_eos": False}])
def test_a_reply_may_stop_early_if_the_request_lets_it(body):
    assert not stage_of([reply(7, "stop"), *[reply(100, "length")] * 9], 100, extraBody=body).errors


@pytest.mark.parametrize(("closed", "answered"), [(10, 10), (1, 21)])
def test_a_reply_that_never_closes_the_tag_that_the_template_opened_has_no_answer(closed, answered):
    tokens = timeline(random.Random(0), answer=100)
    unclosed = read(stream(tokens), 100)
    tokens[80].text = "</think>"
    stage = stage_of([*[read(stream(tokens), 100)] * closed, *[unclosed] * 20], 100)
    assert (stage.ttfo_ms.count, "NoAnswer" in kinds(stage)) == (answered, closed == 10)
