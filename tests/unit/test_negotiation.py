"""How providers spell URLs and requests."""

from types import SimpleNamespace

import pytest

from latbench.errors import BadInput
from latbench.protocol.address import address_of, api_url, server_url, version_choices
from latbench.protocol.apis import CHAT
from latbench.protocol.config import ClientConfig
from latbench.protocol.negotiation import RequestForm, error_of, negotiate, request_forms

USAGE = {"stream_options": {"include_usage": True}}
EVERYTHING = {**USAGE, "ignore_eos": True}
USE_NEWER = "HTTP 400", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."


@pytest.mark.parametrize(
    ("path", "tried"),
    [
        ("", ["/v1/chat/completions", "/chat/completions"]),
        ("/openai/v1/", ["/openai/v1/chat/completions"]),
        ("/v1/completions", ["/v1/chat/completions"]),
        ("/chat/completions", ["/chat/completions", "/v1/chat/completions"]),
        ("/serving-endpoints", ["/serving-endpoints/v1/chat/completions", "/serving-endpoints/chat/completions"]),
        ("/e/m/invocations", ["/e/m/invocations", "/e/m/invocations/v1/chat/completions"]),
        ("/v1beta/openai/", ["/v1beta/openai/chat/completions", "/v1beta/openai/v1/chat/completions"]),
        ("/client/v4/ai", ["/client/v4/ai/chat/completions", "/client/v4/ai/v1/chat/completions"]),
        ("/deployments/d?a=1", ["/deployments/d/chat/completions?a=1", "/deployments/d/v1/chat/completions?a=1"]),
    ],
)
def test_the_likeliest_path_is_tried_first(path, tried):
    url = f"https://h{path}"
    found = [api_url(url, "chat/completions", choice) for choice in version_choices(url)]
    assert found == [f"https://h{one}" for one in tried]


@pytest.mark.parametrize("path", ["/team", "/team/v1", "/team/chat/completions", "/team/v1/chat/completions"])
def test_the_servers_own_endpoints_stay_under_the_prefix(path):
    assert server_url(f"http://h{path}", "tokenize") == "http://h/team/tokenize"


@pytest.mark.parametrize("password", ["canary/x", "1234#canary", "[canary"])
def test_a_proxy_url_that_cannot_be_parsed_is_refused_without_its_password(monkeypatch, password):
    monkeypatch.setenv("http_proxy", f"http://me:{password}@127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "other")
    with pytest.raises(BadInput, match="percent-encode") as refusal:
        address_of(ClientConfig([], may_use_proxy=True), "http://127.0.0.1:1")
    assert "canary" not in str(refusal.value)


def negotiated(error_for, output_tokens=100):
    sent = []

    def send(form):
        sent.append(form)
        return SimpleNamespace(error=error_for(form), finish_reason=None)

    form, reply = negotiate(request_forms(CHAT, True, {}, output_tokens), send)
    return form, reply.error, len(sent)


def like_openai(form):
    if form.limit_field == "max_tokens":
        return USE_NEWER
    return ("HTTP 400", "Unknown parameter") if "ignore_eos" in form.fields else None


def test_a_server_that_takes_everything_gets_one_request_for_one_token():
    assert negotiated(lambda form: None) == (RequestForm(EVERYTHING, "max_tokens", 1), None, 1)


def test_a_server_that_names_the_other_limit_field_gets_it_next():
    assert negotiated(like_openai) == (RequestForm(USAGE, "max_completion_tokens", 16), None, 3)


@pytest.mark.parametrize("kind", ["HTTP 400", "HTTP 422", "HTTP 500", "ErrorEvent", "EmptyReply"])
@pytest.mark.parametrize(("least", "found"), [(16, 16), (64, 100)])
def test_a_least_output_limit_costs_no_field(kind, least, found):
    def error_for(form):
        return (kind, "no") if form.limit_field == "max_tokens" and form.output_tokens < least else None

    assert negotiated(error_for)[:2] == (RequestForm(EVERYTHING, "max_tokens", found), None)


@pytest.mark.parametrize("refused", EVERYTHING)
def test_only_the_refused_field_is_dropped(refused):
    form, _, _ = negotiated(lambda form: ("HTTP 500", "no") if refused in form.fields else None)
    assert form.fields.keys() == EVERYTHING.keys() - {refused}


def test_a_workload_below_the_least_limit_is_refused_for_that_cause():
    def error_for(form):
        if form.limit_field != "max_tokens":
            return "HTTP 400", "unknown field max_completion_tokens"
        return ("HTTP 400", "at least 16") if form.output_tokens < 16 else None

    assert negotiated(error_for, output_tokens=8)[1] == ("HTTP 400", "at least 16")


def test_the_error_that_is_shown_is_not_about_a_field_that_was_tried_both_ways():
    assert negotiated(lambda form: like_openai(form) or ("HTTP 400", "temperature"))[1] == ("HTTP 400", "temperature")


def test_a_refused_key_ends_the_search():
    assert negotiated(lambda form: ("HTTP 401", "no"))[1:] == (("HTTP 401", "no"), 1)


@pytest.mark.parametrize("kind", ["EmptyReply", "NoAnswer"])
def test_a_limit_that_hidden_reasoning_used_up_is_no_error(kind):
    assert error_of(SimpleNamespace(error=(kind, ""), finish_reason="length")) is None
