"""The table of APIs: what each row sends, and that an API of another form needs only a row."""

import json
from dataclasses import replace
from typing import get_args

import pytest

from latbench.plan.commands import Calibration, RequestTemplate
from latbench.plan.requests import Request
from latbench.protocol.address import generation_url
from latbench.protocol.apis import APIS, CHAT
from latbench.protocol.config import ClientConfig
from latbench.protocol.events import Choice, Delta, Event, Usage
from latbench.protocol.negotiation import request_forms
from latbench.protocol.reply import Reply
from latbench.spec.workload import Workload

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def test_every_api_that_a_manifest_can_name_has_a_row():
    assert set(get_args(Workload.model_fields["api"].annotation)) == set(APIS)


@pytest.mark.parametrize(
    ("name", "url", "prompt", "limit_fields"),
    [
        ("Chat", "http://h/v1/chat/completions", {"messages": MESSAGES}, {"max_tokens", "max_completion_tokens"}),
        ("Completions", "http://h/v1/completions", {"prompt": "Be brief.\nHi"}, {"max_tokens"}),
    ],
)
def test_the_name_decides_the_path_the_body_and_the_limit_fields(name, url, prompt, limit_fields):
    config = ClientConfig([], name)
    request = Request(RequestTemplate("all", {"model": "m"}, Calibration(), None, None), MESSAGES, 7)
    assert generation_url(config, "http://h") == url
    assert json.loads(request.body(config.api)) == {"model": "m", "max_tokens": 7, **prompt}
    assert config.api.tokenize_body(MESSAGES) == prompt
    assert {form.limit_field for form in request_forms(config.api, True, {}, 100)} == limit_fields


def decode_other_event(data):
    event = json.loads(data)
    if "piece" in event:
        return Event([Choice(Delta(content=event["piece"]))])
    return Event([Choice(finish_reason="stop")], Usage(completion_tokens=event["made"]))


def test_an_api_with_another_path_and_other_events_needs_only_a_row(monkeypatch):
    other = replace(CHAT, name="Other", path="other", decode_event=decode_other_event)
    monkeypatch.setitem(APIS, other.name, other)
    config = ClientConfig([], "Other")
    assert {generation_url(config, url) for url in ("http://h", "http://h/v1/other")} == {"http://h/v1/other"}

    reply = Reply(True, 2, api=config.api)
    reply.feed(b"HTTP/1.1 200 OK\r\n\r\n", 1)
    for at_ns, event in [(10, {"piece": "a"}), (20, {"piece": " b"}), (30, {"made": 2})]:
        reply.feed(f"event: any\ndata: {json.dumps(event)}\n\n".encode(), at_ns)
    reply.closed()
    assert (reply.error, list(reply.times), reply.output_tokens) == (None, [10, 20], 2)
