"""Whether one coordinator keeps up with 64 workers' reports: `PYTHONPATH=tests python -m bench.coordinator_study`.

Sixty-four workers at full load need as many cores. So 64 real Locust worker runners share one process here, and each
sends, ten times a second, a real batch of 75 requests of 100 tokens: the reports of 48,000 requests a second in all.
"""

from latbench.runner import new_environment

# isort: split
import subprocess
import sys
import time
from array import array

import gevent
import msgspec
import numpy as np

from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, pack
from latbench.plan.commands import Calibration, RequestTemplate, WorkerConfig
from latbench.plan.requests import Request
from latbench.protocol.reply import Reply
from latbench.runner.worker import LoadUser
from latbench.runner.worker_pool import WorkerPool

WORKERS, REPORTS, REPORT_S, REQUESTS, TOKENS = 64, 100, 0.1, 75, 100


def batch() -> bytes:
    request, sent_requests = (
        Request(RequestTemplate("all", {"stream": True}, Calibration(), None, None), [], TOKENS),
        [],
    )
    for gaps_ns in np.random.default_rng(0).lognormal(np.log(1e7), 0.2, (REQUESTS, TOKENS)):
        reply = Reply(True, TOKENS)
        reply.times = array("q", np.cumsum(gaps_ns).astype(int))
        sent_requests.append(SentRequest(request, reply, 1, 0, 0, 1))
    return msgspec.msgpack.encode(pack(sent_requests))


def report(port: int) -> None:
    runners = [new_environment(LoadUser).create_worker_runner("127.0.0.1", port) for _ in range(WORKERS)]
    data = batch()
    while not all(runner.user_count for runner in runners):
        gevent.sleep(REPORT_S)
    began = time.monotonic() + 1
    for number in range(REPORTS):
        gevent.sleep(began + number * REPORT_S - time.monotonic())
        for runner in runners:
            runner.send_message("report", data)
    gevent.sleep(60)


def coordinate() -> None:
    worker_pool, record_store = WorkerPool(WORKERS, "127.0.0.1", 0), RecordStore(WORKERS)
    with subprocess.Popen([sys.executable, "-m", "bench.coordinator_study", str(worker_pool.port)]) as workers:
        try:
            worker_pool.wait_for_workers(WorkerConfig(0, WORKERS, [], verbatim=False))
            began = None
            while record_store.count < WORKERS * REPORTS * REQUESTS and (found := worker_pool.receive(30)):
                began = began or (time.monotonic(), time.process_time())
                record_store.add(*found)
        finally:
            workers.kill()
    seconds, cpu_s = time.monotonic() - began[0], time.process_time() - began[1]
    print(f"{record_store.count:,} records, sent over {(REPORTS - 1) * REPORT_S:.1f} s, merged in {seconds:.1f} s")
    print(f"with {cpu_s / seconds:.0%} of one core")


if __name__ == "__main__":
    report(int(sys.argv[1])) if sys.argv[1:] else coordinate()
