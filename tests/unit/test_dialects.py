"""One timeline gives the same figures, whichever server streams it."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support import dialects
from support.dialects import DIALECTS, Token, chunk, read, stage_of, stream, timeline, usage, with_keep_alives

SEEDS = range(12)
ABOUT_TOKENS = {"StreamBuffered", "HiddenTokens", "UnseenTokens", "ToolCallHeldBack", "UsageTooLow", "NoUsage"}


def measure(events, tokens, rng):
    return stage_of([read(events, len(tokens), rng)], len(tokens), [{"metric": "tpot", "max": "10s"}])


def findings(stage):
    return {problem.kind for problem in stage.problems} & {*ABOUT_TOKENS, "OutputLength", "PromptLength"}


def tpot_ms(tokens):
    return (tokens[-1].at_ms - tokens[0].at_ms) / (len(tokens) - 1)


def assert_times(stage, tokens):
    answer_ms = next(token.at_ms for token in tokens if token.kind != "reasoning")
    found = [stage.ttft_ms.p50, stage.ttfo_ms.p50, stage.e2e_ms.p50, stage.tpot_ms.p50]
    assert found == pytest.approx([tokens[0].at_ms, answer_ms, tokens[-1].at_ms, tpot_ms(tokens)], abs=0.001)


def assert_gaps(stage, tokens):
    gaps_ms = np.diff([token.at_ms for token in tokens])
    assert (stage.itl_ms.count, stage.itl_ms.max) == (len(gaps_ms), pytest.approx(gaps_ms.max(), rel=0.001))


def bundles(tokens, sizes):
    """Each bundle arrives with its last token. Yields it, and how many tokens have been made."""
    made = 0
    while made < len(tokens):
        own = tokens[made : made + next(sizes)]
        made += len(own)
        yield replace(own[-1], text="".join(token.text for token in own)), made


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.__name__)
def test_every_dialect_and_framing_gives_the_timelines_figures(dialect):
    for seed in SEEDS:
        rng = random.Random(f"{dialect.__name__}{seed}")
        parts = {"reasoning": rng.choice([0, 3, 40]), "answer": rng.randint(2, 60), "tool": rng.choice([0, 0, 15])}
        tokens = timeline(rng, **parts, jitter=0.9)
        events = with_keep_alives(dialect(tokens), rng) if seed % 2 else dialect(tokens)
        stage = measure(events, tokens, rng)
        assert_times(stage, tokens)
        assert_gaps(stage, tokens)
        assert (stage.prompt_tokens.total, stage.output_tokens.total) == (dialects.PROMPT_TOKENS, len(tokens))
        assert (stage.output_tokens.hidden_mean, findings(stage)) == (None, set())


@pytest.mark.parametrize("dialect", [stream, dialects.vllm, dialects.sglang, dialects.litellm, dialects.tgi])
def test_real_tokens_with_no_text_are_timed_and_keep_alives_are_not(dialect):
    for seed in SEEDS:
        rng = random.Random(seed)
        tokens = timeline(rng, answer=40)
        # TGI's empty first token cannot be told from an opening event.
        for place in [*rng.sample(range(2, 40), 8), int(dialect is dialects.tgi or seed % 3 > 0)]:
            tokens[place].text = ""
        stage = measure(with_keep_alives(dialect(tokens), rng) if seed % 2 else dialect(tokens), tokens, rng)
        assert [stage.ttft_ms.p50, stage.e2e_ms.p50] == pytest.approx([tokens[0].at_ms, tokens[-1].at_ms])
        assert_gaps(stage, tokens)


@pytest.mark.parametrize("running_count", [False, True])
def test_tokens_that_have_no_event_in_mid_stream_count_towards_tpot(running_count):
    for seed in SEEDS:
        rng = random.Random(seed)
        tokens = timeline(rng, answer=80)
        events = dialects.vllm(tokens) if running_count else stream(tokens)
        for place in sorted(rng.sample(range(2, 80), rng.randint(1, 20)), reverse=True):
            del events[place]
        stage = measure(with_keep_alives(events, rng), tokens, rng)
        assert_times(stage, tokens)
        assert not findings(stage)


def test_special_tokens_at_the_end_last_until_the_finish_event():
    tokens = timeline(rng := random.Random(0), answer=80)
    events = stream(tokens)
    assert_times(measure(events[:31] + events[-2:], tokens, rng), tokens)


@pytest.mark.parametrize("running_count", [False, True])
@pytest.mark.parametrize("first_size", [1, 12])
def test_several_tokens_an_event_give_the_time_of_one_token(running_count, first_size):
    for seed in SEEDS:
        rng = random.Random(seed)
        tokens = timeline(rng, answer=150, jitter=0)
        largest = rng.choice([2, 5, 25])
        bundled = list(bundles(tokens, iter([first_size, *rng.choices(range(1, largest + 1), k=150)])))
        events = stream([token for token, _ in bundled], counts=usage(150))
        for (_, event), (_, made) in zip(events[1:], bundled if running_count else [], strict=False):
            event["usage"] = usage(made)
        stage = measure(with_keep_alives(events, rng), tokens, rng)
        is_exact = running_count or first_size == 1
        assert stage.tpot_ms.p50 == pytest.approx(tpot_ms(tokens), rel=0.0001 if is_exact else 0.03)
        assert (stage.ttft_ms.p50, findings(stage)) == (pytest.approx(bundled[0][0].at_ms), set())


HIDDEN_COUNTS = {
    "stated": lambda answer, hidden: usage(answer + hidden, hidden),
    "stated at the top": lambda answer, hidden: {**usage(answer + hidden), "reasoning_tokens": hidden},
    "stated and left out": lambda answer, hidden: usage(answer, hidden, total=answer + hidden),
    "stated and left out, with no total": lambda answer, hidden: {**usage(answer, hidden), "total_tokens": None},
    "only in the total": lambda answer, hidden: usage(answer, total=answer + hidden),
    "not stated": lambda answer, hidden: usage(answer + hidden),
    "stated as none": lambda answer, hidden: usage(answer + hidden, 0),
}


@pytest.mark.parametrize("counts", HIDDEN_COUNTS)
def test_hidden_reasoning_is_billed_and_is_no_part_of_tpot(counts):
    for seed in SEEDS:
        rng = random.Random(seed)
        hidden, answer = rng.randint(20, 300), rng.randint(10, 60)
        tokens = timeline(rng, reasoning=hidden, answer=answer)
        events = stream(tokens[hidden:], counts=HIDDEN_COUNTS[counts](answer, hidden))
        stage = measure(with_keep_alives(events, rng), tokens, rng)
        assert_times(stage, tokens[hidden:])
        assert_gaps(stage, tokens[hidden:])
        assert (stage.output_tokens.total, stage.output_tokens.hidden_mean) == (len(tokens), hidden)
        assert findings(stage) == {"HiddenTokens"}


def test_a_running_count_places_hidden_reasoning_however_uneven_the_stream_is():
    tokens = timeline(rng := random.Random(0), reasoning=80, answer=20, jitter=0.9)
    events = dialects.vllm(tokens)
    events[-1][1]["usage"] = usage(100)
    stage = measure(events[:1] + events[81:], tokens, rng)
    assert_times(stage, tokens[80:])
    assert stage.output_tokens.hidden_mean == pytest.approx(80, abs=2)


@pytest.mark.parametrize("counts", ["stated", "stated and left out", "only in the total"])
def test_a_summary_of_the_reasoning_is_no_part_of_tpot(counts):
    for seed in SEEDS:
        rng = random.Random(seed)
        tokens = timeline(rng, reasoning=400, answer=30, jitter=0.9)
        summary = [replace(token, text="Weighing the options first.") for token in tokens[50:400:100]]
        stage = measure(stream(summary + tokens[400:], counts=HIDDEN_COUNTS[counts](30, 400)), tokens, rng)
        assert [stage.ttft_ms.p50, stage.ttfo_ms.p50] == pytest.approx([summary[0].at_ms, tokens[400].at_ms])
        assert (stage.tpot_ms.p50, stage.output_tokens.hidden_mean) == (pytest.approx(tpot_ms(tokens[400:])), 400)
        assert_gaps(stage, tokens[400:])


def test_reasoning_that_is_stated_and_came_as_plain_text_is_not_hidden():
    tokens = timeline(rng := random.Random(0), answer=100)
    stage = measure(stream(tokens, counts=usage(100, 100)), tokens, rng)
    assert_times(stage, tokens)
    assert (stage.output_tokens.total, findings(stage)) == (100, set())


def test_usage_that_counts_the_answer_alone_times_the_answer():
    tokens = timeline(rng := random.Random(0), reasoning=50, answer=30, jitter=0.9)
    assert measure(stream(tokens, counts=usage(30)), tokens, rng).tpot_ms.p50 == pytest.approx(tpot_ms(tokens[50:]))


@pytest.mark.parametrize("opening", [[], ["<think>"], ["\n", "<", "think", ">"]])
@pytest.mark.parametrize("closing", [["</think>"], ["</", "think", ">", "\n\n"], [".</thi", "nk>\n"]])
def test_the_answer_begins_after_the_closing_tag_whether_or_not_one_opened(opening, closing):
    tokens = timeline(rng := random.Random(0), reasoning=50, answer=30)
    for token, text in [*zip(tokens, opening, strict=False), *zip(tokens[50 - len(closing) :], closing, strict=False)]:
        token.text = text
    stage = measure(stream(tokens, lambda token: {"content": token.text}), tokens, rng)
    assert_times(stage, tokens)
    assert "ThinkingAsText" in {problem.kind for problem in stage.problems}


def test_an_answer_that_mentions_both_tags_is_still_the_answer():
    tokens = timeline(rng := random.Random(0), answer=60)
    tokens[30].text, tokens[50].text = "<think>", "</think>"
    assert_times(measure(stream(tokens), tokens, rng), tokens)


def whole_calls(tokens, calls):
    call = {"id": "c", "function": {"name": "weather", "arguments": {"city": "Paris", "days": 3}}}
    return stream([tokens[-1]] * calls, lambda _: {"tool_calls": [call]}, usage(len(tokens)), "tool_calls")


def paused(tokens):
    """Half of the tokens are hidden, and there is a pause in which some of them may have been made."""
    return stream([*tokens[15:25], *tokens[35:50], tokens[-1]], counts=usage(len(tokens)))


def split(tokens):
    halves = [Token(token.at_ms + 2 * half, token.text[half::2] or " ") for token in tokens for half in (0, 1)]
    return stream(halves, counts=usage(len(tokens)))


@pytest.mark.parametrize(
    ("dress", "cause"),
    [
        (lambda tokens: whole_calls(tokens, 1), "ToolCallHeldBack"),
        (lambda tokens: whole_calls(tokens, 3), "ToolCallHeldBack"),
        (paused, "UnseenTokens"),
        (lambda tokens: stream(tokens[-1:], counts=usage(60)), "UnseenTokens"),
        (
            lambda tokens: stream([one for one, _ in bundles(tokens[48:], iter([3] * 4))], counts=usage(60)),
            "UnseenTokens",
        ),
        (lambda tokens: stream(tokens[-1:], counts=usage(60, 59)), "HiddenTokens"),
        (split, "UsageTooLow"),
        (lambda tokens: stream([replace(token, at_ms=tokens[-1].at_ms) for token in tokens]), "StreamBuffered"),
        (lambda tokens: stream([next(bundles(tokens, iter([60])))[0]], counts=usage(60)), "StreamBuffered"),
    ],
    ids=range(9),
)
def test_where_no_rule_is_sure_tpot_is_left_out_with_its_cause_and_its_objective_is_missed(dress, cause):
    for seed in SEEDS[:4]:
        tokens = timeline(rng := random.Random(seed), answer=60)
        stage = measure(dress(tokens), tokens, rng)
        assert (stage.requests.succeeded, stage.tpot_ms, findings(stage)) == (1, None, {cause})
        assert stage.output_tokens.total == 60 and not stage.objectives[0].met


@pytest.mark.parametrize("running_count", [False, True])
def test_a_tool_calls_opening_that_a_parser_swallows_does_not_lower_tpot(running_count):
    tokens = timeline(rng := random.Random(0), tool=40)
    events = dialects.vllm(tokens) if running_count else stream(tokens)
    assert_times(measure(events[:1] + events[13:], tokens, rng), tokens[12:])


def test_a_few_replies_that_came_at_once_have_no_tpot_and_are_no_goodput():
    tokens = timeline(random.Random(0), answer=60)
    at_once = [replace(token, at_ms=2000 + place / 100) for place, token in enumerate(tokens)]
    replies = [read(stream(own), 60) for own in (tokens, tokens, tokens, at_once)]
    stage = stage_of(replies, 60, [{"metric": "tpot", "max": "10s"}])
    assert (stage.tpot_ms.count, stage.goodput_per_second / stage.requests_per_second) == (3, pytest.approx(0.75))
    assert "OnePiece" in {problem.kind for problem in stage.problems} and not stage.objectives[0].met


def test_no_order_of_events_and_counts_raises_or_gives_an_impossible_figure():
    rng, replies = random.Random(0), []
    call = {"tool_calls": [{"function": {"arguments": "{"}}]}
    deltas = [{}, {"role": "assistant"}, {"reasoning": " hm"}, {"content": [{"text": " a"}]}, call]
    deltas += [{"content": text} for text in ("", " a", " a b c", "<think>", "</think>", "\n", "語")]

    def counts():
        sizes = [0, 1, 2, 3, 8, 40, 2**31 - 1 - dialects.PROMPT_TOKENS]
        return usage(rng.choice(sizes), rng.choice([None, *sizes]), rng.choice(sizes))

    for _ in range(1000):
        own, times_ms = rng.sample(deltas, 3), sorted(rng.choices(range(1, 30), k=rng.randint(1, 14)))
        events = [(at_ms, chunk(rng.choice(own), usage=rng.choice([None, None, counts()]))) for at_ms in times_ms]
        replies.append(reply := read([*events, (30, chunk({}, "length")), (30, {"usage": counts()})], 8))
        count = reply.count()
        assert 0 <= count.hidden <= count.billed and count.timed >= 0 and list(reply.times) == sorted(reply.times)
    stage = stage_of(replies, 8)
    assert 0 < stage.tpot_ms.min <= stage.tpot_ms.max < 30


def test_the_completions_api_with_a_block_of_zeros_in_every_event():
    tokens = timeline(rng := random.Random(0), answer=30)
    zeros = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
    events = [(token.at_ms, {"choices": [{"text": token.text}], "usage": zeros}) for token in tokens]
    end_ms = tokens[-1].at_ms
    events += [(end_ms, {"choices": [{"text": "", "finish_reason": "length"}], "usage": zeros})]
    events += [(end_ms, {"choices": [], "usage": usage(30)}), (end_ms, chunk({}, usage=zeros))]
    stage = measure(events, tokens, rng)
    assert_times(stage, tokens)
    assert (stage.output_tokens.total, findings(stage)) == (30, set())
