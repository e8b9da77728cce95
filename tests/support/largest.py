"""The largest spec that is allowed, and the most that a run of it can measure, with text that is costly to store."""

import random
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from latbench.analysis.percentiles import CURVE
from latbench.analysis.turn_groups import MAX_SINGLE_TURNS
from latbench.capacity.estimate import _CURVE_RATE_SHARES, _STORED_LENGTHS
from latbench.capacity.guided import MAX_CHECKS, MAX_RAMP_PROBES
from latbench.manifest.reader import parse_spec
from latbench.result.base import MAX_TEXT, Data
from latbench.result.capacity import Capacity
from latbench.result.run import TargetResult
from latbench.spec.size import json_bytes
from support.limits import STATED
from support.modelled import modelled_target

STAGES = STATED["Stages, each value of a sweep counted"]
CLASSES = STATED["Classes in a mix"]
TURNS = STATED["Turns of a conversation"]
OBJECTIVES = STATED["Objectives, of the benchmark or of a class"]
PODS = STATED["Pods that are scraped"]
_ITEMS = {
    "stages": STAGES,
    "classes": CLASSES,
    "turns": MAX_SINGLE_TURNS,
    "objectives": OBJECTIVES,
    "curve": len(CURVE),
}
_ITEMS |= {"errors": STATED["Kinds of error in a stage"] + 1, "timeline": 60, "replicas": PODS, "nodes": PODS}
_ITEMS |= {"args": 128, "log": 20, "problems": 12, "roles": 2}
# The largest spec has no search. Rounds and a confirmation are joined to a target from measurements of their own.
_NOT_MEASURED = ("capacity", "rounds", "confirmation")
_NOT_IN_A_TURN = {"objectives": [], "session_ms": None, "wait_ms": None, "sessions": None}
# Four bytes in UTF-8 or twelve when escaped, and six at the API server. Drawn at random, they hardly compress.
COSTLY = [*map(chr, range(0x20000, 0x20200)), *'<>&"\\' * 100]


def longest_name(prefix, number):
    return f"{prefix}{number}".ljust(STATED["Name of a target, stage or class"], "n")


def largest_spec():
    """Its bulk is many small fields, as the API server keeps each field's name a second time."""
    goals = [{"metric": "ttft", "percentile": 90 + at, "max": "1ms"} for at in range(OBJECTIVES)]
    spec = {
        "targets": [
            {"name": longest_name("t", at), "url": f"http://host-{at}", "price": {"perGpuHour": 1 + at}}
            for at in range(STATED["Targets"])
        ],
        "workload": {
            "conversation": {"turns": TURNS},
            "mix": [{"name": longest_name("c", at), "objectives": goals} for at in range(CLASSES)],
            "extraBody": (bulk := {}),
        },
        "load": {"stages": [{"name": longest_name("s", at), "rate": 1 + at} for at in range(STAGES)], "workers": 1},
        "objectives": goals,
        "demand": {"rate": 100},
    }
    room = STATED["The spec as JSON, with its defaults and escapes"] - json_bytes(parse_spec(spec).model_dump())
    bulk.update({f"{at:04x}": {"a": 0} for at in range(room // len('"0000":{"a":0},'))})
    return spec


def _filled(kind, field, draw, top):
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Annotated, Union, UnionType):
        return _filled(next(part for part in parts if part is not NoneType), field, draw, top)
    if origin is Literal:
        return draw.choice(parts)
    if origin is list:
        # Only a stage's own latencies have curves, and a turn has no objectives and no figures of sessions.
        count = 0 if field == "curve" and not top else _ITEMS.get(field, 5)
        items = [_filled(parts[0], field, draw, top and field not in ("classes", "turns")) for _ in range(count)]
        return [item | _NOT_IN_A_TURN for item in items] if field == "turns" else items
    if origin is dict and get_origin(parts[0]) is Literal:
        return {key: _filled(parts[1], field, draw, top) for key in get_args(parts[0])}
    if origin is dict:
        return {f"label{at}": _filled(str, field, draw, top) for at in range(5)}
    if issubclass(kind, Data):
        fields = {name: one for name, one in kind.model_fields.items() if name not in _NOT_MEASURED}
        top = top and field != "client"
        return {name: _filled(one.annotation, name, draw, top) for name, one in fields.items()}
    if kind is str and field in ("name", "kind", "error_kind", "nodes", "reason"):
        return draw.randbytes(3).hex().rjust(63, "n")
    if kind is str:
        return "".join(draw.choices(COSTLY, k=MAX_TEXT))
    return {bool: True, int: draw.randrange(10**6), float: draw.uniform(1, 1e4)}[kind]


def fullest_target(name, seed=0):
    """Every field of the result's models is set, so one that is added later is counted too."""
    target = TargetResult.model_validate(_filled(TargetResult, "", random.Random(seed), True))
    for number, stage in enumerate(target.stages):
        stage.name = longest_name("s", number)
    return target.model_copy(update={"name": name})


def fullest_capacity():
    """A search's model with every class, objective and probe that there can be."""
    draw = random.Random(0)

    def point(**fields):
        return {"rate": draw.uniform(1, 1e4), "predictedMs": draw.uniform(1, 1e4)} | fields

    capacity = modelled_target("any", 1, 1).capacity.stored()
    model = capacity["model"]
    tables = ("promptTokens", "cachedTokens", "outputTokens")
    model["classes"] = [
        {"weight": 1} | {name: sorted(draw.choices(range(10**6), k=_STORED_LENGTHS)) for name in tables}
        for _ in range(CLASSES)
    ]
    stages = [f"probe-{at}-rate-{draw.uniform(1, 1e4):g}" for at in range(MAX_RAMP_PROBES + MAX_CHECKS)]
    model["objectives"] = [
        model["objectives"][0]
        | {
            "name": f"p99.9 TTFT of {longest_name('c', at)} within 1000ms",
            "probes": [point(stage=stage, measuredMs=draw.uniform(1, 1e4)) for stage in stages],
            "curve": [point() for _ in _CURVE_RATE_SHARES],
        }
        for at in range(OBJECTIVES * (CLASSES + 1))
    ]
    return Capacity.model_validate(capacity)
