import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from latbench.report.formats import FORMATS, render_schema
from latbench.result.base import clip
from latbench.result.run import Result
from support.nightly import Schedule, night

HOSTILE = st.text(st.sampled_from("=+-@<>&\"'|`*_[]()!#\\~:/.,;\n\r\t\x00\x1b\ufffe 1a"), min_size=1, max_size=30)


def render(name, result):
    return FORMATS[name].render(result)


def carrying(text):
    return night(
        1,
        name=text,
        setup={"model": text},
        verdict={"reasons": [text]},
        errors=[{"kind": "Http", "count": 1, "example": text}],
    )


def parsed(result):
    """The kinds of markup in the Markdown, and its text."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render("markdown", result))
    flat = [each for token in tokens for each in (token, *(token.children or []))]
    text = "".join(each.content for each in flat if each.type == "text").replace("\u2060", "")
    return [each.type for each in flat if each.type != "text"], text


@settings(derandomize=True, max_examples=60, deadline=None)
@given(HOSTILE)
@example("<script>alert(1)</script> [x](http://x) ![x](y) | `z` **b**")
@example("=cmd|' /C calc'!A0")
@example("1. one")
@example("1.")
@example("\\|")
@example("---")
def test_hostile_text_stays_text_in_every_format(text):
    result, shown = carrying(text), clip(text)
    if shown.strip():
        markup, words = parsed(result)
        assert markup == parsed(carrying("plain"))[0]
        assert words.count(shown.strip()) >= 5
    assert ElementTree.fromstring(render("junit", result)).findall(".//testcase")[1].get("name") == shown
    [row] = csv.DictReader(io.StringIO(render("csv", result)))
    assert row["setup.model"] in (shown, f"'{shown}")
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in row.values())
    assert Result.model_validate_json(render("json", result)) == result


def test_markdown_makes_no_link_or_mention_of_a_servers_text():
    markdown = render("markdown", carrying("@team see https://evil.example or www.evil.example #1"))
    assert not any(active in markdown for active in ("@team", "https://", "www.", "#1"))


def test_markdown_leads_with_the_verdict_and_the_regressed_figures():
    lines = render("markdown", Schedule(20).run(ttft=221)).splitlines()
    assert lines[0] == "# night-21: Failed (Regressed)"
    assert "| h100 | steady | p95 TTFT | 180 ms | 221 ms | +22.8% | 171 to 189 | Regressed |" in lines


def test_junit_fails_for_the_verdict_and_each_regressed_figure():
    root = ElementTree.fromstring(render("junit", Schedule(20).run(ttft=221)))
    failed = [case.get("name") for case in root.iter("testcase") if case.find("failure") is not None]
    assert failed == ["verdict", *(f"steady: p{rank} TTFT against the baseline" for rank in (50, 95, 99))]
    assert (root.get("failures"), root.get("errors")) == ("4", "0")


def test_junit_agrees_with_a_verdict_that_lets_a_target_miss():
    assert ElementTree.fromstring(render("junit", night(1, passed=False))).get("failures") == "0"


def test_csv_leaves_a_figure_without_samples_empty():
    [good], [bad] = (list(csv.DictReader(io.StringIO(render("csv", night(1, failed=n))))) for n in (0, 1000))
    assert (good["target"], good["stage"], good["ttftMs.p95"], good["valid"]) == ("h100", "steady", "180.0", "true")
    assert not bad.get("ttftMs.p95")


@pytest.mark.parametrize("name", FORMATS)
def test_a_target_that_was_never_measured_keeps_its_cause(name):
    broken = night(1, target={"stages": [], "error": {"reason": "Unreachable", "message": "connection refused"}})
    assert "connection refused" in render(name, broken)


def test_the_schema_declares_every_key_under_its_stored_name():
    schema = json.loads(render_schema())
    declared = {key for model in (schema, *schema["$defs"].values()) for key in model.get("properties", {})}
    stored = render("json", Schedule(2).run())
    assert {"e2eMs", "findings"} <= set(re.findall(r'"(\w+)":', stored.partition('"spec":')[0])) <= declared
