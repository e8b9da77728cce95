"""Reasons, problem kinds and error kinds come from their enums, and are stored as plain text."""

import ast
import re
from pathlib import Path

import msgspec
import pytest

import latbench
import latbench_operator
from latbench.reasons import ErrorKind, FaultReason, ProblemKind, ScheduleReason, VerdictReason
from latbench.result.run import Fault, Verdict
from latbench.result.stage import Failure, Problem
from latbench_operator.generate.reasons import reasons_page
from latbench_operator.waits import Reason

MEMBERS = [*VerdictReason, *FaultReason, *ProblemKind, *ErrorKind, *ScheduleReason, *Reason]
VALUES = {member.value for member in MEMBERS}
KUBELET_REASONS = {"CreateContainerError"}
# One word, such as Cancelled or File, can also be a phase or a heading. Several run together can only be a reason.
UNMISTAKABLE_VALUES = {value for value in VALUES if re.search("[a-z][A-Z]", value)} - KUBELET_REASONS
MODELS_WITH_A_REASON = {"CannotMeasure", "Failure", "Fault", "Problem", "Verdict", "Wait"}


def is_text(node):
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def free_strings(source):
    """The nodes that spell out a reason where a member of an enum belongs."""
    nodes = list(ast.walk(ast.parse(source)))
    quoted_types = [node.annotation for node in nodes if isinstance(node, ast.arg)]
    for node in nodes:
        match node:
            case ast.Constant(str(text)) if text in UNMISTAKABLE_VALUES and node not in quoted_types:
                yield node
            case ast.Call(ast.Name(name), args, keywords) if name in MODELS_WITH_A_REASON:
                named = [keyword.value for keyword in keywords if keyword.arg in ("kind", "reason")]
                yield from filter(is_text, [*args[:1], *named])
            case ast.Compare(ast.Attribute(attr="kind" | "reason"), comparators=[other]):
                yield from (part for part in ast.walk(other) if isinstance(part, ast.Constant) and part.value in VALUES)


@pytest.mark.parametrize(
    "source",
    [
        'Problem(kind="Novel", effect="Note", message=message)',
        'Fault(reason=f"{role}Lost", message=message)',
        'CannotMeasure("Novel", message)',
        'problem.kind in ("Overloaded", other)',
        'kinds = {"ShortWarmup"}',
    ],
)
def test_a_free_string_is_found(source):
    assert list(free_strings(source))


def test_no_source_file_spells_out_a_reason():
    packages = [Path(package.__file__).parent for package in (latbench, latbench_operator)]
    definitions = {packages[0] / "reasons.py", packages[1] / "waits.py"}
    found = {
        f"{path.relative_to(package.parent)}:{node.lineno}: {ast.unparse(node)}"
        for package in packages
        for path in set(package.rglob("*.py")) - definitions
        for node in free_strings(path.read_text(encoding="utf-8"))
    }
    assert not found, "\n".join(sorted(found))


def test_the_reference_explains_every_member_in_one_table_row():
    lines = reasons_page().splitlines()
    for member in MEMBERS:
        assert member.help.endswith(".") and "|" not in member.help, member
        assert any(line.startswith(f"| `{member}` |") and line.endswith(f" {member.help} |") for line in lines), member


def test_a_problem_has_its_usual_effect_unless_another_is_given():
    stored = Problem.of(ProblemKind.SHORT_WARMUP, "too short").stored()
    assert stored == {"kind": "ShortWarmup", "effect": "NotComparable", "message": "too short"}
    assert Problem.of(ProblemKind.SHORT_WARMUP, "too short", "Note").effect == "Note"


def test_members_are_stored_and_sent_as_plain_text():
    assert type(Fault(reason=FaultReason.DNS_FAILED, message="").reason) is str
    assert msgspec.json.encode({ErrorKind.CUT_OFF: ErrorKind.TLS}) == b'{"CutOff":"TLS"}'


def test_values_that_another_version_stored_still_open():
    assert Problem.model_validate({"kind": "Novel", "effect": "Note", "message": ""}).kind == "Novel"
    assert Failure.model_validate({"kind": "Novel", "count": 1, "example": ""}).kind == "Novel"
    assert Fault.model_validate({"reason": "Novel", "message": ""}).reason == "Novel"
    verdict = {"passed": False, "valid": False, "phase": "Error", "reason": "Novel"}
    assert Verdict.model_validate(verdict).reason == "Novel"
