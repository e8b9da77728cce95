"""What must hold after any trial, judged by the witness and the cluster, not by latbench's word."""

from datetime import datetime

from chaos.trial import NAME, PLAN
from support.cluster import conditions
from support.retries import HELD_UP

_PREFLIGHT_REQUESTS = 2
# From a deletion until the kubelet has ended the pods: their grace period.
_STOPPING_S = 5
_SHORTEST_REPLY_S = 1.2


def _stands(stage):
    """Whether it passed, or would have but for a worker that the busy test machine held up."""
    faults = [problem for problem in stage.problems if problem.effect in ("Invalid", "Failed")]
    excused = faults and all(problem.kind in HELD_UP for problem in faults)
    return stage.passed or bool(excused and not stage.requests.failed)


def _ending(status, target):
    if status["phase"] == "Passed":
        return "Passed"
    reason = conditions(status)["Passed"]["reason"]
    held_up = any(problem.kind in HELD_UP for stage in target.stages for problem in stage.problems) if target else False
    if reason != "InvalidMeasurement" or not held_up:
        return reason
    graver = [
        one.kind for stage in target.stages if not _stands(stage) for one in stage.problems if one.effect == "Failed"
    ]
    return "HeldUp" if all(map(_stands, target.stages)) else next(iter(graver), reason)


def _true_cause(trial, ending, status, target):
    if ending not in ("Passed", "HeldUp"):
        if ending not in trial.causes:
            yield f"it ended with {ending}, not {' or '.join(sorted(trial.causes)) or 'a pass'}: {status['message']}"
    elif not trial.may_pass:
        yield "it passed"
    elif [stage.name for stage in target.stages] != list(PLAN):
        yield "it passed without all of its stages"


def _sent_once(trial):
    for run in trial.runs:
        for name, (tokens, planned) in {"preflight": (1, _PREFLIGHT_REQUESTS), **PLAN}.items():
            if (count := len(trial.world.witness.requests(run, tokens))) > planned:
                yield f"{name} sent {count} requests of {planned}"


def _no_late_load(trial, status):
    # finishedAt is rounded down to the second.
    ends = {trial.run: datetime.fromisoformat(status["finishedAt"]).timestamp() + 1} if status else {}
    ends |= {run: at + _STOPPING_S for run, at in trial.deleted.items()}
    for run, end in ends.items():
        if (late_s := max((request.at for request in trial.world.witness.requests(run)), default=0) - end) > 0:
            yield f"load outlived its benchmark by {late_s:.1f} s"
    old = [request.at for run in trial.runs[:-1] for request in trial.world.witness.requests(run)]
    if old and trial.requests() and max(old) > trial.requests()[0].at:
        yield "the loads of two benchmarks overlapped"


def _was_hit(trial, requests):
    """A container that crashed comes back, and later stages may stand. A pod that was taken away does not."""
    if not trial.hit or trial.hit > requests[-1].at + _SHORTEST_REPLY_S:
        return False
    return trial.how != "SIGKILL" or requests[0].at < trial.hit < requests[-1].at


def _stages(trial, target):
    stages = {stage.name: stage for stage in target.stages}
    # The second stage starts only once the first is saved.
    if trial.requests("second") and not ("first" in stages and stages["first"].requests.sent == PLAN["first"][1]):
        yield "the finished first stage was lost"
    if len(stages) < trial.stages_done:
        yield f"the status showed {trial.stages_done} finished stages, and the result has {len(stages)}"
    for name, stage in stages.items():
        seen = trial.requests(name)
        if _stands(stage) and stage.server.missing:
            yield f"{name} has no server figures: {stage.server.missing}"
        if _stands(stage) and not len(seen) == stage.requests.succeeded == PLAN[name][1]:
            yield f"{name} passed with {stage.requests.succeeded} replies to {len(seen)} requests of {PLAN[name][1]}"
        if _stands(stage) and seen and _was_hit(trial, seen):
            yield f"{name} passed though a pod of its target was killed under it"


def _left_behind(trial, status):
    children = (body for kind in ("Pod", "ConfigMap") for body in trial.ns.find(kind, f"latbench.dev/benchmark={NAME}"))
    return {body["metadata"]["name"] for body in children} - set(status["resultConfigMaps"] if status else ())


def broken_promises(trial):
    """Returns how the trial ended, and each promise that it broke."""
    status = None
    if trial.run not in trial.deleted:
        trial.until(trial.is_finished, "Finished")
        status = trial.ns.status(NAME)
    trial.until(lambda: not _left_behind(trial, status), "its pods and ConfigMaps to go")
    broken = [*_sent_once(trial), *_no_late_load(trial, status)]
    if not status:
        return "Deleted", broken
    [target] = trial.ns.result(NAME).targets
    ending = _ending(status, target)
    return ending, [*broken, *_true_cause(trial, ending, status, target), *_stages(trial, target)]
