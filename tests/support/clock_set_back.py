"""A program that sets the wall clock back by an hour while a worker's loop batches its reads. It ends if the loop goes
on turning. Importing the runner patches the process, so this is a subprocess.
"""

from latbench.runner import event_loop

# isort: split
import _socket
from time import time_ns


def main():
    loop, pairs = event_loop.EventLoop(), [_socket.socketpair() for _ in range(100)]
    for near, far in pairs:
        loop.watch(near.fileno(), event_loop.READ, lambda near=near: near.recv(1))
        loop.set_priority(near.fileno(), event_loop.Priority.ORDINARY)
        far.send(b"a")
    assert loop.run(30, lambda: loop._is_batching)
    event_loop.time_ns = lambda: time_ns() - 3600 * 10**9
    polled_ns = loop._woke_ns
    assert loop.run(30, lambda: loop._woke_ns != polled_ns)


if __name__ == "__main__":
    main()
