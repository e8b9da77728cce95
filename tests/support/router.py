"""A router in front of several servers, with affinity by a header or by its own cookie."""

import http.client
import itertools
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def router(urls, reads_to_the_end=False):
    """With `reads_to_the_end`, it keeps reading a reply whose client has left, as a careless proxy does."""
    in_turn = itertools.cycle(range(len(urls)))

    class Handler(BaseHTTPRequestHandler):
        def choose(self):
            if session := self.headers["x-session-id"]:
                return zlib.crc32(session.encode()) % len(urls)
            cookie = self.headers["cookie"]
            return int(cookie.removeprefix("replica=")) if cookie else next(in_turn)

        def do_POST(self):
            replica = self.choose() if self.command == "POST" else 0
            upstream = http.client.HTTPConnection(urls[replica].removeprefix("http://"))
            body = self.rfile.read(int(self.headers["content-length"] or 0))
            upstream.request(self.command, self.path, body, {"content-type": "application/json"})
            reply = upstream.getresponse()
            with suppress(OSError):
                self.send_response(reply.status)
                self.send_header("set-cookie", f"replica={replica}; Path=/; HttpOnly")
                self.end_headers()
                while data := reply.read1():
                    self.wfile.write(data)
            if reads_to_the_end:
                reply.read()
            upstream.close()

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
