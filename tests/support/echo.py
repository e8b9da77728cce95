"""A server that repeats the keys that it is sent wherever it can. Run as a script, it serves port 8000 in a pod."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import quote


def _stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    keys, numbers = "", count()

    def log_message(self, *_):
        pass

    def parse_request(self):
        parsed = super().parse_request()
        if parsed and "authorization" in self.headers:
            type(self).keys = f"{self.headers['authorization']} {self.headers['x-auth']}"
        return parsed

    def answer(self, status, text):
        self.send_response(status, self.keys)
        self.send_header("x-echo", self.keys)
        self.send_header("content-length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        models = [{"id": name, "owned_by": "vllm"} for name in ("echo", self.keys)]
        pages = {
            "/v1/models": json.dumps({"data": models}),
            "/lone/v1/models": json.dumps({"data": models[1:]}),
            "/version": json.dumps({"version": self.keys}),
            "/metrics": f'vllm:num_requests_running 0\nvllm:cache_config_info{{cache_dtype="{self.keys[:24]}"}} 1\n',
        }
        self.answer(200, pages.get(self.path, ""))

    def do_POST(self):
        body, keys = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.keys
        good = _stream({"id": keys, "model": keys, "choices": [{"delta": {"content": keys}, "finish_reason": keys}]})
        replies = [
            (200, good),
            (401, json.dumps({"error": {"message": keys}})),
            (500, json.dumps({"error": {"headers": json.dumps(keys).replace("/", "\\/")}})),
            (502, f"<p>No upstream for ?header={quote(keys, safe='')}</p>"),
            (503, f"{keys[:28]}... {'x' * 940}{keys}"),
            (200, _stream({"error": keys})),
            (200, f"data: {keys}\n\n"),
        ]
        self.answer(*replies[next(self.numbers) % len(replies) if body.get("max_tokens", 1) > 1 else 0])


if __name__ == "__main__":
    ThreadingHTTPServer(("", 8000), Echo).serve_forever()
