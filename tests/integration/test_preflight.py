"""Preflight against scripted servers with the habits of hosted APIs."""

import json

import pytest

from support.runs import run
from support.scripted import event, events_for, scripted, usage

SHORT = {"promptTokens": 50, "outputTokens": 20}


def cutting(handler, body):
    words = len(body["messages"][0]["content"].split())
    tokens = body["max_tokens"]
    handler.stream([*[event(" x")] * tokens, event(finish="length"), usage(words if words <= 4096 else 2050, tokens)])


def test_a_busy_api_with_no_version_in_its_path_and_a_least_output_limit_is_measured(tmp_path):
    busy = iter([429, 500])

    def hosted(handler, body):
        if handler.path != "/api/chat/completions":
            return handler.answer(404, {})
        if status := next(busy, None):
            return handler.answer(status, {})
        return handler.answer(400, {}) if body["max_tokens"] < 16 else handler.stream(events_for(body))

    with scripted(hosted) as server:
        found = run(tmp_path, f"{server.url}/api", workload=SHORT)
    assert (found.stage["requests"]["succeeded"], found.stage["promptTokens"]["mean"]) == (6, 50)
    assert found.target["setup"]["requestFields"] == ["ignore_eos", "max_tokens", "stream_options"]


def test_a_wrong_path_is_named_and_not_blamed_on_the_model(tmp_path):
    with scripted(lambda handler, _: handler.answer(404, {"detail": "Not Found"})) as server:

        class Unlisted(server.RequestHandlerClass):
            def do_GET(self):
                self.answer(404, {"detail": "Not Found"})

        server.RequestHandlerClass = Unlisted
        error = run(tmp_path, f"{server.url}/wrong").target["error"]
    assert error["reason"] == "NotFound" and "set the target's model" not in error["message"]
    assert "POST /wrong/v1/chat/completions" in error["message"] and "/wrong/chat/completions" in error["message"]


def fail_listings(server, failures):
    """Each failure is an HTTP status, or None to close the connection with no reply."""
    failures = list(failures)

    class Failing(server.RequestHandlerClass):
        def do_GET(self):
            if not (failures and self.path.endswith("/models")):
                super().do_GET()
            elif status := failures.pop(0):
                self.answer(status, {})
            else:
                self.close_connection = True

    server.RequestHandlerClass = Failing


@pytest.mark.parametrize("failure", [None, 503])
def test_a_list_of_models_that_fails_once_is_read_again(tmp_path, failure):
    with scripted() as server:
        fail_listings(server, [failure])
        found = run(tmp_path, server.url, workload=SHORT)
    assert (found.code, found.target["setup"]["model"]) == (0, "hosted")


def test_a_list_of_models_that_never_arrives_is_not_blamed_on_the_model(tmp_path):
    with scripted() as server:
        fail_listings(server, [None, None])
        error = run(tmp_path, server.url).target["error"]
        assert error["reason"] == "Unreachable" and "GET /v1/models: ConnectionError" in error["message"]
        fail_listings(server, [None, None])
        assert run(tmp_path, server.url, target={"model": "hosted"}, workload=SHORT).code == 0


def test_no_load_goes_to_a_server_that_cuts_the_usual_prompt(tmp_path):
    with scripted(cutting) as server:
        found = run(tmp_path, server.url, workload={"promptTokens": 8000})
    assert (found.code, found.target["error"]["reason"]) == (3, "PromptsCut")
    assert {body["max_tokens"] for _, _, body in server.seen if body} == {1}


def test_a_server_that_cuts_a_files_longest_row_is_not_comparable(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "hello"}, {"prompt": "word " * 6000}]))
    with scripted(cutting) as server:
        found = run(tmp_path, server.url, workload={"dataset": {"path": "rows.json"}, "outputTokens": 5})
    assert [(problem["kind"], problem["effect"]) for problem in found.target["problems"]] == [
        ("PromptsCut", "NotComparable")
    ]
