"""Decides which notice a finished run or a stalled schedule gets, and what it says."""

import hashlib
import math

from latbench.errors import BadInput
from latbench.kube.api import Api, Object
from latbench.kube.history import ACCEPT, HISTORY_THREAD, load_history
from latbench.kube.status import BenchmarkStatus
from latbench.manifest.reader import parse_spec
from latbench.reasons import ProblemKind
from latbench.regression.findings import largest_first
from latbench.regression.history import History, RunRecord
from latbench.regression.record import unresolved
from latbench.regression.unjudged import NEW_BASELINE
from latbench.result.formatting import counted
from latbench.result.run import Result, Verdict
from latbench.spec.benchmark import GROUP, BenchmarkSpec
from latbench.spec.schedule import SCHEDULE_KIND
from latbench.verdict.diagnosis import diagnose, explain
from latbench.verdict.rules import SIMULATED
from latbench_operator.names import annotation, name_of
from latbench_operator.notices.notice import Notice
from latbench_operator.notices.outbox import Outbox
from latbench_operator.notices.report_link import report_url
from latbench_operator.settings import NoticeKind

NOTICES = f"{GROUP}/notices"
"""A schedule or benchmark gets no notices if this annotation is `off`."""
_MAX_REASONS = 5
_MAX_DIAGNOSIS_LINES = 3
_STALL_CHECK_S = 3600
_TITLES: dict[NoticeKind, str] = {
    "Regression": "regressed",
    "Recovery": "has recovered",
    "Failure": "failed",
    "Error": "ended with an error",
    "Comparison": "has finished its comparison",
}


def wants_notices(outbox: Outbox, subject: Object) -> bool:
    return bool(outbox.settings.channels_of(subject["metadata"]["namespace"])) and annotation(subject, NOTICES) != "off"


def _key(*parts: object) -> str:
    """Longer than a child's digest, as the notices of all namespaces share one."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _where(subject: Object) -> str:
    return f"{subject['metadata']['namespace']}/{name_of(subject)}"


def recovered_from(history: History, record: RunRecord, spec: BenchmarkSpec) -> RunRecord | None:
    """The earlier run whose regression, failure or error this one ends."""
    earlier = History(runs=[run for run in history.runs if run.key != record.key])
    if record.phase != "Passed" or unresolved(earlier.merged([record]), spec):
        return None
    last = next((run for run in reversed(earlier.runs) if run.phase != "Cancelled"), None)
    return unresolved(earlier, spec) or (last if last and last.phase != "Passed" and not last.accepted else None)


def _recovered_from(api: Api, schedule: Object, benchmark: Object, record: RunRecord) -> RunRecord | None:
    try:
        history = load_history(api, schedule["metadata"]["namespace"], name_of(schedule))
    except BadInput:  # The schedule stalls, which has a notice of its own.
        return None
    return recovered_from(history, record, parse_spec(benchmark["spec"], new=False))


def kind_of(verdict: Verdict, result: Result | None, has_recovered: bool) -> NoticeKind | None:
    if verdict.phase == "Cancelled":
        return None
    if result and result.regression and result.regression.outcome == "Regressed":
        return "Regression"
    if verdict.phase == "Error":
        return "Error"
    if verdict.phase == "Failed":
        return "Failure"
    if has_recovered:
        return "Recovery"
    return "Comparison" if result and len(result.targets) > 1 else None


def _diagnosis(result: Result) -> str:
    """Where the time went in the stage that regressed most, or else in the first target that did not pass."""
    findings = largest_first(result.regression.findings) if result.regression else []
    worst = next((finding for finding in findings if finding.outcome == "Regressed"), None)
    for target in result.targets:
        if worst and worst.target == target.name and (stage := target.stage(worst.stage) or target.capacity_stage):
            lines = diagnose(stage, target.setup)[:_MAX_DIAGNOSIS_LINES]
            return " ".join([f"{target.name}/{stage.name}:", *lines]) if lines else ""
        if not worst and not target.passed:
            return " ".join(f"{target.name}/{line}" for line in explain(target)[:_MAX_DIAGNOSIS_LINES])
    return ""


def _new_baseline_notes(verdict: Verdict) -> list[str]:
    return [note for note in verdict.notes if note.startswith(NEW_BASELINE)][:_MAX_REASONS]


def findings_of(verdict: Verdict, result: Result | None, ended: RunRecord | None) -> list[str]:
    """The gate's sentences name what changed in the set-up, and the verdict's name each fault's cause."""
    leading = []
    if result and result.regression and (verdict.passed or result.regression.outcome == "Regressed"):
        leading += result.regression.reasons or [result.regression.summary]
    recommendation = [result.comparison.recommendation] if result and result.comparison else []
    reasons = list(dict.fromkeys(leading + verdict.reasons))
    findings = reasons[:_MAX_REASONS]
    if len(reasons) > _MAX_REASONS:
        findings.append(f"The result has {counted(len(reasons) - _MAX_REASONS, 'more finding')}.")
    if result and verdict.phase == "Failed" and (diagnosis := _diagnosis(result)):
        findings.append(diagnosis)
    findings = recommendation + findings if verdict.passed else findings + recommendation
    if ended:
        findings.append(f"Before, in {ended.name}: {ended.summary or ended.reason}")
        findings += _new_baseline_notes(verdict)
    return findings + [note for note in verdict.notes if note == SIMULATED]


def title_of(kind: NoticeKind, verdict: Verdict) -> str:
    """To follow the name of the schedule or benchmark."""
    if kind == "Recovery" and _new_baseline_notes(verdict):  # The server may be as slow as it was.
        return "passes again, with a new baseline"
    return _TITLES[kind] + (f": {verdict.reason}" if kind in ("Failure", "Error") else "")


def _with_whereabouts(notice: Notice, outbox: Outbox, benchmark: Object, status: BenchmarkStatus) -> Notice:
    namespace, name = benchmark["metadata"]["namespace"], name_of(benchmark)
    command = "latbench report" if status.result_config_maps else "kubectl describe lb"
    details = [f"Details: {command} {name} -n {namespace}"]
    archived = next((condition for condition in status.conditions if condition.type == "Archived"), None)
    url = None
    if status.archive and archived and archived.reason in ("Archived", ProblemKind.RECORDS_NOT_ARCHIVED):
        details.append(f"Archived in {status.archive.location}")
        url = report_url(status.archive.location, namespace, outbox.settings.report_urls)
    elif archived:
        details.append(f"Archiving {archived.message}")
    return Notice.model_validate(notice.stored() | {"details": details + notice.details, "reportUrl": url})


def notify_of_run(
    api: Api,
    outbox: Outbox,
    benchmark: Object,
    status: BenchmarkStatus,
    result: Result | None,
    schedule: Object | None,
    record: RunRecord | None,
) -> None:
    """`record` is what the history of `schedule` will keep of the run."""
    verdict = result.verdict if result else Verdict.model_validate(status.verdict)
    ended = None
    if schedule and record and verdict.passed:
        ended = HISTORY_THREAD.submit(_recovered_from, api, schedule, benchmark, record).result()
    if not (kind := kind_of(verdict, result, ended is not None)):
        return
    subject = schedule or benchmark
    title = f"{_where(subject)} {title_of(kind, verdict)}"
    notice = Notice(kind=kind, title=title, findings=findings_of(verdict, result, ended))
    if schedule and kind == "Regression":
        where = f"{name_of(schedule)} -n {schedule['metadata']['namespace']}"
        notice.details = [f"To accept it: kubectl annotate lbs {where} --overwrite {ACCEPT}={name_of(benchmark)}"]
    key = _key(benchmark["metadata"]["uid"], benchmark["spec"]["run"])
    outbox.add(_with_whereabouts(notice, outbox, benchmark, status), key, subject, benchmark)


def stall_of(schedule: Object) -> Object | None:
    conditions = schedule.get("status", {}).get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == ("Stalled", "True")), None)


def notify_of_stall(api: Api, outbox: Outbox, namespace: str, name: str) -> float:
    """Returns the seconds until the next pass. The outbox forgets a sent notice after a day, so it comes daily."""
    schedule = api.get(SCHEDULE_KIND, namespace, name)
    if not schedule or not wants_notices(outbox, schedule) or not (stall := stall_of(schedule)):
        return math.inf
    notice = Notice(
        kind="Error",
        title=f"{_where(schedule)} cannot start runs: {stall['reason']}",
        findings=[schedule["status"].get("message", "")],
        details=[f"Details: kubectl describe lbs {name} -n {namespace}"],
    )
    outbox.add(notice, _key(schedule["metadata"]["uid"], stall["lastTransitionTime"]), schedule)
    return _STALL_CHECK_S
