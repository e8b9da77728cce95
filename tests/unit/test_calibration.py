"""Prompt lengths against servers that count in different ways."""

import random

import pytest

from latbench.plan.prompts import question
from latbench.protocol.calibration import FIRST_PROBE_WORDS, LengthCalibrator, PromptsCut

COUNTERS = {
    "words": lambda text: len(text.split()),
    "four characters": lambda text: len(text) // 4,
    "bytes": len,
}


def calibrated(count, tokens):
    calibration = LengthCalibrator(count, count(FIRST_PROBE_WORDS))
    calibration.check_up_to(tokens)
    return calibration


def server(counter, seed, template=20):
    draw = random.Random(seed)
    return lambda words: COUNTERS[counter](question(draw.getrandbits(48), words)) + template


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("tokens", [300, 800, 8000, 60_000])
def test_a_server_that_cuts_nothing_is_calibrated_without_a_false_alarm(counter, tokens):
    for seed in range(40):
        count = server(counter, seed)
        found = calibrated(count, tokens)
        words = round((tokens - found.overhead_tokens) / found.tokens_per_word)
        assert found.unverified is None
        assert abs(count(words) - tokens) <= (0 if counter == "words" else 5 * tokens**0.5)


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize(("context", "kept", "tokens"), [(4096, 2050, 8000), (2048, 2048, 50_000), (4096, 4096, 6000)])
def test_a_server_that_cuts_prompts_is_found_out(counter, context, kept, tokens):
    for seed in range(20):
        count = server(counter, seed)

        def cutting(words, count=count):
            whole = count(words)
            assert whole < 1.2 * tokens or words <= 512
            return whole if whole <= context else kept

        with pytest.raises(PromptsCut, match=f"counted {kept:,} tokens"):
            calibrated(cutting, tokens)


def test_a_longer_stage_is_checked_again_and_a_shorter_one_is_not():
    sent = []
    calibration = calibrated(lambda words: sent.append(words) or min(words, 2048), 800)
    calibration.check_up_to(100)
    assert sent == [FIRST_PROBE_WORDS, 800]
    with pytest.raises(PromptsCut):
        calibration.check_up_to(4000)


def test_a_template_that_is_counted_only_until_it_is_cached_does_not_bend_the_line():
    templates = iter([300])
    found = calibrated(lambda words: words + next(templates, 0), 800)
    assert (found.tokens_per_word, found.overhead_tokens) == (1, 0)


@pytest.mark.parametrize("count", [lambda words: 10, lambda words: words if words == FIRST_PROBE_WORDS else 0])
def test_counts_that_are_fixed_or_missing_are_not_used(count):
    found = calibrated(count, 8000)
    assert found.unverified and (found.tokens_per_word, found.overhead_tokens) == (1, 0)
