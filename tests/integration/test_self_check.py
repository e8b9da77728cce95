"""Each fault of the instrument, caused for real, voids the stage and is named."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from support.referee import referee
from support.runs import finish, start, wait_for_line, write_manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are caused with Linux's tools")


@pytest.fixture
def begin(tmp_path):
    """Starts a run, and gives its first worker once it is measuring, and a way to get the result."""
    with ExitStack() as stack:
        server = stack.enter_context(referee(ttft_ms=100, itl_ms=10))

        def begin(stage, workers=1, output_tokens=100, **options):
            load, workload = {"workers": workers}, {"outputTokens": output_tokens}
            manifest = write_manifest(tmp_path, server.url, [stage], load=load, workload=workload)
            process = start(manifest, **options)
            stack.callback(process.kill)
            wait_for_line(process, "measuring")
            return psutil.Process(process.pid).children()[0], lambda: finish(process, manifest)

        yield begin


def assert_void(found, kinds, cause):
    assert (found.code, found.stage["valid"], found.result["verdict"]["valid"]) == (3, False, False)
    problems = found.stage["problems"]
    assert any(problem["kind"] in kinds and cause in problem["message"] for problem in problems), problems
    requests = found.stage["requests"]
    assert requests["sent"] == requests["succeeded"] + requests["failed"]


def test_a_paused_worker(begin):
    worker, result = begin({"rate": 50, "duration": "3s"})
    worker.suspend()
    time.sleep(0.4)  # the fault itself
    worker.resume()
    assert_void(result(), {"ClientBehind"}, "")


def test_a_starved_worker(begin):
    worker, result = begin({"rate": 200, "duration": "3s"})
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen(
        [sys.executable, "-c", "import time\nend = time.time() + 60\nwhile time.time() < end: pass"]
    ) as hog:
        os.sched_setaffinity(hog.pid, core)
        os.sched_setaffinity(worker.pid, core)
        worker.nice(8)
        try:
            found = result()
        finally:
            hog.kill()
    assert_void(found, {"ClientBehind", "LateReads"}, "a core of its own")


def test_a_killed_worker_ends_the_run(begin):
    worker, result = begin({"rate": 20, "duration": "1h"}, workers=2)
    worker.kill()
    found = result()
    assert_void(found, {"WorkerLost"}, "1 of 2 workers")
    assert found.result["verdict"]["reason"] == "WorkerLost"


def test_a_worker_stops_when_its_coordinator_is_killed(begin):
    worker, _ = begin({"rate": 20, "duration": "1h"})
    worker.parent().kill()
    deadline = time.monotonic() + 40
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_rate_past_the_worker_s_capacity(begin):
    _, result = begin({"rate": 50_000, "duration": "1m"}, output_tokens=1)
    found = result()
    assert_void(found, {"ClientBehind"}, "load.workers")
    assert found.stage["requests"]["sent"] < found.stage["requests"]["planned"]


def test_a_worker_that_runs_out_of_sockets(begin):
    _, result = begin({"rate": 10, "rampTo": 20_000, "duration": "1m"}, prefix=["prlimit", "--nofile=200:200"])
    assert_void(result(), {"ClientLimit"}, "ulimit -n")


def test_a_clock_step(begin, tmp_path):
    """The machine's own clock is not ours to set, so a signal shifts the wall clock that the worker's Python sees."""
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, time\n"
        "shift, real, real_ns = [], time.time, time.time_ns\n"
        "time.time, time.time_ns = lambda: real() + len(shift) / 20, lambda: real_ns() + len(shift) * 50_000_000\n"
        "signal.signal(signal.SIGUSR1, lambda *_: shift.append(1))\n"
    )
    worker, result = begin({"rate": 20, "duration": "3s"}, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    worker.send_signal(signal.SIGUSR1)
    assert_void(result(), {"ClockStep"}, "clock was set by")


@pytest.mark.parametrize("when", ["during_a_turn", "during_a_poll"])
def test_a_first_token_that_is_read_with_the_second_is_doubted_by_no_less_than_its_error(when):
    command = [sys.executable, "-m", "support.late_reader", when]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=60).splitlines()
    late = [(error_ns, uncertainty_ns) for error_ns, uncertainty_ns in map(json.loads, lines) if error_ns > 300_000]
    assert late
    assert all(uncertainty_ns >= error_ns for error_ns, uncertainty_ns in late), late


def test_acknowledgements_are_not_delayed_if_a_server_that_waits_for_them_fills_its_packets():
    command = [sys.executable, "-m", "support.ack_trial"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=60).strip() == b"False"


def test_a_worker_that_batches_its_reads_goes_on_when_the_clock_is_set_back():
    subprocess.check_call([sys.executable, "-m", "support.clock_set_back"], cwd=Path(__file__).parents[1], timeout=60)


@pytest.mark.parametrize("reply", ["ends_with_the_connection", "kept_alive"])
def test_a_server_that_closes_only_tls_has_closed_the_connection(reply):
    subprocess.check_call([sys.executable, "-m", "support.tls_close", reply], cwd=Path(__file__).parents[1], timeout=60)
