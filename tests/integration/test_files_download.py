import gzip
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from latbench.datasets import download
from latbench.datasets.prompts import read_prompts
from latbench.errors import BadInput
from support.exporter import exporter

SIGNED = "/a%20b.gz?signature=hush%2F*::x"
REPLIES = {  # Status, body, and bytes that are promised but never sent.
    SIGNED: (200, gzip.compress(b"one\ntwo\n"), 0),
    "/cut?hush": (200, b"one\ntwo\n", 100),
    "/private?hush": (403, b"", 0),
    "/garbled?hush": (1000, b"", 0),
    "/absent?hush": (404, b"", 0),
    "/long.gz?hush": (200, gzip.compress(b"\0" + b"\n" * 10**6) * 51, 0),
    "/malformed?hush": (200, b'{"prompt": 1}\n' * 200_000, 0),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, missing = REPLIES[self.path]
        self.send_response(status, f"about {self.path.partition('?')[2]}")
        self.send_header("Content-Length", str(len(body) + missing))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_signed_url_is_fetched_as_written_even_in_a_process_that_gevent_has_patched(url):
    script = "from gevent import monkey; monkey.patch_all(); from latbench.datasets.prompts import read_prompts\n"
    script += f"print(read_prompts({url + SIGNED!r}, 0).total)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "2\n"


@pytest.mark.parametrize(
    ("path", "message"),
    {
        "/cut": "download failed",
        "/private": "403",
        "/garbled": "download failed",
        "/absent": "no such file",
        "/long.gz": "limit of 50,000,000 lines",
        "/malformed": "line 1: prompt",
    }.items(),
)
def test_a_failure_is_explained_without_the_password_or_signature(url, path, message):
    with pytest.raises(BadInput, match=f"{url}{path}.*{message}") as error:
        read_prompts(f"{url.replace('://', '://me:hush@')}{path}?hush", 0)
    assert "hush" not in str(error.value)


def test_a_redirect_to_another_server_is_followed_without_the_password(url):
    seen = []

    def answer(request):
        seen.append(request.headers["Authorization"])
        if request.path == "/there":
            return "one\n"
        request.wfile.write(f"HTTP/1.1 302 Found\r\nLocation: {second}/there\r\nContent-Length: 0\r\n\r\n".encode())
        return None

    with exporter(answer) as first, exporter(answer) as second:
        assert read_prompts(first.replace("://", "://me:hush@") + "/here", 0).total == 1
    assert seen == ["Basic bWU6aHVzaA==", None]


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_storage_package_is_named(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=f"pip install {package}"):
        download.main(f"{scheme}://bucket/key")
