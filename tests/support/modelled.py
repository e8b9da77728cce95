"""A target whose search stored a model: a server that takes one request at a time, in steps of equal length."""

from latbench.result.capacity import Capacity
from latbench.result.run import Setup, TargetResult
from latbench.result.stage import Latency
from support.figures import stage_at

OUTPUT_TOKENS = 10


def modelled_target(name, rate, step_ms):
    terms = dict.fromkeys(["prefillMs", "contextTokenMs", "attentionPairMs", "medianError"], 0)
    curves = {"byTokens": {"counts": [0, 1], "ms": [step_ms] * 2}, "bySequences": {"counts": [0, 1], "ms": [0, 0]}}
    limits = {"maxStepTokens": 2048, "maxSequences": 1, "kvTokens": 10_000}
    objective = {"name": "p95 E2E within 1s", "metric": "e2e", "percentile": 95, "maxMs": 1000, "correction": 1}
    probes = [
        {"rate": 9, "stage": "ramp-2-rate-9", "predictedMs": 2000, "measuredMs": 2100},
        {"rate": rate, "stage": "best", "predictedMs": 900, "measuredMs": 950},
    ]
    model = {
        "server": limits
        | {"stepTime": curves | terms, "frontEndMs": 0, "delayMs": 0, "replicas": 1, "routing": "Even"},
        "classes": [{"weight": 1, "promptTokens": [100], "cachedTokens": [0], "outputTokens": [OUTPUT_TOKENS]}],
        "covered": {"rate": 9, "sequences": 1, "kvTokens": 110},
        "objectives": [objective | {"probes": probes, "curve": [{"rate": rate, "predictedMs": 1000}]}],
        "predictedRate": rate,
        "requestError": 0.01,
    }
    found = {"rate": rate, "stage": "best", "limitedBy": "Server", "tolerance": 0.05, "message": "found", "probes": 3}
    e2e_ms = Latency(count=100, **dict.fromkeys(["mean", "min", "p50", "p90", "p95", "p99", "max"], 150))
    loads = {"light": rate / 2, "ramp-2-rate-9": 9, "best": rate}
    return TargetResult(
        name=name,
        setup=Setup(server="vLLM"),
        capacity=Capacity.model_validate(found | {"loadSeconds": 1, "method": "Model", "model": model}),
        stages=[stage_at(load, 100, OUTPUT_TOKENS, name=stage, e2e_ms=e2e_ms) for stage, load in loads.items()],
    )
