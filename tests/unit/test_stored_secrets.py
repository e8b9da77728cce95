"""Release 0.1.0 accepted specs that are now refused, and stored secrets under names that it did not know."""

import json

import pytest

from latbench.manifest.reader import parse_spec
from latbench.regression.files import read_history, read_result
from latbench.report.formats import FORMATS
from latbench.result.run import Fault, TargetResult
from latbench.verdict.build import build_result
from support.control_plane import ROOT

SECRET = "canary-0123456789"


@pytest.fixture
def stored(tmp_path):
    result = json.loads((ROOT / "tests/fixtures/0.1.0/results/local.json").read_text(encoding="utf-8"))
    result["spec"]["objectives"] = [{"metric": "ttft", "percentile": 0.95, "max": "1s"}]
    result["spec"]["targets"][0] |= {
        "url": f"https://llm.example/v1?sig={SECRET}",
        "headers": [{"name": "X-Access-Key", "value": SECRET}, {"name": "X-Team", "value": "speech"}],
        "extraBody": {"api_key": SECRET},
    }
    target = result["targets"][0]
    target["setup"]["args"] = ["--passwd", SECRET]
    target["stages"][0]["errors"] = [{"kind": "Http4xx", "count": 1, "example": f"{SECRET} has expired"}]
    (tmp_path / "result.json").write_text(json.dumps(result))
    return tmp_path


@pytest.mark.parametrize("form", FORMATS)
def test_a_stored_result_opens_and_is_masked_in_every_format(stored, form):
    assert "canary" not in FORMATS[form].render(read_result(stored))


def test_all_else_in_it_is_kept_and_its_history_is_masked(stored):
    result = read_result(stored)
    assert result.spec["objectives"][0]["percentile"] == 0.95
    assert [header["value"] for header in result.spec["targets"][0]["headers"]] == ["***", "speech"]
    assert result.targets[0].stages[0].errors[0].example == "[hidden] has expired"
    history = read_history([stored])
    assert len(history.runs) == 1 and "canary" not in history.exported()


def test_a_new_result_hides_a_key_in_the_request_body_that_the_server_repeats():
    spec = parse_spec({"targets": [{"name": "a", "url": "https://llm.example", "extraBody": {"api_key": SECRET}}]})
    target = TargetResult(name="a", error=Fault(reason="Rejected", message=f"unknown key {SECRET}"))
    text = FORMATS["json"].render(build_result("run", spec, [target]))
    assert "unknown key [hidden]" in text and "canary" not in text
