import pytest

from latbench.result.formatting import describe_objective, number
from latbench.result.run import TargetResult
from latbench.result.stage import ClientFigures, ObjectiveOutcome
from latbench.verdict.headline import headline_stage
from support.figures import stage_at
from support.nightly import latency


@pytest.mark.parametrize(
    ("value", "text"),
    [(None, ""), (0, "0"), (0.0000123456, "0.0000123"), (48, "48"), (99.96, "100"), (1234.5, "1,234")],
)
def test_a_number_has_three_digits_and_no_exponent(value, text):
    assert number(value) == text


@pytest.mark.parametrize(
    ("found_ms", "max_ms", "text"),
    [(300.04, 300, "missed: 300.04 ms"), (12.46, 12.47, "met: 12.46 ms"), (1500.4, 1500, "missed: 1,500.4 ms")],
)
def test_rounding_never_puts_a_figure_on_the_wrong_side_of_its_limit(found_ms, max_ms, text):
    fields = {"metric": "ttft", "percentile": 95, "samples": 99, "enough_samples": True}
    goal = ObjectiveOutcome(**fields, max_ms=max_ms, observed_ms=found_ms, met=found_ms <= max_ms)
    assert describe_objective(goal) == text


def test_the_headline_is_the_lightest_failure_or_else_the_heaviest_judged_load_in_any_order():
    def headline(fields_by_rate):
        stages = [
            stage_at(rate, e2e_ms=latency(100), client=ClientFigures(workers=1, offered_per_second=rate), **fields)
            for rate, fields in fields_by_rate.items()
        ]
        return headline_stage(TargetResult(name="t", stages=stages)).load.rate

    failed = {"passed": False}
    assert headline({5: {}, 1: {}, 9: failed | {"judged": False}}) == 5
    assert headline({9: failed, 5: failed, 1: {}}) == 5
    assert headline({9: failed | {"valid": False}, 1: {}}) == 1
