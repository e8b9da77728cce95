"""A record of every request that a target received, kept outside the cluster's pods and apart from latbench."""

import json
import socket
import threading
from collections import defaultdict
from typing import NamedTuple

HOST = "10.200.0.1"  # The control plane's address in the test cluster's private network.


class Request(NamedTuple):
    tokens: int
    """Tells the stages apart. Preflight asks for one."""
    sender: str
    pod: str
    at: float


class Witness:
    def __init__(self):
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
        self._socket.bind((HOST, 0))
        self._seen = defaultdict(list)
        self.address = f"{HOST}:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while True:
            run, *request = json.loads(self._socket.recv(1000))
            self._seen[run].append(Request(*request))

    def loads(self, run, target):
        """The requests of each coordinator and its workers. A coordinator is a new sender that asks for one token."""
        loads, senders = [], set()
        for request in self._seen[f"{run}/{target}"][:]:
            if not loads or (request.tokens == 1 and request.sender not in senders):
                loads.append([])
            senders.add(request.sender)
            loads[-1].append(request)
        return loads
