"""What the tuner found, as lines, a table, a chart, and the winner's settings to paste."""

import json
import math
from collections.abc import Iterator
from typing import Any

import yaml

from latbench.report.charts import Chart, ChartSeries, DotStyle
from latbench.report.tables import Row
from latbench.result.base import clip
from latbench.result.formatting import cost_heading, counted, number
from latbench.result.run import Result, Setup, TargetResult
from latbench.result.tuning import Agreement, Setting, Tuning
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.managed import ManagedServer
from latbench.spec.tune_grid import sets_parallel_sizes
from latbench.tuning.candidates import BASELINE, describe_changes, with_changes
from latbench.verdict.cost import rent_per_s, request_price, unknown_gpu_count

_EVIDENCE = {
    "Confirmed": "confirmed",
    "Screened": "screening",
    "Predicted": "predicted",
    "Failed": "failed",
    "NotTried": "not tried",
}
_SERIES: dict[str, tuple[int, DotStyle]] = {
    "predicted": (7, "burst"),
    "screening": (0, "failed"),
    "confirmed": (0, "passed"),
    "baseline": (8, "passed"),
    "winner": (1, "capacity"),
}
"""The colour and the dot of each kind of candidate. Later ones are drawn on top."""


def _describe_agreement(agreement: Agreement) -> str:
    figures = (
        f"{agreement.share:.0%} of its greedy replies to {counted(agreement.prompts, 'prompt')} match the baseline's,"
        f" which matches itself on {agreement.baseline_share:.0%}"
    )
    return f"its answers differ, so check their quality first: {figures}" if agreement.differs else figures


def _yaml(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, width=math.inf).rstrip()


class TuningView:
    """One target's tuning. The settings are read from the result, as the tuner's own lists may change by release."""

    def __init__(self, spec: BenchmarkSpec, target: TargetResult, tuning: Tuning) -> None:
        self.target, self.tuning, self._spec = target, tuning, spec
        self._target_spec = next(each for each in spec.targets if each.name == target.name)

    def _changes(self, candidate: int) -> list[tuple[Setting, str]]:
        chosen = zip(self.tuning.settings, self.tuning.candidates[candidate].choices, strict=True)
        return [(setting, setting.values[choice]) for setting, choice in chosen if choice >= 0]

    def _label(self, candidate: int) -> str:
        return describe_changes(self._changes(candidate))

    def _tries_speculation_on_synthetic_text(self) -> bool:
        words = {word for setting in self.tuning.settings for word in setting.name.lower().replace("_", "-").split("-")}
        is_tried = bool(words & {"spec", "speculative", "draft"})
        return is_tried and not self._spec.workload.dataset

    def lines(self) -> Iterator[str]:
        tuning = self.tuning
        compared = tuning.gain.candidate if tuning.gain else tuning.winner
        yield tuning.message
        if compared:
            yield f"{'winner' if compared == tuning.winner else 'best other settings'}: {self._label(compared)}"
            unchecked = "its replies could not be compared with the baseline's"
            yield _describe_agreement(tuning.agreement) if tuning.agreement else unchecked
        others = {each.candidate: each.agreement for each in tuning.trials if each.candidate != compared}
        for candidate, agreement in others.items():
            if agreement and agreement.differs:
                yield f"not chosen: {self._label(candidate)}: {_describe_agreement(agreement)}"
        if self._tries_speculation_on_synthetic_text():
            yield "speculation needs natural text, and this workload is synthetic; set workload.dataset to judge it"
        counts = {name: sum(each.evidence == key for each in tuning.candidates) for key, name in _EVIDENCE.items()}
        minutes = number(sum(trial.seconds for trial in tuning.trials) / 60)
        yield (
            f"{counted(len(tuning.candidates), 'candidate')} in {minutes} minutes,"
            f" with {counted(len(tuning.trials), 'start')} of the server: "
            + ", ".join(f"{name} {count}" for name, count in counts.items() if count)
        )
        yield from (f"failed: {self._label(each.candidate)}: {each.failure}" for each in tuning.trials if each.failure)

    def _cost_line(self) -> tuple[str, float, float]:
        """The cost's heading, and the two terms of `fixed / rate + each`. All candidates use the same GPUs."""
        stage, price, server = self.target.capacity_stage, self._target_spec.price, self._target_spec.managed
        per_request = request_price(stage, price) if stage and price and not unknown_gpu_count(self.target) else None
        if stage and price and per_request is not None:
            heading = cost_heading("Cost of 1,000 requests", self._spec.currency)
            return heading, 1000 * rent_per_s(stage, price, self.target.setup), 1000 * per_request
        setup = self.target.setup
        gpus = (setup.gpus_per_replica or (server and server.gpus) or 1) * (setup.replicas or 1)
        return "GPU-seconds a request", gpus, 0

    def _role(self, candidate: int) -> str:
        if candidate == self.tuning.winner:
            return "winner"
        return "baseline" if candidate == BASELINE else _EVIDENCE[self.tuning.candidates[candidate].evidence]

    def rows(self) -> list[Row]:
        """The winner and the baseline, and then the others by their capacity."""
        heading, fixed, each = self._cost_line()
        candidates, rows = self.tuning.candidates, []
        leading = (self.tuning.winner, BASELINE)
        for index in sorted(range(len(candidates)), key=lambda at: (at not in leading, -(candidates[at].rate or 0))):
            own = candidates[index]
            changes = {setting.name: clip(value, 40) for setting, value in self._changes(index)}
            row: Row = {
                "Candidate": self._role(index) if index in leading else str(index),
                **{setting.name: changes.get(setting.name, "") for setting in self.tuning.settings},
                "Evidence": _EVIDENCE[own.evidence],
                "Requests/s": number(own.rate),
                heading: number(fixed / own.rate + each) if own.rate else "",
                "Median E2E, ms": number(own.e2e_ms),
            }
            rows.append(row)
        return rows

    def charts(self) -> list[Chart]:
        heading, fixed, each = self._cost_line()
        series = {name: ChartSeries(name=name, colour=_SERIES[name][0], points=[], dots=[]) for name in _SERIES}
        for index, own in enumerate(self.tuning.candidates):
            if own.rate and own.e2e_ms:
                role = self._role(index)
                series[role]["dots"].append((own.e2e_ms, fixed / own.rate + each, _SERIES[role][1], self._label(index)))
        chart = Chart(
            title="Each candidate at its capacity: lower is cheaper",
            scale="linear",
            xLabel="Median E2E, ms",
            yLabel=heading,
            yKind="latency",
            series=[own for own in series.values() if own["dots"]],
        )
        return [chart] if chart["series"] else []

    def settings_to_paste(self) -> dict[str, str]:
        """YAML, by where it goes. Empty where the baseline wins."""
        if not (self.tuning.winner and self._target_spec.managed):
            return {}
        changes = self._changes(self.tuning.winner)
        server = with_changes(self._target_spec.managed, changes)
        fields = server.model_dump(include={"model", "gpus", "replicas", "args", "env"}, exclude_none=True)
        values, deployment = _yaml({"pools": {self.target.name: fields}}), _yaml(_deployment(server, self.target.setup))
        if removed := [setting.name for setting, value in changes if setting.kind == "Flag" and value == "false"]:
            values += f"\n# Also remove from the args that all pools share: {json.dumps(removed)}"
        if server.pod_template:
            deployment += "\n# Also add what your podTemplate sets."
        where = "In a Deployment" if server.model else f"To add to the container of {server.original}"
        return {"In a values file, in place of tune": values, where: deployment}


def _deployment(server: ManagedServer, setup: Setup) -> dict[str, Any]:
    """Of a copy, only what is added to the original's container. Its replicas are not the original's."""
    launch, args = server.launch, server.args or []
    if server.gpus and (server.gpus > 1 or server.original) and not sets_parallel_sizes(launch, args):
        # A copy's other parallel sizes may take some of its GPUs.
        size = (setup.flags.get(launch.tensor_parallel_flag) or str(server.gpus)).split()[-1]
        args = [f"{launch.tensor_parallel_flag}={size}", *args]
    container: dict[str, Any] = {"name": launch.container}
    if server.model:
        container |= {"image": server.image or setup.image or launch.image, "command": list(launch.command)}
        args = [server.model, *launch.args, *args]
    gpus = server.gpus or (1 if server.model else None)
    resources = {"limits": {server.gpu_resource or "nvidia.com/gpu": gpus}} if gpus else None
    container |= {
        name: part for name, part in {"args": args, "env": server.env, "resources": resources}.items() if part
    }
    if not server.model:
        return container
    container["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    pod = {"containers": [container], "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
    return {"spec": {"replicas": server.replicas, "template": {"spec": pod}}}


def tuning_views(result: Result) -> dict[str, TuningView]:
    """By the target's name."""
    tuned = [(target, target.tuning) for target in result.targets if target.tuning]
    return {
        target.name: TuningView(BenchmarkSpec.model_validate(result.spec), target, tuning) for target, tuning in tuned
    }
