"""Where a key goes and where it does not, and what is said of a blocked hop."""

import json
import os
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from support.canary import FAILURES, HEADER, KEY, leaks
from support.echo import Echo
from support.exporter import exporter
from support.runs import LATBENCH, run
from support.scripted import events_for, scripted

ENV = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {"K": KEY, "H": HEADER}
KEYS = {"apiKey": {"env": "K"}, "headers": [{"name": "X-Auth", "valueFrom": {"env": "H"}}]}
SHORT = {"promptTokens": 50, "outputTokens": 2}
# Every Python process of the run then writes down the Locust messages that it sends.
WIRETAP = """
import os, msgpack
pack = msgpack.dumps
def dumps(message, **options):
    with open(os.environ["MESSAGES"], "ab") as file:
        file.write(data := pack(message, **options))
    return data
msgpack.dumps = dumps
"""


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def written(found):
    return found.output + "".join(file.read_text() for file in found.folder.iterdir())


def test_keys_that_the_server_echoes_reach_no_output_file_export_or_locust_message(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WIRETAP)
    env = ENV | {"PYTHONPATH": str(tmp_path), "MESSAGES": str(tmp_path / "messages")}
    stages = [{"concurrency": 1, "requests": 7}]
    with serving(Echo) as url:
        found = run(tmp_path, url, env, target=KEYS | {"model": "echo"}, workload=SHORT, stages=stages)
    examples = {error["kind"]: error["example"] for error in found.stage["errors"]}
    setup, messages = found.target["setup"], (tmp_path / "messages").read_text(errors="replace")
    assert examples.keys() == FAILURES
    echoes = [*examples.values(), setup["serverVersion"], setup["cacheConfig"]["cache_dtype"], found.records[0]["id"]]
    assert all("[hidden]" in text for text in [*echoes, messages])
    for form in ("markdown", "junit", "csv"):
        command = [*LATBENCH, "report", found.folder / "result.json", "--format", form]
        assert not leaks(subprocess.check_output(command, text=True))
    assert not leaks(written(found) + messages)


def test_a_model_that_is_named_after_the_key_is_not_chosen(tmp_path):
    with serving(Echo) as url:
        found = run(tmp_path, f"{url}/lone", ENV, target=KEYS)
    assert found.target["error"]["reason"] == "ModelNeeded" and not leaks(written(found))


def test_keys_go_to_the_api_alone_and_follow_no_redirect(tmp_path):
    asked = {}

    class Redirecting(Echo):
        def do_GET(self):
            asked[self.path] = leaks(str(self.headers))
            self.send_response(307)
            self.send_header("location", elsewhere.url)
            self.send_header("content-length", 0)
            self.end_headers()

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

    def dataset(request):
        asked[request.path] = leaks(str(request.headers))
        return json.dumps({"prompt": "hello"})

    with scripted() as elsewhere, serving(Redirecting) as url, exporter(dataset) as files:
        workload = {"dataset": {"url": f"{files}/a.jsonl"}}
        found = run(tmp_path, url, ENV, target=KEYS | {"model": "echo"}, workload=workload)
    assert (found.code, "HTTP 307" in found.output, elsewhere.seen) == (3, True, [])
    assert (
        asked.items()
        >= {"/v1/models": True, "/v1/chat/completions": True, "/metrics": False, "/a.jsonl": False}.items()
    )


def test_a_closed_port_is_named_with_who_tried_it(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        error = run(tmp_path, "http://llm.example", ENV | {"http_proxy": f"http://me:{KEY[:9]}@{address}"}).target[
            "error"
        ]
    assert f"the coordinator cannot connect to the proxy at {address} (Connection refused)" in error["message"]
    assert (error["reason"], leaks(error["message"])) == ("Unreachable", False)


def test_workers_that_cannot_reach_a_target_that_passed_preflight_send_no_load_and_say_so(tmp_path):
    def close_the_door(handler, body):
        if sum(path.endswith("/completions") for path, _, _ in server.seen) == 2:  # preflight's last request
            server.shutdown()
            server.socket.close()
        handler.stream(events_for(body))

    with scripted(close_the_door) as server:
        target = run(tmp_path, server.url, ENV, workload=SHORT, load={"workers": 2}).target
    assert (target["error"]["reason"], target["stages"]) == ("Unreachable", [])
    hop = f"the worker on {socket.gethostname()} cannot connect to the target at {server.url.removeprefix('http://')}"
    assert hop in target["error"]["message"] and "NetworkPolicy" in target["error"]["message"]
