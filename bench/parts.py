"""The parts of the benchmark. Each asks the run store for the runs that it needs and returns its table, head first."""

from dataclasses import replace

from bench.figures import ACCURATE_MS, held, kept_rate, middle, spread, values, verdict, worst_error_ms
from bench.run_store import TOOLS
from bench.trial import Load

RATES = (20, 222, 750)
LADDER = (20, 100, 222, 350, 500, 750, 1000, 1250, 1500, 2000, 2500, 3000, 4000, 5000)
WORKERS = (1, 2, 4, 8, 16, 32)
RIVALS = ("latbench", "vllm-rs")
FAR_OFF_MS = 5
HEALTHY_RATE = 1000


def _far_off(run):
    return worst_error_ms(run) > FAR_OFF_MS or not kept_rate(run)


def _at_rate(run_store, tool, rate):
    if tool in RIVALS:
        return run_store.runs(tool, Load(rate=rate), repeats=3)
    first = run_store.runs(tool, Load(rate=rate))
    return run_store.runs(tool, Load(rate=rate), repeats=2) if all(worst_error_ms(run) < 20 for run in first) else first


def accuracy_runs(run_store, tool):
    """Runs by rate. A tool that is far off at the middle rate is spared the highest."""
    low, medium, high = RATES
    by_rate = {rate: _at_rate(run_store, tool, rate) for rate in (low, medium)}
    if not all(map(_far_off, by_rate[medium])):
        by_rate[high] = _at_rate(run_store, tool, high)
    return by_rate


def accuracy(run_store):
    rows = [
        [
            TOOLS[tool].title,
            rate,
            middle(runs, "sent_per_s"),
            middle(runs, "error_ms", "ttft", "p50"),
            *_errors(runs),
            middle(runs, "client_cpu_percent"),
        ]
        for tool in TOOLS
        for rate, runs in accuracy_runs(run_store, tool).items()
        if runs
    ]
    return [["Client", "Asked/s", "Sent/s", "p50 TTFT error", "p99 TTFT error", "p99 E2E error", "CPU %"], *rows]


def cpu(run_store):
    def us_a_token(runs, part):
        costs = [
            {"us": run[f"{part}_cpu_percent"] * 1e4 / (run["sent_per_s"] * Load().output_tokens)}
            for run in runs
            if f"{part}_cpu_percent" in run
        ]
        return spread(costs, "us")

    rows = [
        [TOOLS[tool].title, rate, us_a_token(runs, "client"), us_a_token(runs, "kernel")]
        for rate in RATES[1:]
        for tool in RIVALS
        if us_a_token(runs := _at_rate(run_store, tool, rate), "kernel")
    ]
    return [["Client", "Requests/s", "CPU µs a token", "Of that in the kernel"], *rows]


def _climb(run_store, tool):
    """The highest rate held, or 0, and the runs at the next rate of the ladder."""
    start = LADDER.index(RATES[-1])
    while start >= 0 and not held(_at_rate(run_store, tool, LADDER[start])):
        start -= 1
    best = LADDER[start] if start >= 0 else 0
    for rate in LADDER[start + 1 :]:
        if not held(runs := _at_rate(run_store, tool, rate)):
            return best, runs
        best = rate
    return best, []


def _errors(runs, form=spread):
    return [form(runs, "error_ms", metric, "p99") for metric in ("ttft", "e2e")]


def capacity(run_store):
    rows = []
    for tool in RIVALS:
        best, beyond = _climb(run_store, tool)
        for outcome, runs in ("highest held", _at_rate(run_store, tool, best) if best else []), ("not held", beyond):
            if runs:
                strain = [middle(runs, f"{side}_cpu_percent") for side in ("client", "referee")]
                strain += [middle(runs, "true_ms", "ttft", "p50"), verdict(runs) if tool == "latbench" else ""]
                rows.append([TOOLS[tool].title, outcome, middle(runs, "load", "rate"), *_errors(runs), *strain])
    head = ["Client", "", "Requests/s", "p99 TTFT error", "p99 E2E error"]
    head += ["CPU %", "Referee CPU %", "True p50 TTFT", "Own verdict"]
    return [head, *rows]


def scale(run_store):
    columns = {
        "p99 send lag": ["lag_p99_ms"],
        "Coordinator CPU %": ["command_cpu_percent"],
        "Coordinator MB": ["peak_mb", "command"],
        "Worker MB": ["peak_mb", "child"],
        "Referee CPU %": ["referee_cpu_percent"],
    }
    rows = []
    for workers in WORKERS if run_store.runs("latbench", Load(rate=2 * RATES[-1], workers=2)) else ():
        if runs := run_store.runs("latbench", Load(rate=workers * RATES[-1], workers=workers), repeats=3):
            sent = [workers, middle(runs, "sent_per_s"), "yes" if held(runs) else "no"]
            rows.append([*sent, *_errors(runs), *(middle(runs, *path) for path in columns.values()), verdict(runs)])
    return [["Workers", "Sent/s", "Held", "p99 TTFT error", "p99 E2E error", *columns, "Own verdict"], *rows]


def _own_table(run_store, loads, repeats):
    rows = []
    for name, load in loads.items():
        if not (runs := run_store.runs("latbench", load, repeats)):
            continue
        errors = _errors(runs, middle)
        joined = [middle(runs, "request_error_p99_ms", metric) for metric in ("ttft", "e2e")]
        lag, cpu = middle(runs, "lag_p99_ms"), middle(runs, "client_cpu_percent")
        rows.append([name, " / ".join(filter(None, errors)), " / ".join(filter(None, joined)), lag, cpu, verdict(runs)])
    head = ["Load", "Error of p99, TTFT / E2E", "p99 of error, TTFT / E2E", "p99 send lag", "CPU %", "Own verdict"]
    return [head, *rows]


def requests(run_store):
    loads = {f"{rate}/s": Load(rate=rate) for rate in (*RATES, 1000)}
    loads["222/s over TLS"] = Load(rate=222, server={"tls": True})
    loads["222/s, delays varied by ±50%"] = Load(rate=222, server={"jitter": 0.5})
    return _own_table(run_store, loads, repeats=3)


def shapes(run_store):
    base = Load(rate=222, seconds=5)
    loads = {
        "32,000-token prompts, 100/s": replace(base, rate=100, prompt_tokens=32_000),
        "1-token replies, 1,000/s": replace(base, rate=1000, output_tokens=1),
        "4,000-token replies, ITL 1 ms, 10/s": Load(rate=10, warmup_s=5, output_tokens=4000, server={"itl_ms": 1}),
        "1,000 streams in lockstep, ITL 25 ms": replace(
            base, rate=None, concurrency=1000, warmup_s=4, server={"lockstep": True, "itl_ms": 25}
        ),
        "4 tokens an event, 750/s": replace(base, rate=750, server={"tokens_per_event": 4}),
        "Completions, 750/s": replace(base, rate=750, api="Completions"),
        "Not streamed, 750/s": replace(base, rate=750, stream=False),
        "Closed loop, 256 streams": replace(base, rate=None, concurrency=256),
    }
    for api in ("Responses", "Messages"):
        loads[f"{api}, 222/s"] = replace(base, api=api)
        loads[f"{api}, 750/s"] = replace(base, rate=750, api=api)
        loads[f"{api}, 32,000 tokens in and 4,000 out, ITL 2 ms, 10/s"] = Load(
            rate=10, warmup_s=10, prompt_tokens=32_000, output_tokens=4000, api=api, server={"itl_ms": 2}
        )
    return _own_table(run_store, loads, repeats=1)


def payloads(run_store):
    def pooling(api, rate, **workload):
        return Load(rate=rate, seconds=5, prompt_tokens=128, output_tokens=0, api=api, workload=workload)

    def images(rate, count, side):
        return Load(rate=rate, seconds=5, workload={"images": {"count": count, "width": side}})

    floats = {"encoding_format": "float"}
    loads = {
        "Embeddings, 1 input, 1,000/s": pooling("Embeddings", 1000),
        "Embeddings as text, 1 input, 1,000/s": pooling("Embeddings", 1000, extraBody=floats),
        "Embeddings, 64 inputs, 100/s": pooling("Embeddings", 100, batchSize=64),
        "Embeddings as text, 64 inputs, 50/s": pooling("Embeddings", 50, batchSize=64, extraBody=floats),
        "Rerank, 4 documents, 1,000/s": pooling("Rerank", 1000, batchSize=4),
        "Rerank, 100 documents, 200/s": pooling("Rerank", 200, batchSize=100),
        "1 image of 256 x 256, 222/s": images(222, 1, 256),
        "4 images of 1,024 x 1,024, 20/s": images(20, 4, 1024),
    }
    return _own_table(run_store, loads, repeats=1)


def footprint(run_store):
    loads = {
        "750/s for 7 s": Load(rate=750, seconds=7),
        "750/s for 70 s": Load(rate=750, seconds=70),
        "1,000/s, 11 tokens a second apart": Load(rate=1000, output_tokens=11, server={"ttft_ms": 500, "itl_ms": 1000}),
    }
    rows, paths = [], [["most_open_streams"], ["peak_mb", "child"], ["peak_mb", "command"], ["first_request_s"]]
    for name, load in loads.items():
        if runs := run_store.runs("latbench", load):
            rows.append([name, *(middle(runs, *path) for path in paths), verdict(runs)])
    return [["Load", "Open streams", "Worker MB", "Coordinator MB", "First request, s", "Own verdict"], *rows]


def _is_right(run):
    return all(
        abs(error) <= max(ACCURATE_MS, 0.01 * run["true_ms"][metric][percentile])
        for metric, errors in run["error_ms"].items()
        for percentile, error in errors.items()
    )


def validity(run_store):
    best, _ = _climb(run_store, "latbench")
    rows = []
    for factor in (1, 1.25, 1.5, 2, 3) if best else ():
        for run in run_store.runs("latbench", Load(rate=round(factor * best), seconds=5)):
            right = "" if "error_ms" not in run else "yes" if _is_right(run) else "no"
            seen = [middle([run], *path) for path in (["load", "rate"], ["sent_per_s"], ["true_ms", "ttft", "p99"])]
            rows.append([f"{factor}x", *seen, *_errors([run]), right, verdict([run])])
    head = ["Of capacity", "Asked/s", "Sent/s", "True p99 TTFT", "p99 TTFT error", "p99 E2E error"]
    head += ["Within 1 ms or 1%", "Own verdict"]
    return [head, *rows]


def fast(run_store):
    """With tokens 1 ms apart, one merged read is as large as the bound."""
    rows = []
    for rate, tokens in (10, 2000), (100, 200):
        load = Load(rate=rate, seconds=3, output_tokens=tokens, server={"ttft_ms": 20, "itl_ms": 1})
        if runs := run_store.runs("latbench", load, repeats=8):
            valid = [run for run in runs if run["valid"]]
            wrong = sum(not _is_right(run) for run in valid)
            rows.append([f"{tokens:,}-token replies, {rate}/s", len(runs), len(valid), wrong, *_errors(valid)])
    return [["Load", "Runs", "Valid", "Valid and wrong", "p99 TTFT error if valid", "p99 E2E error if valid"], *rows]


def healthy(run_store):
    runs = run_store.runs("latbench", Load(rate=HEALTHY_RATE, seconds=5), repeats=20)
    row = [middle(runs, "load", "rate"), len(runs), *_errors(runs), spread(runs, "lag_p99_ms"), verdict(runs)]
    head = ["Requests/s", "Runs", "p99 TTFT error", "p99 E2E error", "p99 send lag", "Own verdict"]
    return [head, row] if runs else [head]


def conditions(run_store):
    """Describes the runs that the other parts have used."""
    rows = []
    for tool in TOOLS:
        if runs := [run for run in run_store.used.values() if run["tool"] == tool]:
            noise = [values(runs, key) for key in ("other_cpu_percent", "steal_percent")]
            rows.append([TOOLS[tool].title, len(runs), *(f"{max(found):.1f}" for found in noise)])
    return [["Client", "Runs", "Other programs, most % of a core", "Steal, most % of a core"], *rows]


PARTS = {
    part.__name__: part
    for part in (accuracy, cpu, capacity, scale, requests, shapes, payloads, footprint, validity, fast, healthy)
}
