"""A router for split serving: each request goes to the Service `prefill` for one token, and then to `decode`."""

import json
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def ask(host, method, path, body=None):
    connection = HTTPConnection(host, 8000)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()


class Router(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self, reply):
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.getheader("Content-Type", "text/plain"))
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while chunk := reply.read1(65536):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def do_GET(self):
        self.relay(ask("decode", "GET", self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("completions"):
            one_token = {key: 1 for key in ("max_tokens", "max_completion_tokens", "min_tokens") if key in body}
            ask("prefill", "POST", self.path, body | one_token).read()
        self.relay(ask("decode", "POST", self.path, body))


if __name__ == "__main__":
    ThreadingHTTPServer(("", 8000), Router).serve_forever()
