from itertools import chain

import pytest

from latbench import engines
from latbench.server_metrics.series import signals


@pytest.mark.parametrize("engine", engines.ENGINES, ids=lambda engine: engine.name)
def test_all_that_a_row_lists_is_recognised(engine):
    assert all(engines.engine_owning(owner) is engine for owner in engine.owned_by)
    for signal, names in engine.metrics.names.items():
        assert all(signals([(name, 3)])[signal] == 3 for name in names)


def test_no_metric_name_belongs_to_two_engines():
    names = [name for engine in engines.ENGINES for name in set(chain(*engine.metrics.names.values()))]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("owned_by", ["openai", None, "", ["vllm"], {}])
def test_any_other_owner_identifies_no_engine(owned_by):
    assert engines.engine_owning(owned_by) is None
