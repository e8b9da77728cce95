"""The rows of docs/reference/limits.md, and for each limit of a resource a way to ask for just so much."""

import re
from pathlib import Path

from latbench.manifest.reader import parse_spec
from latbench.spec.size import json_bytes

_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "MB": 10**6}
_ROWS = re.findall(
    r"(?m)^\| ([^|]+) \| (([\d,]+) ?(\w*))[^|]*\|([^|]*)\|$",
    (Path(__file__).parents[2] / "docs/reference/limits.md").read_text(),
)
STATED = {what: int(number.replace(",", "")) * _UNITS.get(unit, 1) for what, _, number, unit, _ in _ROWS}
NUMBER = {what: number.replace(",", "") for what, _, number, _, _ in _ROWS}
REFUSER = {what: who.strip() for what, *_, who in _ROWS}
TARGET = {"name": "a", "url": "http://127.0.0.1:1"}


def benchmark(name="limit", **spec):
    head = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": name}}
    return head | {"spec": {"targets": [TARGET]} | spec}


def schedule(name="limit", **template):
    spec = {"schedule": "0 2 * * *", "template": benchmark(**template)["spec"]}
    return benchmark(name) | {"kind": "LatencyBenchmarkSchedule", "spec": spec}


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"a": value}
    return value


def _target(**fields):
    return benchmark(targets=[TARGET | fields])


def _server(**fields):
    return benchmark(targets=[{"name": "a", "vllm": {"model": "m", **fields}}])


def _workload(**fields):
    return benchmark(workload=fields)


def _stages(*stages, **load):
    return benchmark(load={"stages": list(stages), **load})


def _of_size(size):
    empty = parse_spec(_workload(extraBody={"a": ""})["spec"]).model_dump(exclude_none=True, exclude={"cancel", "run"})
    return _workload(extraBody={"a": "x" * (size - json_bytes(empty))})


RESOURCES = {
    "Targets": lambda n: benchmark(targets=[TARGET | {"name": f"t{at}"} for at in range(n)]),
    "Stages, each value of a sweep counted": lambda n: _stages({"rate": 1}, {"sweep": {"rate": [2] * (n - 1)}}),
    "Targets times stages, in a schedule or with `baseline.target`": lambda n: schedule(
        targets=[TARGET, TARGET | {"name": "b"}], load={"stages": [{"rate": 1}] * ((n + 1) // 2)}
    ),
    "Classes in a mix": lambda n: _workload(mix=[{"name": f"c{at}"} for at in range(n)]),
    "Objectives, of the benchmark or of a class": lambda n: benchmark(objectives=[{"metric": "e2e", "max": "1s"}] * n),
    "Headers of a target": lambda n: _target(headers=[{"name": f"h{at}", "value": "v"} for at in range(n)]),
    "Arguments of a managed server": lambda n: _server(args=["--flag"] * n),
    "Replicas of a managed server": lambda n: _server(replicas=n),
    "The spec as JSON, with its defaults and escapes": _of_size,
    "Levels of nesting, from the top of the document": lambda n: benchmark(podTemplate={"spec": nested(n - 3)}),
    "Rate": lambda n: _stages({"rate": n}),
    "Concurrency": lambda n: _stages({"concurrency": n}),
    "Workers of a target": lambda n: _stages({"rate": 1}, workers=n),
    "Any duration": lambda n: _stages({"rate": 1, "duration": f"{n}h"}),
    "Length of a stage that ends by count": lambda n: _stages({"rate": 1, "requests": n * 3600}),
    "Requests of a stage, every turn counted": lambda n: _stages(
        {"concurrency": 1, "requests": (n + 1) // 2, "workload": {"conversation": {"turns": 2}}}
    ),
    "Requests of all the stages that ramps join": lambda n: _stages(
        {"rate": 1, "rampTo": 900, "requests": 900}, {"rate": 900, "requests": n - 900}
    ),
    "Requests of a warm-up": lambda n: _stages({"rate": n / 1000}, warmup="1000s"),
    "Tokens of a prompt or a reply": lambda n: _workload(promptTokens=n, outputTokens=n),
    "Values of a weighted length": lambda n: _workload(
        promptTokens={"distribution": "Weighted", "values": [{"value": 9}] * n}
    ),
    "Turns of a conversation": lambda n: _workload(conversation={"turns": n}),
    "Groups of a shared prefix": lambda n: _workload(sharedPrefix={"tokens": 9, "groups": n}),
    "Name of a benchmark": lambda n: benchmark("n" * n),
    "Name of a schedule": lambda n: schedule("n" * n),
    "Name of a target, stage or class": lambda n: _target(name="n" * n),
    "Name of a model": lambda n: _target(model="é" * n),
    "A URL": lambda n: _target(url=f"{TARGET['url']}/".ljust(n, "p")),
    "Value of a header": lambda n: _target(headers=[{"name": "h", "value": "v" * n}]),
}


def names_limit(what, message):
    return re.search(rf"(?<!\d){NUMBER[what]}(?!\d)", message.replace(",", ""))
