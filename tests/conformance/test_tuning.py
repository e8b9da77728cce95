"""The tuner predicts other batch limits from one fit. Here real vLLM's scheduler is measured with those limits."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from latbench.result.run import TargetResult
from latbench.spec.managed import Vllm
from latbench.spec.search import Search
from latbench.tuning.candidates import candidates_of, with_settings
from latbench.tuning.trials import PlannedTrial, record_trial
from support import runs
from support.servers import real_server

SERVER = Vllm.model_validate(
    {"model": "smol", "tune": {"args": {"--max-num-seqs": [8, 16], "--max-num-batched-tokens": [256, 2048]}}}
)
LIMITS = [("8", "2048"), ("16", "256")]
NON_LINEAR_GPU = {
    "SCRIPTED_STEP_MS": "70",
    "SCRIPTED_TOKEN_MS": "0.15",
    "SCRIPTED_SEQUENCE_MS": "1.5",
    "SCRIPTED_GRAPH_SIZE": "4",
    "SCRIPTED_CONTEXT_TOKEN_MS": "0.005",
    "SCRIPTED_PREFILL_MS": "15",
}
SEARCH = {"tolerance": 0.1}


def trial_with(limits, folder):
    candidate = candidates_of(SERVER).index(limits)
    folder.mkdir()
    with real_server("vllm", folder / "server.log", *with_settings(SERVER, limits).args, env=NON_LINEAR_GPU) as url:
        manifest = runs.write_manifest(
            folder,
            url,
            stages=None,
            load={"search": SEARCH, "warmup": None, "maxAttempts": None, "timingTolerance": {"absolute": "100ms"}},
            workload={
                "promptTokens": {"distribution": "Uniform", "min": 100, "max": 400},
                "outputTokens": {"distribution": "Uniform", "min": 12, "max": 36},
            },
            objectives=[{"metric": "ttft", "percentile": 95, "max": "1500ms"}],
        )
        subprocess.run([*runs.LATBENCH, "run", manifest, "--output", folder / "out"])
    measured = TargetResult.model_validate(runs.Run(0, "", folder / "out").target)
    assert measured.capacity and measured.capacity.model, measured.error or measured.capacity
    return record_trial(SERVER, PlannedTrial(candidate, "Screening", Search(**SEARCH)), measured, 0)


@pytest.mark.timeout(2400)
def test_one_fit_predicts_the_capacity_that_vllm_has_with_other_batch_limits(tmp_path):
    with ThreadPoolExecutor() as pool:
        small, large = pool.map(trial_with, LIMITS, [tmp_path / "small", tmp_path / "large"])
    allowed = small.tolerance + large.tolerance
    assert large.rate > (1 + allowed) * small.rate, "the limits must matter, or any prediction would match"
    for fitted, measured in (small, large), (large, small):
        [predicted] = [each.rate for each in fitted.predicted if each.candidate == measured.candidate]
        print(f"from {fitted.rate:.2f} requests/s: predicted {predicted:.2f}, measured {measured.rate:.2f}")
        assert predicted == pytest.approx(measured.rate, rel=allowed)
