"""Made-up results of one benchmark over many nights."""

from datetime import UTC, datetime, timedelta
from statistics import NormalDist

from latbench.regression.gate import gate
from latbench.regression.history import History
from latbench.regression.record import retained_history, run_record_of
from latbench.result.run import Result
from latbench.spec.gate import Gate

RANKS = (1, 5, 10, 25, 50, 75, 90, 92.5, 95, 96, 97, 98, 99, 99.5, 99.9)
SPEC = {
    "targets": [{"name": "h100", "url": "http://127.0.0.1:1"}],
    "load": {"stages": [{"name": "steady", "rate": 10, "duration": "100s"}]},
    "objectives": [{"metric": "ttft", "max": "1s"}],
}


def latency(p95, count=1000):
    at = {rank: p95 * 1.2 ** (NormalDist().inv_cdf(rank / 100) - NormalDist().inv_cdf(0.95)) for rank in RANKS}
    curve = [
        {"percentile": rank, "value": value, "low": value * 0.99}
        | ({"high": value * 1.01} if (rank / 100) ** count < 0.05 else {})
        for rank, value in at.items()
    ]
    named = {f"p{rank}": at[rank] for rank in (50, 90, 95, 99)}
    return {"count": count, "mean": at[50], "min": at[1], "max": at[99.9], "curve": curve, **named}


def stage(name="steady", ttft=180.0, planned=1000, failed=0, **fields):
    good = planned - failed
    goal = {"metric": "ttft", "percentile": 95, "maxMs": 1000, "met": True, "observedMs": ttft}
    return {
        "name": name,
        "valid": True,
        "passed": True,
        "load": {"rate": 10},
        "window": {"start": 0, "seconds": 100, "warmupSeconds": 0, "drained": 100, "after": 0},
        "client": {"workers": 1},
        "requests": {"planned": planned, "sent": planned, "succeeded": good, "failed": failed},
        "objectives": [goal | {"samples": planned, "enoughSamples": True}],
        "ttftMs": latency(ttft, good) if good else None,
        "tpotMs": latency(12, good) if good else None,
        "e2eMs": latency(1500, good) if good else None,
        "outputTokensPerSecond": good,
        "goodputPerSecond": good / 100,
    } | fields


def night(number, *, spec=SPEC, setup=None, verdict=None, target=None, **stage_fields):
    setup = {"image": "vllm/vllm-openai:v0.35.0", "replicas": 1, "gpuProduct": "H100"} | (setup or {})
    return Result.model_validate(
        {
            "name": f"night-{number}",
            "finishedAt": datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=number),
            "verdict": {"passed": True, "valid": True, "phase": "Passed", "reason": "ObjectivesMet"} | (verdict or {}),
            "targets": [
                {"name": "h100", "passed": True, "setup": setup, "stages": [stage(**stage_fields)]} | (target or {})
            ],
            "spec": spec,
        }
    )


class Schedule:
    """Gates and records each night, as the operator does."""

    def __init__(self, steady_nights=0, **fields):
        self.history, self.count = History(), 0
        for number in range(steady_nights):
            self.run(ttft=180 * (1.01 if number % 2 else 1 / 1.01), **fields)

    def run(self, settings=None, **fields):
        self.count += 1
        result = gate(night(self.count, **fields), self.history, settings or Gate())
        self.history = retained_history(self.history.merged([run_record_of(result)]))
        return result
