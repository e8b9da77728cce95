"""One run of one tool against the referee, each on cores of its own."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from bench.machine import share_cores
from support.referee import referee

WARMUP_S = 2
DEADLINE_S = 600
SAMPLE_INTERVAL_S = 0.5


@dataclass(frozen=True)
class Load:
    rate: int | None = None
    concurrency: int | None = None
    seconds: int = 10
    warmup_s: int = WARMUP_S
    prompt_tokens: int = 800
    output_tokens: int = 100
    api: str = "Chat"
    stream: bool = True
    workers: int = 1
    workload: dict = field(default_factory=dict)  # further fields of latbench's workload
    server: dict = field(default_factory=dict)  # the referee's options


class StageMetrics(NamedTuple):
    """What a tool reported. The measured requests are those with the given ids, or else the last to arrive."""

    succeeded: int
    failed: int
    latency_ms: dict  # {"ttft" | "e2e": {"p50" | "p99": value}}
    ids: list | None = None
    details: dict | None = None


class Tool(NamedTuple):
    title: str
    command: Callable  # (load, url, folder, seed) -> arguments; installs the tool on first use
    read: Callable  # (folder, stopped referee) -> Reading
    percentile_method: str = "linear"


def run_trial(tool, load, seed):
    referee_cores, client_cores = share_cores(load.workers)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with referee(cores=referee_cores, seed=seed, **load.server) as server:
            command = ["taskset", "-c", ",".join(map(str, client_cores)), *tool.command(load, server.url, folder, seed)]
            env = {"HF_DATASETS_CACHE": name, "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
            if server.ca_file:
                env["SSL_CERT_FILE"] = str(server.ca_file)
            before, started_ns = _surroundings_s(server.pids), time.time_ns()
            samples = _monitor(command, env, folder, server.pids, referee_cores[0])
            wall_s = (time.time_ns() - started_ns) / 1e9
            others, steal = 100 * (_surroundings_s(server.pids) - before) / wall_s
        try:
            reading = tool.read(folder, server)
        except (OSError, LookupError) as error:
            raise SystemExit(f"{tool.title} left no result:\n{(folder / 'log').read_text()[-4000:]}") from error
    rows = list(server.truth.values())
    measured = [server.truth_of(i) for i in reading.ids] if reading.ids else rows[len(rows) - reading.succeeded :]
    first_load = next((row for row in rows if row.output_tokens == load.output_tokens > 2), None)
    return {
        "succeeded": reading.succeeded,
        "failed": reading.failed,
        **(_errors(reading, measured, tool.percentile_method) | _cpu(samples, measured) if measured else {}),
        **(reading.details or {}),
        "first_request_s": first_load and (first_load.arrived_ns - started_ns) / 1e9,
        "most_open_streams": _most_open(rows),
        "peak_mb": {name: max((s.peak_mb.get(name, 0) for s in samples), default=0) for name in ("command", "child")},
        "referee_cores": len(referee_cores),
        "wall_s": wall_s,
        "other_cpu_percent": max(0, others),
        "steal_percent": steal,
    }


def _errors(reading, measured, method):
    true_ms = {
        metric: {
            f"p{p}": np.percentile([getattr(row, f"{metric}_ms") for row in measured], p, method=method)
            for p in (50, 99)
        }
        for metric in reading.latency_ms
    }
    error_ms = {m: {p: reading.latency_ms[m][p] - true for p, true in true_ms[m].items()} for m in true_ms}
    span_s = np.ptp([row.arrived_ns for row in measured]) / 1e9
    return {"sent_per_s": (len(measured) - 1) / span_s, "true_ms": true_ms, "error_ms": error_ms}


def _most_open(rows):
    steps = sorted([(row.arrived_ns, 1) for row in rows] + [(row.last_token_ns, -1) for row in rows])
    return int(np.cumsum([0, *(step for _, step in steps)]).max())


def _cpu(samples, measured):
    """In percent of one core, while the measured requests were being sent. The referee's is its busiest core's."""
    start_ns, end_ns = min(row.arrived_ns for row in measured), max(row.arrived_ns for row in measured)
    inside = [sample for sample in samples if start_ns <= sample.at_ns <= end_ns]
    if len(inside) < 2:
        return {}
    first, last = inside[0], inside[-1]
    span_s = (last.at_ns - first.at_ns) / 1e9
    used_s = {name: np.max(np.subtract(last.cpu_s[name], first.cpu_s[name])) for name in last.cpu_s}
    return {f"{name}_cpu_percent": 100 * seconds / span_s for name, seconds in used_s.items()}


class Sample(NamedTuple):
    at_ns: int
    cpu_s: dict  # "client" is the whole process tree, "kernel" its system time; "referee" is by process
    peak_mb: dict  # "command" is the process that was started; "child" is its largest descendant


def _monitor(command, env, folder, referee_pids, spare_core):
    samples, done = [], threading.Event()

    def sample_until_done(root):
        # These two apply to this thread alone: sampling must take time from neither the client nor the referee.
        os.sched_setaffinity(0, {spare_core})
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while not done.wait(SAMPLE_INTERVAL_S):
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, IndexError):
                children = root.children(recursive=True)
                peak_mb = {"command": _peak_mb(root)} | ({"child": max(map(_peak_mb, children))} if children else {})
                cpu_s = {"command": _cpu_s(root), "client": sum(map(_cpu_s, [root, *children]))}
                cpu_s["kernel"] = sum(process.cpu_times().system for process in [root, *children])
                cpu_s["referee"] = [_cpu_s(psutil.Process(pid)) for pid in referee_pids]
                samples.append(Sample(time.time_ns(), cpu_s, peak_mb))

    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            list(map(str, command)), env=os.environ | env, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
    sampler = threading.Thread(target=sample_until_done, args=[process])
    sampler.start()
    try:
        process.wait(DEADLINE_S)
    finally:
        done.set()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        sampler.join()
    return samples


def _peak_mb(process):
    kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    return int(kib) * 1024 / 1e6


def _cpu_s(process):
    return sum(process.cpu_times()[:4])  # its own and that of the children it has waited for


def _surroundings_s(referee_pids):
    """CPU time used by every other program on the machine, and time taken by the hypervisor."""
    others_s = 0
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            others_s += _cpu_s(process) if process.pid not in (os.getpid(), *referee_pids) and process.cmdline() else 0
    return np.array([others_s, psutil.cpu_times().steal])
