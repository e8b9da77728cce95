"""Real vLLM, SGLang and llama.cpp on the CPU, installed on first use by tests/servers/servers.sh."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import requests

SCRIPT = Path(__file__).parents[1] / "servers/servers.sh"
START_DEADLINE_S = 240


@cache
def server_path(name):
    """Where vllm, vllm-rs, SGLang's Python, model or uv is installed."""
    return subprocess.run([SCRIPT, "path", name], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def real_server(kind, log, *flags, env=None):
    """Yield the base URL of a ready server. The kind is one that servers.sh starts."""
    subprocess.run([SCRIPT, "install", kind if kind in ("vllm", "sglang") else "llama"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [SCRIPT, kind, str(port), *flags]
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | (env or {}), process_group=0
        ) as process,
    ):
        try:
            deadline_s = time.monotonic() + START_DEADLINE_S
            while not _is_ready(url):
                assert process.poll() is None, f"{kind} ended:\n{log.read_text()[-4000:]}"
                assert time.monotonic() < deadline_s, f"{kind} did not get ready:\n{log.read_text()[-4000:]}"
                time.sleep(0.2)
            yield url
        finally:
            # llama-server can hang in its own clean-up, and vLLM has children.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=30).ok
    return False
