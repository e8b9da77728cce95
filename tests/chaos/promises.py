"""What must hold after any trial, judged by the witness and the cluster, not by latbench's word."""

import re
from collections import Counter
from datetime import datetime

from support.cluster import conditions
from support.retries import HELD_UP

# By stage: its output tokens, by which the witness knows it, and its requests. The last two run on without a break.
PLAN = {"first": (2, 4), "second": (3, 8), "third": (4, 9)}
_PREFLIGHT_REQUESTS = 2
# From a deletion until the kubelet has ended the pods: their grace period.
_STOPPING_S = 5


def of_stage(load, stage):
    return [request for request in load if request.tokens == PLAN[stage][0]]


def _stands(stage):
    """Whether it passed, or would have but for a worker that the busy test machine held up."""
    faults = [problem for problem in stage.problems if problem.effect in ("Invalid", "Failed")]
    excused = faults and all(problem.kind in HELD_UP for problem in faults)
    return stage.passed or bool(excused and not stage.requests.failed)


def _ending(status, result):
    if status["phase"] == "Passed":
        return "Passed"
    reason = conditions(status)["Passed"]["reason"]
    stages = [stage for target in result.targets for stage in target.stages]
    held_up = any(problem.kind in HELD_UP for stage in stages for problem in stage.problems)
    if reason != "InvalidMeasurement" or not held_up:
        return reason
    graver = [one.kind for stage in stages if not _stands(stage) for one in stage.problems if one.effect == "Failed"]
    return "HeldUp" if all(map(_stands, stages)) else next(iter(graver), reason)


def _true_cause(trial, ending, status, result):
    measured = [each for target in result.targets for each in (target, target.confirmation) if each]
    errors = {each.error.reason for each in measured if each.error}
    if untrue := ({ending} - {"Passed", "HeldUp"} | errors) - trial.true_reasons():
        wanted = " or ".join(sorted(trial.true_reasons())) or "a pass"
        yield f"it ended with {' and '.join(untrue)}, not {wanted}: {status['message']}"
    if ending in ("Passed", "HeldUp") and (errors or trial.findings or not trial.may_pass):
        yield "it passed"


def _sent_once(trial, result):
    plan = {"preflight": (1, _PREFLIGHT_REQUESTS), **trial.plan} if trial.plan else {}
    for run in trial.runs:
        for target in trial.names:
            loads = trial.world.witness.loads(run, target)
            if len(loads) > (asked := trial.loads_asked_for(target, result if run == trial.run else None)):
                yield f"{target} was loaded {len(loads)} times of {asked}"
            for name, (tokens, planned) in plan.items():
                count = max((sum(request.tokens == tokens for request in load) for load in loads), default=0)
                if count > planned:
                    yield f"{target}/{name} sent {count} requests of {planned}"


def _no_late_load(trial, status):
    # finishedAt is rounded down to the second.
    ends = {trial.run: datetime.fromisoformat(status["finishedAt"]).timestamp() + 1} if status else {}
    ends |= {run: at + _STOPPING_S for run, at in trial.deleted.items()}
    for run, end in ends.items():
        last = max((request.at for request in trial.sent(run)), default=0)
        if (late_s := last - max(end, trial.reconnected_at + _STOPPING_S)) > 0:
            yield f"load outlived its benchmark by {late_s:.1f} s"
    old = [request for run in trial.runs[:-1] for request in trial.sent(run)]
    for pod in {request.pod for request in old}:
        new = [request.at for request in trial.sent(trial.run) if request.pod == pod]
        if new and max(request.at for request in old if request.pod == pod) > new[0]:
            yield "the loads of two benchmarks overlapped"


def _was_hit(trial, load, requests):
    """A container that crashed comes back, and later stages may stand. A pod that was taken away does not."""
    if not trial.hit or not any(request.pod == trial.hit[0] and request.at < trial.hit[1] for request in load):
        return False
    _, hit_at = trial.hit
    if hit_at > requests[-1].at + 2 * trial.step_ms / 1000:  # The shortest reply.
        return False
    return trial.how != "SIGKILL" or requests[0].at < hit_at < requests[-1].at


def fixed_stages(trial, target, load):
    """`load` is what the witness saw of the measurement that `target` holds."""
    stages = {stage.name: stage for stage in target.stages}
    if target.passed and list(stages) != list(trial.plan):
        yield f"{target.name} passed without all of its stages"
    # The second stage starts only once the first is saved.
    has_first = "first" in stages and stages["first"].requests.sent == PLAN["first"][1]
    if "first" in trial.plan and of_stage(load, "second") and not has_first:
        yield f"{target.name}'s finished first stage was lost"
    if len(stages) < (shown := trial.stages_done.get(target.name, 0)):
        yield f"the status showed {shown} finished stages of {target.name}, and the result has {len(stages)}"
    for stage in filter(_stands, target.stages):
        name, seen, planned = f"{target.name}/{stage.name}", of_stage(load, stage.name), PLAN[stage.name][1]
        if stage.server.missing and not trial.may_lack_server_figures:
            yield f"{name} has no server figures: {stage.server.missing}"
        if not len(seen) == stage.requests.succeeded == planned:
            yield f"{name} passed with {stage.requests.succeeded} replies to {len(seen)} requests of {planned}"
        if seen and _was_hit(trial, load, seen):
            yield f"{name} passed though a pod of its target was killed under it"


def _notice_owed(status):
    """Words of its title, or None."""
    if status["phase"] == "Passed":
        return "has finished its comparison" if len(status["targets"]) > 1 else None
    if conditions(status)["Passed"]["reason"] == "Regressed":
        return "regressed"
    return {"Failed": "failed", "Error": "ended with an error"}.get(status["phase"])


def _notified(trial):
    """A run that was deleted unseen may have finished first, and so may have a notice too."""
    subject = f"{trial.ns.name}/{trial.name} "

    def titles():
        texts = [text.removeprefix(subject) for text in trial.world.webhook.taken("chaos") if text.startswith(subject)]
        return Counter(re.split("[:\n]", text)[0] for text in texts)

    owed = Counter(filter(None, map(_notice_owed, trial.finished.values())))
    trial.until(lambda: owed <= titles(), f"the notices {dict(owed)}")
    if (titles() - owed).total() > len(trial.deleted):
        yield f"it had the notices {dict(titles())}, not {dict(owed)}"


def _left_behind(trial, status):
    selector = f"latbench.dev/benchmark={trial.name}"
    children = (body for kind in ("Pod", "ConfigMap") for body in trial.ns.find(kind, selector))
    return {body["metadata"]["name"] for body in children} - set(status["resultConfigMaps"] if status else ())


def broken_promises(trial):
    """Returns how the trial ended, and each promise that it broke."""
    status = None
    if trial.run not in trial.deleted:
        trial.until(trial.is_finished, "Finished")
        status = trial.ns.status(trial.name)
        assert "resultConfigMaps" in status, f"it has no result: {status['message']}"
    trial.until(lambda: not _left_behind(trial, status), "its pods and ConfigMaps to go")
    result = status and trial.ns.result(trial.name)
    broken = [*_sent_once(trial, result), *_no_late_load(trial, status)]
    broken += _notified(trial) if trial.world.webhook else []
    if not status:
        return "Deleted", broken
    ending = _ending(status, result)
    return ending, [*broken, *_true_cause(trial, ending, status, result), *trial.broken_by(result)]
