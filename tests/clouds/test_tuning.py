"""One `helm install` tunes a pool of simulated servers, on real kubelets."""

import json

import pytest

from support.control_plane import ROOT
from support.deployed import shell, with_image

# The simulator is no faster with more GPUs, so two replicas serve twice as much as one with tensor parallelism.
SCRIPT = """if [ $HUGE_CACHE = yes ]; then echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1; fi
exec latbench simulate --host=0.0.0.0 --step-ms=20 --sequence-ms=0 --prefill-token-ms=0 --max-num-seqs=8"""
CONTAINER = {
    "name": "vllm",
    "command": ["sh", "-c", SCRIPT, "--"],
    "resources": {"requests": {"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "10Mi"}},
}
POOL = {
    "image": "latbench:dev",
    "podTemplate": {"spec": {"containers": [CONTAINER]}},
    "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"},
    "gpus": 2,
    "env": [{"name": "HUGE_CACHE", "value": "no"}],
    "price": {"perGpuHour": 1},
    "tune": {
        "env": {"HUGE_CACHE": ["no", "yes"]},
        "args": {"--max-num-seqs": [False], "--max-num-batched-tokens": [False]},
    },
}
VALUES = {
    "pools": {"a100": POOL},
    "workload": {"promptTokens": 50, "outputTokens": 20},
    "objectives": [{"metric": "ttft", "percentile": 90, "max": "400ms"}],
    # The nodes share the host's cores, and this test is not about the precision of a capacity.
    "load": {
        "workers": 1,
        "warmup": "1s",
        "timingTolerance": {"absolute": "200ms"},
        "search": {"tolerance": 0.3, "timeLimit": "2m"},
    },
}


@pytest.mark.timeout(900)
def test_one_helm_install_finds_that_replicas_beat_tensor_parallelism_and_goes_on_past_a_crash(ns, gpu_pools):
    chart, values = ROOT / "charts/latbench-compare", with_image(json.dumps(VALUES))
    notes = shell("helm", "install", "tuned", chart, "-n", ns.name, "-f", "-", text=values)
    assert "Tuning a100: about" in notes
    name = notes.split("kubectl wait lb/")[1].split()[0]

    ns.when(name, lambda status: "a100, trial 2 (screening: " in status["message"], timeout_s=300)
    [keeper] = ns.children(name, "keeper")
    assert (keeper["status"]["phase"], keeper["spec"]["nodeName"]) == ("Running", "a100-1")

    status = ns.finished(name, timeout_s=540)
    [target] = ns.result(name).targets
    tuning = target.tuning
    print(status["message"], tuning.message, *tuning.trials, sep="\n")
    assert (status["phase"], status["comparison"]["winner"]) == ("Passed", "a100")
    assert (tuning.outcome, tuning.finished) == ("Improved", True)
    assert (target.setup.replicas, target.setup.gpus_per_replica) == (2, 1)
    assert 0.4 < tuning.gain.share < 2
    assert (tuning.agreement.prompts, tuning.agreement.share, tuning.agreement.differs) == (64, 1, False)
    assert {trial.failure.partition(":")[0] for trial in tuning.trials if trial.failure} == {"ServerOutOfMemory"}
    assert target.spend.gpu_hours == pytest.approx(2 * sum(trial.seconds for trial in tuning.trials) / 3600, rel=0.01)
    ns.emptied(name)
