"""A program that runs a worker's trial of delayed ACKs against a server that uses Nagle's algorithm, and prints whether
the worker then delays them. Importing the runner patches the process, so this is a subprocess.
"""

from latbench.runner import connection_pool

# isort: split
import _socket
import socket

from latbench.protocol.config import ClientConfig
from latbench.protocol.reply import Reply
from latbench.runner.event_loop import EventLoop
from support.scripted import event

TOKENS = 60


def main():
    connection_pool._MIN_STREAMS_TO_DELAY_ACKS = 1
    listener, event_loop, ended = socket.create_server(("127.0.0.1", 0)), EventLoop(), []
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)  # as on Ethernet
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    pool = connection_pool.ConnectionPool(ClientConfig([url]), url, event_loop, ended.append)
    pool.send(b"{}", reply := Reply(True, TOKENS), is_warmup=True)
    far = _socket.socket(fileno=listener.accept()[0].detach())
    # Two events fill a packet, and Nagle's algorithm sends a full packet without waiting.
    size = far.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) // 2
    far.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size * TOKENS))
    for token in range(1, TOKENS + 1):
        event_loop.run(0.002, lambda: False)
        far.sendall(event("a", "length" if token == TOKENS else None).ljust(size, b"\n"))
    assert event_loop.run(30, lambda: bool(ended)) and not reply.error
    print(pool._delays_acks)


if __name__ == "__main__":
    main()
