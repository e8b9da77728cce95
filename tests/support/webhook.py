"""A webhook on loopback that keeps what it is sent, and answers as it is told to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support.cluster import until

SECRET = "T000/B000/canarycanarycanary"


class Post(NamedTuple):
    path: str
    key: str
    message: dict
    status: int


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers, body = self.server.answer(message)
        self.server.posts.append(Post(self.path, self.headers["Idempotency-Key"], message, status))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def accept(_):
    return 200, {}, "ok"


class Webhook(ThreadingHTTPServer):
    """`folder` is as the kubelet would mount it, with a URL of this server for each channel."""

    def __init__(self, folder, *channels, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.folder, self.posts, self.answer = folder, [], accept
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}/{SECRET}"
        (folder / "channels").mkdir(exist_ok=True)
        for channel in channels:
            (folder / "channels" / channel).write_text(f"{self.url}/{channel}\n")
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def taken(self, channel):
        """The text of each notice that it has accepted. One that was repeated counts once."""
        posts = [post for post in self.posts if post.status == 200 and post.path.endswith(f"/{channel}")]
        return list({post.key: post.message["text"] for post in posts}.values())

    def wait_for(self, channel, count):
        return until(lambda: len(self.taken(channel)) >= count and self.taken(channel), explain=lambda: self.posts)


def channel(name, **fields):
    return {"name": name, "secret": {"name": "slack", "key": name}, **fields}
