"""Builds and runs the referee, a server that records the true latency of every request that it answers.

with referee(ttft_ms=50, itl_ms=5) as server:
    ...  # send load to server.url
server.truth_of(reply_id).ttft_ms
"""

import csv
import hashlib
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trustme

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests/referee/referee.c"


class Truth(NamedTuple):
    """One completed request. Times are on the wall clock."""

    id: int
    arrived_ns: int
    first_token_ns: int
    last_token_ns: int
    prompt_tokens: int
    output_tokens: int

    @property
    def ttft_ms(self):
        return (self.first_token_ns - self.arrived_ns) / 1e6

    @property
    def e2e_ms(self):
        return (self.last_token_ns - self.arrived_ns) / 1e6


@dataclass
class Referee:
    url: str
    pids: list[int]
    ca_file: Path | None  # with TLS, the authority to trust while the referee runs
    truth: dict[int, Truth] = field(default_factory=dict)  # by id, in order of arrival; filled when it has stopped

    def truth_of(self, reply_id):
        return self.truth[int(reply_id.rpartition("-")[2], 16)]


def build():
    binary = ROOT / ".cache/referee" / hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    if not binary.exists():
        binary.parent.mkdir(parents=True, exist_ok=True)
        draft = binary.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O2", "-o", draft, SOURCE, "-lssl", "-lcrypto"], check=True)
        draft.replace(binary)
    return binary


@contextmanager
def _serving(command, core):
    """Yields the process's id and its port."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if core is not None:
                os.sched_setaffinity(process.pid, {core})
            yield process.pid, int(process.stdout.readline())
        finally:
            process.terminate()
    assert process.returncode == 0, f"the referee ended with status {process.returncode}"


def _certify(ca_file, server_file):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(server_file)


@contextmanager
def referee(*, tls=False, lockstep=False, cores=(None,), port=0, **options):
    """Options are the referee's own: ttft_ms (100), itl_ms (10), jitter, seed, tokens_per_event.

    One process runs on each of the cores, and the kernel deals the connections among them.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, pids = Path(name), []
        command = [build(), *(f"--{option.replace('_', '-')}={value}" for option, value in options.items())]
        if lockstep:
            command.append("--lockstep")
        if tls:
            _certify(folder / "ca.pem", folder / "server.pem")
            command += ["--tls", folder / "server.pem"]
        with ExitStack() as stack:
            for number, core in enumerate(cores):
                own = [f"--port={port}", f"--ids-after={number << 32}", folder / f"{number}.csv"]
                pid, port = stack.enter_context(_serving([*command, *own], core))
                pids.append(pid)
            url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
            yield (server := Referee(url, pids, folder / "ca.pem" if tls else None))
        lines = [line for file in folder.glob("*.csv") for line in csv.reader(file.read_text().splitlines()[1:])]
        rows = sorted((Truth(*map(int, line)) for line in lines), key=lambda row: row.arrived_ns)
        server.truth.update((row.id, row) for row in rows)
