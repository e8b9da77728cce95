"""The kinds of run besides one target with fixed stages, each with the promises that only it makes."""

import csv
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from chaos.promises import PLAN, fixed_stages, of_stage
from chaos.trial import Trial
from latbench.result.run import Result
from latbench.spec.benchmark import KIND
from support.cluster import conditions

_SLOW = {"name": "X-Delay", "value": "0.8"}
# A gate does not judge a rate that had no warm-up.
_ONE_AT_A_TIME = {"second": {"concurrency": 1, "requests": PLAN["second"][1]}}
_ONE_STAGE = {"second": PLAN["second"]}
_TWO_STAGES = {name: PLAN[name] for name in ("first", "second")}
_TWO_STAGE_MILESTONES = tuple(milestone for milestone in Trial.milestones if milestone != "third")


class Comparison(Trial):
    """Two targets with prices, at once or in turn."""

    names, plan, milestones = ("llm", "dear"), _TWO_STAGES, _TWO_STAGE_MILESTONES

    def set_up(self):
        self.workers, self.parallelism = 1, self.draw.choice([1, 2])
        self.aim = self.draw.choice(self.names), 0

    def spec(self):
        spec = super().spec()
        for target, price in zip(spec["targets"], (1, 10), strict=True):
            target["price"] = {"perGpuHour": price, "gpus": 1}
        return spec | {"parallelism": self.parallelism}

    def broken_by(self, result):
        yield from super().broken_by(result)
        winner = result.comparison and result.comparison.winner
        cancelled = result.verdict.phase == "Cancelled"
        if winner and cancelled and any(len(target.stages) < len(self.plan) for target in result.targets):
            yield f"{winner} won a comparison that was cut short"
        for target in result.targets:
            # No target of a cancelled run is marked as passed, even if the cancel came after its last stage.
            may_win = all(stage.passed for stage in target.stages) if cancelled else target.passed
            if target.name == winner and not may_win:
                yield f"{winner} won, and did not pass"
        if result.verdict.passed and winner != "llm":
            yield f"it passed with {winner} as the winner"


class Rerun(Comparison):
    """A comparison that has finished, of which one target is measured again. The fault comes in the second run."""

    def set_up(self):
        super().set_up()
        self.parallelism, self.aim = 2, (self.aim[0], 1)

    def apply(self):
        super().apply()
        self.until(self.is_finished, "the first run")
        self.earlier = self.ns.result(self.name)
        assert all(target.ended for target in self.earlier.targets), self.earlier.verdict.reasons
        self.ns.patch(KIND, self.name, spec={"run": 2, "rerun": {"targets": [self.aim[0]]}})
        self.start_clock()

    def loads_asked_for(self, target, result):
        return 2 if target == self.aim[0] else 1

    def broken_by(self, result):
        yield from super().broken_by(result)
        for before, after in zip(self.earlier.targets, result.targets, strict=True):
            if after.name != self.aim[0] and not (after.kept_from and after.stages == before.stages):
                yield f"{after.name}'s stages were not kept"
            if after.name == self.aim[0] and after.stages and after.started < before.ended:
                yield f"{after.name} has the first run's stages"

    def measured_load(self, target):
        return self.requests() if target == self.aim[0] else super().measured_load(target)


class Search(Trial):
    """The server takes every load up to the search's limit, so a load that is found to fail is a false finding."""

    milestones = ("applied", "load pods", "preflight", "request 4", "request 12", "request 30", "request 60")
    step_ms = 300
    plan: ClassVar = {}
    search = (("by", "Concurrency"), ("max", 4), ("timeLimit", "90s"))

    def set_up(self):
        self.workers = 1

    def spec(self):
        spec = super().spec()
        del spec["load"]["stages"]
        spec["load"]["search"] = dict(self.search) | {"tolerance": 0.5}
        spec["workload"]["outputTokens"] = 2
        return spec | {"objectives": [{"metric": "ttft", "percentile": 50, "max": "3s"}]}

    def has_reached_milestone(self):
        if self.milestone.startswith("request"):
            return len(self.requests()) >= int(self.milestone.split()[1])
        return super().has_reached_milestone()

    def false_capacity(self, target):
        if target.capacity.first_failing:
            yield f"it passed with a limit that the server does not have: {target.capacity.message}"
        stage, loads = target.capacity_stage, self.loads(target.name)
        window = stage.window.start - stage.window.warmup_seconds - 1, stage.window.drained
        seen = [request for load in loads for request in load if window[0] <= request.at <= window[1]]
        if self.hit and any(request.pod == self.hit[0] for request in seen):
            # A container that crashed comes back, and the search then repeats its probe on all of the replicas.
            is_back = self.how == "SIGKILL" and self.hit[1] < seen[0].at
            if self.hit[1] < seen[-1].at and not is_back:
                yield f"{stage.name} gave the capacity, though a pod of its target was killed under it"
        if len(seen) < stage.requests.succeeded:
            yield f"{stage.name} passed with {stage.requests.succeeded} replies to {len(seen)} requests"
        if self.kind != "service" and len({request.pod for request in seen}) < self.replicas:
            yield f"{stage.name} gave the capacity of {self.replicas} replicas, and fewer served it"

    def broken_by(self, result):
        [target] = result.targets
        if len(target.stages) < (shown := self.stages_done.get(target.name, 0)):
            yield f"the status showed {shown} finished probes, and the result has {len(target.stages)}"
        if result.verdict.passed:
            yield from self.false_capacity(target)
            if (seen := len(self.sent(self.run))) > target.totals.everything.requests:
                yield f"the witness saw {seen} requests, and the result counts {target.totals.everything.requests}"


class Tuning(Search):
    """The baseline crashes as it starts, and the one other candidate is sound. So that candidate must win."""

    step_ms = 20
    search = (("max", 4), ("timeLimit", "20s"))
    milestones = ("applied", "load pods", "preflight", "request 4", "request 12", "request 30")

    def set_up(self):
        self.kind, self.workers, self.aim = "vllm", 1, ("llm", self.draw.randrange(2))

    def managed(self, **fields):
        fixed = {"--max-num-seqs": [False], "--max-num-batched-tokens": [False]}
        tune = {"env": {"CRASHES": ["yes", "no"]}, "args": fixed}
        return super().managed(env=[{"name": "CRASHES", "value": "yes"}], tune=tune, **fields)

    def true_reasons(self):
        """Where a fault leaves no winner, the baseline's crash is the target's error."""
        return self.causes and self.causes | {"ServerOutOfMemory"}

    def loads_asked_for(self, target, result):
        """A screening and a confirmation, and once more each one that a fault cut short."""
        return 2 + bool(self.causes)

    def broken_by(self, result):
        [target] = result.targets
        blamed = [trial.failure for trial in target.tuning.trials if trial.candidate and trial.failure]
        if blamed and self.how != "SIGKILL":
            yield f"the sound candidate was blamed: {blamed[0]}"
        if len(target.tuning.trials) < len(self.loads("llm")) - bool(self.causes):
            yield f"{len(self.loads('llm'))} servers were measured, and {len(target.tuning.trials)} trials are kept"
        if result.verdict.passed:
            yield from self.false_capacity(target)
            if not (target.tuning.winner and target.tuning.finished):
                yield f"it passed with no winner: {target.tuning.message}"


class Failure(Trial):
    """It misses an objective, and so is always owed a notice. The fault comes as it ends."""

    plan, milestones = _ONE_STAGE, ("last request", "Collecting", "finished")
    findings = frozenset({"ObjectiveMissed"})

    def set_up(self):
        self.workers, self.delay_s = 1, self.delay_s / 4

    def spec(self):
        return super().spec() | {"objectives": [{"metric": "ttft", "percentile": 50, "max": "1ms"}]}

    def has_reached_milestone(self):
        if self.milestone == "last request":
            return super().has_reached_milestone()
        status = self.world.watched.get(self.uid, {}).get("status", {})
        return any(target["phase"] == self.milestone for target in status.get("targets", []))


class Confirmation(Trial):
    """It is far slower than its baseline, an earlier benchmark. The fault comes in either of its two measurements."""

    plan, stage_loads, step_ms = _ONE_STAGE, _ONE_AT_A_TIME, 150
    milestones = ("load pods", "preflight", "second", "last request")
    findings = frozenset({"Regressed"})

    def set_up(self):
        self.workers, self.aim = 1, ("llm", self.draw.choice([0, 1, 1]))

    def spec(self):
        spec = super().spec()
        spec["targets"][0]["headers"].append(_SLOW)
        return spec | {"baseline": {"benchmark": "before"}}

    def apply(self):
        self.runs = ["before"]
        self.ns.create(KIND, "before", spec=Trial.spec(self))
        self.runs = []
        status = self.until(lambda: "finishedAt" in (status := self.ns.status("before")) and status, "the baseline")
        assert status["phase"] == "Passed", status["message"]
        super().apply()

    def true_reasons(self):
        """A fault in the second measurement leaves the regression unconfirmed."""
        return super().true_reasons() | ({"Unconfirmed"} if self.causes else set())

    def loads_asked_for(self, target, result):
        return 2

    def broken_by(self, result):
        [target], loads = result.targets, self.loads("llm")
        yield from fixed_stages(self, target, loads[0] if loads else [])
        if len(loads) == 2 and not (target.stages and target.confirmation):
            yield "it was measured twice, and the result lacks one of them"
        if (second := target.confirmation) and second.stages:
            yield from fixed_stages(self, second, loads[-1])
        if result.verdict.reason == "Regressed" and not (second and second.stages):
            yield "the alarm stands on one measurement"


class Rounds(Trial):
    """One target is far slower than the other, which is its baseline. The fault comes in any round."""

    names, patience_s = ("llm", "slow"), 600
    plan, stage_loads, step_ms = _ONE_STAGE, _ONE_AT_A_TIME, 150
    milestones, findings = Confirmation.milestones, Confirmation.findings
    max_rounds = 6

    def set_up(self):
        self.workers, self.aim = 1, (self.draw.choice(self.names), self.draw.randrange(4))

    def is_managed(self, target):
        return self.kind == "vllm"

    def spec(self):
        spec = super().spec()
        spec["targets"][1]["headers"].append(_SLOW)
        return spec | {"baseline": {"target": "llm", "maxRounds": self.max_rounds}}

    def loads_asked_for(self, target, result):
        if not result:
            return self.max_rounds
        return sum(len(each.rounds or []) for each in result.targets if each.name == target)

    def broken_by(self, result):
        planned = PLAN["second"][1]
        for target in result.targets:
            whole = sum(len(of_stage(load, "second")) == planned for load in self.loads(target.name))
            compared = sum(not each.left_out for each in target.rounds or [])
            if not whole - bool(self.causes) <= compared <= whole:
                yield f"{target.name} was sent {whole} whole rounds, and {compared} are compared"
        spans = sorted((load[0].at, load[-1].at) for name in self.names for load in self.loads(name))
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            yield "two rounds overlapped"


class Archive(Trial):
    """The archive is a volume, which is a folder of this machine. Half of the runs archive their records too."""

    plan, milestones = _TWO_STAGES, ("first", "second", "last request", "archiving", "archiving", "archiver")

    def set_up(self):
        self.workers, self.records = 1, self.draw.random() < 0.5
        self.folder = Path(tempfile.mkdtemp(prefix="chaos-archive-"))
        self.folder.chmod(0o777)
        claim = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = claim | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(self.folder)}}
        self.volume = self.api.create({"kind": "PersistentVolume", "metadata": {"name": self.ns.name}, "spec": volume})
        claim |= {"volumeName": self.ns.name, "resources": {"requests": {"storage": "1Gi"}}}
        self.ns.create("PersistentVolumeClaim", "archive", spec=claim)

    def spec(self):
        archive = {"persistentVolumeClaim": {"claimName": "archive"}, "records": self.records}
        spec = super().spec()
        # It would otherwise end before a fault could hit it.
        late = {"name": "archiver", "command": ["sh", "-c", 'sleep 6; exec latbench "$@"', "--"]}
        spec["podTemplate"]["spec"]["containers"].append(late)
        return spec | {"archive": archive}

    def has_reached_milestone(self):
        if self.milestone == "archiving":
            return "archive" in self.world.watched.get(self.uid, {}).get("status", {})
        return self.running("archiver") if self.milestone == "archiver" else super().has_reached_milestone()

    def broken_by(self, result):
        yield from super().broken_by(result)
        status = self.ns.status(self.name)
        archived, [target] = conditions(status)["Archived"], result.targets
        # Only a coordinator that reaches its end can upload the records.
        lost_records = archived["reason"] == "RecordsNotArchived" and self.records and not result.verdict.passed
        if archived["status"] != "True" and not lost_records:
            if archived["reason"] not in self.causes:
                yield f"it was not archived: {archived['reason']}: {archived['message']}"
            return
        folder = self.folder / status["archive"]["location"].removeprefix("archive:/")
        if Result.model_validate_json((folder / "result.json").read_text()) != result:
            yield "the archived result is not the cluster's"
        if not (folder / "report.html").read_text().rstrip().endswith("</html>"):
            yield "the archived report is cut short"
        if self.records and not lost_records and target.passed:
            with (folder / "records-llm.csv").open() as file:
                if (rows := len(list(csv.DictReader(file)))) != target.totals.measured.requests:
                    yield f"the archive has {rows} records of {target.totals.measured.requests} requests"

    def discard(self):
        super().discard()
        self.api.delete(self.volume)
        shutil.rmtree(self.folder, ignore_errors=True)
