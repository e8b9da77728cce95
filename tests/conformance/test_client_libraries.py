"""OpenAI's and Anthropic's own libraries read the simulator's replies, and check the requests that latbench sends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from latbench.protocol.apis import APIS
from support.api_samples import CHAT_FIELDS, HISTORY, VLLM, body_of, next_body, replay
from support.servers import server_path
from support.simulator import simulator

pytestmark = pytest.mark.timeout(600)
LIBRARIES = ["openai==3.77.0", "anthropic==2.25.0"]


@pytest.fixture(scope="module")
def with_libraries(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("libraries"), server_path("uv")
    subprocess.run([uv, "venv", "-q", "-p", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", folder, *LIBRARIES], check=True)

    def call(name, **arguments):
        command = [folder / "bin/python", Path(__file__).with_name("client_libraries.py"), name]
        done = subprocess.run(command, input=json.dumps(arguments), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    return call


@pytest.mark.parametrize(
    ("name", "text", "call"),
    [
        ("read_responses", ["reasoning", "message"], ["reasoning", "function_call"]),
        ("read_messages", ["thinking", "text"], ["thinking", "tool_use"]),
    ],
)
def test_a_library_reads_the_simulator_s_replies_and_errors(with_libraries, name, text, call):
    with simulator("--reasoning-tokens", 4, "--api-key", "right") as url:
        found = with_libraries(name, url=url, key="right")
    assert found == [[text, 12], [text, 12], [call, 12], [call, 12], "NotFoundError", "AuthenticationError"]


@pytest.mark.parametrize("api", ["Responses", "Messages"])
def test_requests_hold_only_what_a_library_s_types_allow(with_libraries, api):
    fields = {"model": "m", "stream": True, "ignore_eos": None}
    turns = [replay(VLLM / f"{api.lower()}_{name}") for name in ("tool", "reasoning")]
    bodies = [body_of(APIS[api], HISTORY, **CHAT_FIELDS, **fields), *(next_body(reply, **fields) for reply in turns)]
    assert with_libraries("known_parts", api=api, bodies=bodies) == bodies
