"""Made-up results of every shape that a report must show."""

import random
from datetime import timedelta

from latbench.regression.gate import gate
from latbench.regression.history import History
from latbench.regression.record import run_record_of
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate
from latbench.verdict.build import build_result
from support.nightly import latency, night
from support.tuned import tuned_result

HOSTILE = '</script></title><img src=x onerror="window.pwned=1"><script>window.pwned=1</script>\'{{7*7}}<!--'
LIMITS_MS = {"ttft": 400, "e2e": 4000}


def stage(number, rate, speed=1.0, failed=0, error="overloaded"):
    """A minute at this rate, on a server that saturates at 20 x speed requests/s."""
    noise, use, sent = random.Random(f"{number}{speed}"), rate / 20 / speed, round(rate * 60)
    queue = 25 * min(use, 0.95) ** 4 / (1 - min(use, 0.95)) + 6000 * max(use - 1, 0)
    prefill, step, done = 60 / speed, (7 + 9 * min(use, 1)) / speed, min(rate, 20 * speed)
    ttft = 4 + queue + prefill
    p50s = {"ttft": ttft, "ttfo": ttft, "tpot": step, "itl": step, "e2e": ttft + 99 * step}
    figures = {metric: latency(1.35 * p50, sent - failed) for metric, p50 in p50s.items()}

    def near(value):
        return value * noise.uniform(0.9, 1.1)

    running = done * p50s["e2e"] / 1e3
    return {f"{metric}Ms": value for metric, value in figures.items()} | {
        "name": f"rate-{rate:g}",
        "valid": True,
        "load": {"rate": rate, "arrivals": "Poisson"},
        "window": {"start": 75 * number, "seconds": 60, "warmupSeconds": 10, "drained": 75 * number + 62, "after": 0},
        "client": {"workers": 1, "offeredPerSecond": rate, "workerCpu": 0.1},
        "requests": {"planned": sent, "sent": sent, "succeeded": sent - failed, "failed": failed},
        "errors": [{"kind": "HTTP 503", "count": failed, "example": error}] * bool(failed),
        "objectives": [
            {"metric": metric, "percentile": 95, "maxMs": limit, "samples": sent, "enoughSamples": True}
            | {"met": figures[metric]["p95"] <= limit, "observedMs": figures[metric]["p95"]}
            for metric, limit in LIMITS_MS.items()
        ],
        "promptTokens": {"total": 800 * sent, "mean": 800},
        "outputTokens": {"total": 100 * sent, "mean": 100},
        "requestsPerSecond": done,
        "outputTokensPerSecond": 100 * done,
        "timeline": [
            {"atSeconds": at + 0.5, "sentPerSecond": near(rate), "failedPerSecond": near(failed / 60), "replicas": 1}
            | {"outputTokensPerSecond": near(100 * done), "inFlight": round(near(running))}
            | {f"{metric}P{p}Ms": near(figures[metric][f"p{p}"]) for metric in LIMITS_MS for p in (50, 95)}
            for at in range(60)
        ],
        "server": {
            "requests": sent,
            "queueMs": queue,
            "prefillMs": prefill,
            "decodeMs": 99 * step,
            "kvCacheUsage": {"mean": min(use, 1) * 0.9, "max": min(use, 0.99)},
            "timeline": [
                {"atSeconds": at, "running": near(done * step / 10), "waiting": near(queue * rate / 1e3)}
                | {"kvCacheUsage": near(min(use, 1) * 0.9), "gpuUtilization": near(min(0.4 + use, 0.9))}
                for at in range(60)
            ],
        },
    }


def run(rates=(10,), targets=1, text="made-up-8b", target=None, cancelled=False, **stage_fields):
    speeds = {f"pool-{chr(97 + at)}": 1 + 0.22 * at for at in range(targets)}
    prices = {name: {"perGpuHour": round(2 * speed**0.5 + (speed - 1.5) ** 2, 2)} for name, speed in speeds.items()}
    spec = {
        "targets": [
            {"name": name, "url": "http://127.0.0.1:1", "price": prices[name] if targets > 1 else None}
            for name in speeds
        ],
        "load": {"stages": [{"sweep": {"rate": list(rates)}, "duration": "1m"}]},
        "objectives": [{"metric": metric, "max": f"{limit}ms"} for metric, limit in LIMITS_MS.items()],
    } | ({"demand": {"rate": 150}, "passWhen": "AnyTarget"} if targets > 1 else {})
    measured = [
        {
            "name": name,
            "setup": {"simulated": True, "model": text, "server": "vllm", "replicas": 1, "args": ["--model", text]},
            "stages": [stage(number, rate, speed, **stage_fields) for number, rate in enumerate(rates)],
        }
        | (target or {})
        for name, speed in speeds.items()
    ]
    return build_result(
        "made-up", BenchmarkSpec.model_validate(spec), list(map(TargetResult.model_validate, measured)), cancelled
    )


def searched_pools(tolerance=0.08, prices=(1.1, 1.45, 3.9)):
    """Three pools whose searches found 14, 26 and 34 requests/s, and one that is too slow at any load."""
    pools = {"small": (0.8, 14), "medium": (1.5, 26), "large": (2, 34), "tiny": (0.1, None)}
    spec = {
        "targets": [
            {"name": name, "url": "http://127.0.0.1:1", "price": {"perGpuHour": price, "gpus": 1}}
            for name, price in zip(pools, (*prices, 0.35), strict=True)
        ],
        "load": {"search": {}},
        "objectives": [{"metric": metric, "max": f"{limit}ms"} for metric, limit in LIMITS_MS.items()],
        "demand": {"rate": 150},
        "currency": "USD",
        "passWhen": "AnyTarget",
    }
    measured = []
    for name, (speed, rate) in pools.items():
        rates = (rate // 2, rate * 2, rate + 5, rate) if rate else (1,)
        stages = [stage(number, each, speed) for number, each in enumerate(rates)]
        found = {"probes": len(rates), "loadSeconds": 300, "binding": "p95 TTFT within 400ms"}
        if rate:
            stages[1]["requestsPerSecond"] = 0.8 * rate  # An overloaded server can finish less.
            found |= {"rate": rate, "stage": f"rate-{rate}", "firstFailing": rate + 5, "tolerance": tolerance}
            found |= {"limitedBy": "Server", "message": f"capacity is {rate} requests/s (within {tolerance:.0%})"}
        else:
            found |= {"limitedBy": "LowestLoad", "message": "no capacity was established; even the lowest load fails"}
        setup = {"simulated": True, "model": "made-up-8b", "server": "vllm", "replicas": 1}
        measured.append(
            TargetResult.model_validate({"name": name, "setup": setup, "stages": stages, "capacity": found})
        )
    return build_result("made-up", BenchmarkSpec.model_validate(spec), measured)


def largest():
    return run([number + 1 for number in range(40)], 10)


def nights(count=400, image="server"):
    """An accepted slowdown at a third, a harmless upgrade at two thirds, and a regression in the last five nights."""
    noise, entries = random.Random(1), []
    for number in range(count):
        era = (number >= count // 3) + (number >= 2 * count // 3) + (number >= count - 5)
        ttft = (180, 200, 200, 245)[era] * noise.gauss(1, 0.015)
        others = {"tpotMs": latency(noise.gauss(12, 0.1)), "e2eMs": latency(ttft + noise.gauss(1190, 10))}
        others |= {"outputTokensPerSecond": noise.gauss(1000, 8), "requestsPerSecond": 10}
        result = night(number, ttft=ttft, setup={"image": f"{image}:v{era + 1}", "simulated": True}, **others)
        if number >= count - 5:
            result = gate(result, History(runs=entries), Gate())
        entries.append(run_record_of(result).model_copy(update={"accepted": number == count // 3}))
    return result, History(runs=entries)


def hostile():
    """Every text that a server or a user can choose is an attack."""
    result = run((5, 30), 2, HOSTILE, failed=40, error=HOSTILE).stored()
    result["name"], result["spec"]["targets"][0]["model"] = HOSTILE, HOSTILE
    for number, target in enumerate(result["targets"]):
        target["name"] = target["stages"][0]["name"] = f"{number}{HOSTILE}"
        target["error"] = {"reason": HOSTILE, "message": HOSTILE, "log": [HOSTILE]}
        target["setup"] |= {"gpuProduct": HOSTILE, "cacheConfig": {HOSTILE: HOSTILE}}
    _, history = nights(9, HOSTILE)
    result["finishedAt"] = history.runs[-1].finished_at + timedelta(days=1)
    return Result.model_validate(result), history


def failed():
    return run((5, 10, 15, 25), failed=12, error="the engine is overloaded")


def unreachable():
    fault = {"reason": "Unreachable", "message": "the server refused the connection", "log": ["out of memory"]}
    return run(target={"stages": [], "error": fault})


SHAPES = {
    "one-stage": lambda: (run(), None),
    "ten-targets": lambda: (run((5, 10, 15, 20, 25, 30, 40, 50), 10), None),
    "pools": lambda: (searched_pools(), None),
    "tuned": lambda: (tuned_result(), None),
    "failed": lambda: (failed(), None),
    "unreachable": lambda: (unreachable(), None),
    "nights": nights,
    "hostile": hostile,
}
