"""A program whose server closes TLS and leaves TCP open, as asyncio's does. It ends if the reply and the connection
then end. Importing the runner patches the process, so this is a subprocess.
"""

from latbench.runner.connection_pool import ConnectionPool

# isort: split
import socket
import ssl
import sys
from contextlib import suppress

import gevent
import trustme

from latbench.protocol.config import ClientConfig
from latbench.protocol.reply import Reply
from latbench.runner.event_loop import EventLoop
from support.scripted import event

BODY = event("a") + event("b", "length")
REPLIES = {
    "ends_with_the_connection": b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + BODY,
    "kept_alive": b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(BODY), BODY),
}


def serve(listener, context, content):
    far = context.wrap_socket(listener.accept()[0], server_side=True)
    far.recv(65536)
    far.sendall(content)
    with suppress(OSError):
        far.unwrap()  # It waits for the client's own close_notify.


def main(content):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    listener, event_loop = socket.create_server(("127.0.0.1", 0)), EventLoop()
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    gevent.spawn(serve, listener, context, content)
    with authority.cert_pem.tempfile() as ca_file:
        pool = ConnectionPool(ClientConfig([url], ca_file=ca_file), url, event_loop, lambda _: None)
    pool.send(b"{}", reply := Reply(True, 2))
    assert event_loop.run(20, lambda: reply.done and not pool.idle)
    assert (reply.error, len(reply.times)) == (None, 2)


if __name__ == "__main__":
    main(REPLIES[sys.argv[1]])
