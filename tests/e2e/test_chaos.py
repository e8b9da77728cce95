import pytest

from chaos import faults
from chaos.campaign import run
from chaos.trial import Trial
from chaos.world import World


@pytest.fixture
def world(gpu_pools):
    world = World(seed=0, outage_s=10)
    if world.cluster("node", "cpu-1", "true").returncode:
        pytest.skip("these faults need the local test cluster")
    return world


def of_one_target(*chosen):
    return {number: (Trial, fault) for number, fault in enumerate(chosen)}


def in_the_second_stage(fault):
    def pinned(trial):
        trial.milestone, trial.delay_s = "second", 0
        fault(trial)

    pinned.__name__ = fault.__name__
    return pinned


def test_a_pod_killed_under_load_ends_the_run_with_its_cause_and_breaks_no_promise(world):
    killers = (faults.coordinator_killed, faults.worker_killed, faults.target_killed)
    outcomes = run(world, of_one_target(*map(in_the_second_stage, killers)), lanes=3)
    assert [outcome.broken for outcome in outcomes] == [[]] * 3
    assert not {outcome.ending for outcome in outcomes} & {"Passed", "HeldUp"}


def test_runs_outlast_the_api_server_and_their_own_deletion(world):
    outcomes = run(world, of_one_target(faults.api_server_away, faults.deleted_and_made_again), lanes=2)
    assert [outcome.broken for outcome in outcomes] == [[]] * 2
