"""JUnit XML: a test for the verdict, and one for each stage, objective and gated figure."""

from collections.abc import Iterator
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from latbench.regression.formatting import describe_finding, label
from latbench.report.remarks import target_remarks
from latbench.result.formatting import (
    describe_successes,
    is_inconclusive,
    objective_name,
    objective_views,
)
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.stage import StageResult

Mark = Literal["failure", "error", "skipped"] | None
"""The XML element that marks a test case. A case that passed has none."""
_FINDING_MARKS: dict[str, Mark] = {"Regressed": "failure", "Undecided": "skipped"}


class Case(NamedTuple):
    name: str
    mark: Mark
    text: str


def _stage_cases(stage: StageResult, remarks: list[str], is_probe: bool) -> Iterator[Case]:
    def mark(passed: bool) -> Mark:
        if is_probe or (stage.valid and not stage.judged):
            return "skipped"
        if not stage.valid or is_inconclusive(stage):
            return "error"
        return None if passed else "failure"

    counts = f"{describe_successes(stage.requests)} requests succeeded"
    yield Case(stage.name, mark(stage.passed), "\n".join([counts, *remarks]))
    for view in objective_views(stage):
        where = f"{stage.name}, {view.part}" if view.part else stage.name
        objective_mark = "skipped" if view.state == "undecided" else mark(view.state == "met")
        yield Case(f"{where}: {objective_name(view.objective)}", objective_mark, view.text)


def _target_cases(result: Result, target: TargetResult) -> Iterator[Case]:
    if target.error:
        yield Case("measurement", "error", f"{target.error.reason}: {target.error.message}")
    if target.capacity:
        capacity_stage = target.capacity_stage
        undecided = target.interrupted or (capacity_stage and is_inconclusive(capacity_stage))
        missed: Mark = "error" if undecided else "failure"
        yield Case("capacity", None if target.passed else missed, target.capacity.message)
    remarks = list(target_remarks(target))
    for stage in target.stages:
        texts = [remark.text for remark in remarks if remark.stage is stage]
        yield from _stage_cases(stage, texts, is_probe=target.capacity is not None)
    if not result.regression:
        return
    for unjudged in result.regression.unjudged or []:
        if unjudged.target == target.name:
            yield Case(f"{unjudged.stage}: against the baseline", "error", unjudged.cause)
    for finding in result.regression.findings:
        if finding.target == target.name:
            mark: Mark = _FINDING_MARKS.get(finding.outcome)
            yield Case(
                f"{finding.stage}: {label(finding.figure)} against the baseline", mark, describe_finding(finding)
            )


def _counts(cases: list[Case]) -> dict[str, str]:
    marks = [case.mark for case in cases]
    counts = {"failures": marks.count("failure"), "errors": marks.count("error"), "skipped": marks.count("skipped")}
    return {key: str(count) for key, count in {"tests": len(cases), **counts}.items()}


def _verdict_case(verdict: Verdict) -> Case:
    text = "\n".join([*(verdict.reasons or [verdict.reason]), *verdict.notes])
    if verdict.passed:
        return Case("verdict", None, text)
    return Case("verdict", "failure" if verdict.phase == "Failed" else "error", text)


def render_junit(result: Result) -> str:
    suites = {result.name: [_verdict_case(result.verdict)]}
    for target in result.targets:
        cases = list(_target_cases(result, target))
        if result.verdict.passed:
            # With passWhen AnyTarget a target may miss, and CI must still agree with the exit code.
            cases = [case._replace(mark="skipped") if case.mark else case for case in cases]
        suites[f"{result.name}.{target.name}"] = cases
    root = Element("testsuites", _counts([case for cases in suites.values() for case in cases]), name=result.name)
    for name, cases in suites.items():
        suite = SubElement(root, "testsuite", _counts(cases), name=name, timestamp=f"{result.finished_at:%Y-%m-%dT%X}")
        for case in cases:
            test = SubElement(suite, "testcase", classname=name, name=case.name)
            message = {"message": case.text.partition("\n")[0]} if case.mark else {}
            SubElement(test, case.mark or "system-out", message).text = case.text
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
