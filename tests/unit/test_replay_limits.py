import pytest

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.plan.input_data import check_replay_rate
from latbench.spec.load import Stage


def test_the_administrators_rate_cap_counts_every_turn_of_a_replay():
    workload, load = {"conversation": {"turns": 5}}, {"replay": {"trace": {"path": "trace.csv"}}}
    spec = parse_spec({"targets": [{"name": "t", "url": "http://h"}], "workload": workload, "load": load})
    check_replay_rate(spec, Stage(rate=2), max_rate=10)
    with pytest.raises(BadInput, match=r"15 requests/s, counting every turn, .* cap of 10; lower its speed"):
        check_replay_rate(spec, Stage(rate=3), max_rate=10)
