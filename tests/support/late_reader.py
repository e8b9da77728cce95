"""A program that makes a worker's loop read a stream's first two tokens at once, and prints how far off TTFT then is
and the uncertainty recorded, in nanoseconds. Importing the runner patches the process, so this is a subprocess.
"""

from latbench.runner.connection_pool import ConnectionPool

# isort: split
import _socket
import ctypes
import json
import socket
import sys
from time import time_ns

from gevent.monkey import get_original

from latbench.protocol.config import ClientConfig
from latbench.protocol.reply import Reply
from latbench.runner.event_loop import EventLoop
from support.scripted import event

GAP_NS = 600_000
HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
libc = ctypes.PyDLL(None)  # its calls keep the interpreter's lock, and so keep the loop from running


def write_two_tokens(far, first_written_ns):
    first, second = HEAD + event("a"), event("b", "length")
    libc.write(far.fileno(), first, len(first))
    first_written_ns.append(time_ns())
    while time_ns() < first_written_ns[0] + GAP_NS:
        pass
    libc.write(far.fileno(), second, len(second))
    far.shutdown(socket.SHUT_WR)


def during_a_turn(*arguments):
    write_two_tokens(*arguments)


def during_a_poll(*arguments):
    def later():
        get_original("time", "sleep")(0.0002)
        write_two_tokens(*arguments)

    get_original("_thread", "start_new_thread")(later, ())


def main(delay):
    listener, event_loop, ended = socket.create_server(("127.0.0.1", 0)), EventLoop(), []
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    pool = ConnectionPool(ClientConfig([url]), url, event_loop, ended.append)
    for _ in range(30):
        pool.send(b"{}", Reply(True, 2))
        far, first_written_ns = _socket.socket(fileno=listener.accept()[0].detach()), []
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        event_loop.run(0.003, lambda: False)
        delay(far, first_written_ns)
        assert event_loop.run(30, lambda: bool(ended))
        reply = ended.pop()
        print(json.dumps([reply.times[0] - first_written_ns[0], reply.first_uncertainty_ns]))


if __name__ == "__main__":
    main(globals()[sys.argv[1]])
