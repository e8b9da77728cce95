"""The coordinator's view of a real worker. It runs in a process of its own, since Locust patches that."""

import subprocess
import sys

SILENT_FOR_A_WHILE = """
from latbench.runner.worker_pool import WorkerPool
import signal, subprocess, sys, gevent
from latbench.plan.commands import WorkerConfig

pool = WorkerPool(1, "127.0.0.1", 0)
work = f"from latbench.runner.worker import work; work('127.0.0.1', {pool.port})"
worker = subprocess.Popen([sys.executable, "-c", work])
try:
    pool.wait_for_workers(WorkerConfig(0, 1, [], False, None))
    clients = pool._runner.clients
    worker.send_signal(signal.SIGSTOP)
    while not clients.missing:
        for client in clients.all:
            client.heartbeat = -1  # Spares the test the seconds until Locust notices.
        gevent.sleep(0.05)
    worker.send_signal(signal.SIGCONT)
    while clients.missing:
        gevent.sleep(0.05)
    print(pool.find_lost())
finally:
    worker.kill()
"""


def test_a_worker_that_fell_silent_while_nobody_looked_is_lost_and_not_waited_for():
    process = subprocess.run([sys.executable, "-c", SILENT_FOR_A_WHILE], capture_output=True, text=True)
    assert process.stdout == "{0}\n", process.stderr
