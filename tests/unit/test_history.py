import json
import lzma
import random
from datetime import timedelta

import pytest

from latbench.errors import BadInput
from latbench.regression.history import MAX_RUNS, History, parse_history
from latbench.regression.packing import pack_history, unpack_history
from latbench.regression.record import retained_history, unresolved
from latbench.spec.benchmark import BenchmarkSpec
from support.nightly import SPEC, Schedule

STORED = b"""{"formatVersion": 1, "runs": [
{"name":"n-1","finishedAt":"2030-01-02T00:00:00Z","phase":"Failed","reason":"Regressed","accepted":true,
 "setups":{"a":{"image":"x:1"}},"readings":[{"target":"a","stage":"s","like":{"load":"1f"},
 "values":{"ttft.p95":180.0,"ttft.p99":null},"errors":{"ttft.p95":0.01},"regressed":["ttft.p99"]}]}
]}"""


def test_format_1_stays_readable():
    [run] = parse_history(json.loads(STORED), "file").runs
    assert (run.accepted, run.stages[0].values) == (True, {"ttft.p95": 180, "ttft.p99": None})


def test_a_history_survives_export_and_packing():
    schedule = Schedule(3)
    schedule.run(failed=1000)
    assert parse_history(json.loads(schedule.history.exported()), "file") == schedule.history
    assert unpack_history(pack_history(schedule.history), "map") == schedule.history
    assert unpack_history(pack_history(History()), "map") == History()


def test_importing_twice_adds_nothing_and_keeps_acceptances():
    history = Schedule(4).history
    accepted = history.accepting("night-3")
    assert history.merged(accepted.runs) == accepted.merged(history.runs[::-1]) == accepted


def test_runs_that_end_in_the_same_second_keep_their_order():
    history = Schedule(1).history
    later = history.runs[0].model_copy(update={"name": "a"})
    assert [run.name for run in history.merged([later]).merged([]).runs] == ["night-1", "a"]


def test_only_a_valid_run_can_be_accepted():
    schedule = Schedule(1)
    with pytest.raises(BadInput, match="no valid run named night-2"):
        schedule.history.accepting(schedule.run(verdict={"valid": False}).name)


def test_a_regression_does_not_outlast_its_baseline():
    schedule = Schedule(20)
    schedule.run(ttft=250)
    red = schedule.history.runs[-1]
    later = [red.model_copy(update={"finished_at": red.finished_at + timedelta(minutes=at)}) for at in range(500)]
    schedule.history = retained_history(schedule.history.merged(later))
    assert len(schedule.history.runs) == MAX_RUNS + 20
    assert schedule.run(ttft=250).verdict.reason == "Regressed"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'{"formatVersion": 2}', "upgrade"),
        (b"{}", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b'{"formatVersion": 1, "columns": {}}\n{}', "damaged"),
        (b'{"formatVersion": 1, "columns": {}}' + b" " * (32 << 20), "damaged"),
    ],
    ids=range(5),
)
def test_a_bad_history_is_refused_with_the_cause(content, said):
    with pytest.raises(BadInput, match=said):
        unpack_history(lzma.compress(content, preset=0), "map")


def test_a_history_that_could_not_be_read_again_is_not_packed():
    [run] = Schedule(1).history.runs
    assert pack_history(History(runs=[run.model_copy(update={"stages": run.stages * 100})] * 400)) is None


def test_damage_is_always_reported_as_bad_input():
    rng, packed = random.Random(0), pack_history(Schedule(3).history)
    for _ in range(100):
        at = rng.randrange(len(packed) - 60)
        with pytest.raises(BadInput):
            unpack_history(packed[:at] + rng.choice([b"", bytes([packed[at] ^ 1]) + packed[at + 1 :]]), "map")


def test_a_regression_is_unresolved_until_its_own_stage_is_measured_again():
    schedule, spec = Schedule(2), BenchmarkSpec.model_validate(SPEC)
    schedule.run(ttft=300)
    schedule.run(verdict={"valid": False})
    schedule.run(name="other")
    assert unresolved(schedule.history, spec).name == "night-3"
    assert unresolved(schedule.history.accepting("night-3"), spec) is None
    assert unresolved(schedule.history, BenchmarkSpec.model_validate(SPEC | {"load": {}})) is None
    schedule.run()
    assert unresolved(schedule.history, spec) is None
