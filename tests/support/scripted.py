"""Loopback servers with the habits of hosted APIs and proxies."""

import json
import selectors
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def event(content=None, finish=None, **fields):
    delta = {} if content is None else content if isinstance(content, dict) else {"content": content}
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}], **fields}).encode()


def usage(prompt, output):
    counts = {"prompt_tokens": prompt, "completion_tokens": output}
    return b"data: %b\n\n" % json.dumps({"choices": [], "usage": counts}).encode()


def events_for(body, counted=True):
    tokens = body.get("max_tokens") or body["max_completion_tokens"]
    words = sum(len((message.get("content") or "").split()) for message in body["messages"])
    return [*[event(" x")] * tokens, event(finish="length"), *[usage(words, tokens)] * counted, b"data: [DONE]\n\n"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers, None))
        listed = urlsplit(self.path).path.endswith("/models")
        self.answer(200 if listed else 404, {"data": [{"id": "hosted"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body))
        with suppress(OSError):
            self.server.script(self, body)

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers, None))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            with selectors.DefaultSelector() as both:
                both.register(far, selectors.EVENT_READ, self.connection)
                both.register(self.connection, selectors.EVENT_READ, far)
                while data := (ready := both.select()[0][0]).fileobj.recv(65536):
                    ready.data.sendall(data)

    def answer(self, status, body, **headers):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events, gap_s=0.005, chunked=True):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header(*(("transfer-encoding", "chunked") if chunked else ("connection", "close")))
        self.end_headers()
        for data in events:
            time.sleep(gap_s)  # the pace of the tokens
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
        self.wfile.write(b"0\r\n\r\n" * chunked)


@contextmanager
def scripted(script=lambda handler, body: handler.stream(events_for(body)), host="127.0.0.1"):
    """Yields a server with `url`, and `seen`: the path, headers and body of each request."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        request_queue_size = 256

        def handle_error(self, *_):
            pass

    with Server((host, 0), Handler) as server:
        server.script, server.seen = script, []
        server.url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
