"""The latency table, and the models that have to agree with it."""

from typing import get_args

import pytest

from latbench.analysis.records import RECORD
from latbench.latency import LATENCIES, METRICS, Metric
from latbench.result.stage import Figures, Latency, Requests


def latency(mean_ms):
    return Latency(count=9, mean=mean_ms, min=1, p50=2, p90=3, p95=3, p99=3, max=3)


def figures(**latencies):
    return Figures(name="all", requests=Requests(planned=9, sent=9, succeeded=9, failed=0), **latencies)


def test_each_metric_has_a_row_and_a_field_in_the_result():
    assert get_args(Metric) == METRICS
    fields = [name for name, field in Figures.model_fields.items() if Latency in get_args(field.annotation)]
    assert fields == [row.column for row in LATENCIES.values()]


@pytest.mark.parametrize("row", LATENCIES.values(), ids=METRICS)
def test_a_metric_has_a_record_column_unless_it_is_pooled(row):
    assert (row.column in RECORD.names) == (not row.is_pooled)


def test_ttfo_is_a_repeat_only_where_it_equals_ttft():
    assert figures(ttft_ms=latency(2), ttfo_ms=latency(2)).is_repeat("ttfo")
    assert not figures(ttft_ms=latency(2), ttfo_ms=latency(2.01)).is_repeat("ttfo")


def test_replies_that_never_answer_do_not_make_ttfo_a_repeat():
    assert not figures(ttft_ms=latency(2)).is_repeat("ttfo")


def test_no_other_metric_is_a_repeat_even_when_all_are_equal():
    equal = figures(**{row.column: latency(2) for row in LATENCIES.values()})
    assert [metric for metric in METRICS if equal.is_repeat(metric)] == ["ttfo"]
