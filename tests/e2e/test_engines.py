import json

from latbench.verdict.diagnosis import diagnose
from support.control_plane import ROOT
from support.deployed import shell, with_image

CHART = ROOT / "charts/latbench-compare"


def simulated(engine):
    """Two requests run at once, and the rest queue."""
    script = f"exec latbench simulate --host=0.0.0.0 --engine={engine} --step-ms=50 --max-num-seqs=2"
    requests = {"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "10Mi"}
    container = {"name": engine, "command": ["sh", "-c", script, "--"], "resources": {"requests": requests}}
    return {"podTemplate": {"spec": {"containers": [container]}}}


def test_one_values_file_measures_vllm_and_sglang_on_one_gpu_type_and_advises_each_in_its_own_flags(ns, gpu_pools):
    values = {
        "server": {"image": with_image("latbench:dev")},
        "vllm": simulated("vllm"),
        "sglang": simulated("sglang"),
        "pools": {"vllm": {"args": []}, "sglang": {"args": []}},
        "workload": {"promptTokens": 50, "outputTokens": 5},
        "objectives": [{"metric": "ttft", "percentile": 50, "max": "200ms"}],
        "load": {"warmup": "0s", "stages": [{"concurrency": 6, "requests": 12}]},
    }
    files = ["-f", CHART / "examples/engines.yaml", "-f", "-"]
    notes = shell("helm", "install", "engines", CHART, "-n", ns.name, *files, text=json.dumps(values))
    name = notes.split("kubectl wait lb/")[1].split()[0]
    ns.measured(name)
    sglang, vllm = ns.result(name).targets
    assert (sglang.error, vllm.error) == (None, None)
    assert (sglang.setup.server, vllm.setup.server) == ("SGLang simulator", "simulator")
    for target, flag in [(sglang, "--max-running-requests"), (vllm, "--max-num-seqs")]:
        [stage] = target.stages
        assert "H100" in target.setup.gpu_product
        assert (stage.server.requests, stage.server.output_tokens) == (12, 60)
        assert flag in " ".join(diagnose(stage.model_copy(update={"valid": True, "passed": False}), target.setup))
    ns.emptied(name)
