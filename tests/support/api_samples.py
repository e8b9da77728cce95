"""Recorded replies of the Responses and Messages APIs, and chat requests to rewrite for them."""

import json
from pathlib import Path

from latbench.plan.commands import Calibration, RequestTemplate
from latbench.plan.requests import Request
from latbench.protocol.apis import APIS
from latbench.protocol.reply import Reply

CAPTURES = Path(__file__).parents[1] / "captures"
VLLM = CAPTURES / "v0.36.0-python-stub-apis"
QUESTION = {"role": "user", "content": "Hi"}
IMAGE = "data:image/png;base64,AAAA"
CALLS = [{"id": name, "type": "function", "function": {"name": "f", "arguments": '{"cut'}} for name in "ab"]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": IMAGE}}]},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": name, "content": "1"} for name in "ab"),
]
SCHEMA = {"type": "object"}
CHAT_FIELDS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    "reasoning_effort": "low",
}


def replay(exchange, step=1 << 20, edit=lambda response: response):
    request, response = (Path(f"{exchange}.{end}").read_bytes() for end in ("request", "response"))
    api = APIS[exchange.name.split("_")[0].title()]
    reply, response = Reply(b'"stream": true' in request, 4096, keep_parts=True, keep_id=True, api=api), edit(response)
    for start in range(0, len(response), step):
        reply.feed(response[start : start + step], 1)
    reply.closed()
    return reply


def body_of(api, messages, stored=False, **fields):
    calibration = Calibration({"ignore_eos": True}, api.limit_fields[0])
    template = RequestTemplate("all", fields, calibration, None, None, stored_history=stored)
    return json.loads(Request(template, messages, 7).body(api))


def next_body(reply, **options):
    return body_of(reply.api, [QUESTION, *reply.api.next_turn(reply.parts, "More")], **options)
