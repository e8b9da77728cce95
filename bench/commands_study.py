"""Times each command on an input and on one ten times larger, and writes the table of docs/contributing/studies.md.

PYTHONPATH=tests python -m bench.commands_study [WORD...]    # with words: only the rows that hold one, and no writing
"""

import compileall
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from bench import command_inputs
from latbench.report.formats import FORMATS
from support import reports
from support.benchmark_page import fill
from support.cluster import Namespace
from support.control_plane import ROOT, ControlPlane, program
from support.limits import benchmark
from support.runs import LATBENCH
from support.simulator import simulator
from support.stage_hand import GPU_NODE, Coordinator, stage

# A process inherits the peak memory of the one that starts it, so a small one does. A server ends at its first line.
TIMER = """
import os, subprocess, sys, time
began, serves = time.monotonic(), "simulate" in sys.argv
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE if serves else subprocess.DEVNULL)
if serves:
    child.stdout.readline()
    child.terminate()
_, status, used = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
REFUSAL = "`validate`, refusing a gzipped file of 5 GiB"
FEW = {"concurrency": 2, "requests": 10}
SHORT = {"promptTokens": 100, "outputTokens": 8}
COMPACTED = {"turnTokens": 500, "compaction": {"atTokens": 16_000, "toTokens": 4000}}


class Study(ExitStack):
    """Each method prepares an input, and gives the words of a command."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = None

    @cached_property
    def url(self):
        return self.enter_context(simulator("--slowdown", 0.02))

    @cached_property
    def plane(self):
        plane = self.enter_context(ControlPlane(self.folder)).start()
        plane.api.create({"kind": "Node", "metadata": {"name": "gpu-node", "labels": GPU_NODE}})
        self.enter_context(plane.operator({}))
        self.env = plane.env
        return plane

    @cached_property
    def ns(self):
        return Namespace(self.plane.api)

    def file(self, name, size, write):
        if not (path := self.folder / f"{size}-{name}").exists():
            write(path, size)
        return str(path)

    def manifest(self, targets=1, stages=(FEW,), workload=SHORT, **load):
        targets = [{"name": f"t{number}", "url": self.url} for number in range(targets)]
        # The quick simulator can hold a worker up. Further attempts would count as time outside the load.
        load = {"warmup": "0s", "maxAttempts": 1} | (load or {"stages": stages})
        (path := self.folder / "manifest.yaml").write_text(
            json.dumps(benchmark(targets=targets, workload=workload, load=load))
        )
        return path

    def run(self, **spec):
        return ["run", self.manifest(**spec), "--output", "run", "--records"]

    def with_dataset(self, name, rows, write, targets=1):
        workload = {"dataset": {"path": self.file(name, rows, write)}, "outputTokens": 8}
        return self.run(targets=targets, workload=workload)

    def too_large(self, _):
        dataset = {"path": self.file("large.jsonl.gz", 5, command_inputs.gzipped_prompts)}
        return ["validate", self.manifest(workload={"dataset": dataset})]

    def plan(self, targets, *options):
        return ["plan", self.file("searched.json", targets, command_inputs.searched), *options]

    def chart(self, pools):
        values = self.file("values.json", pools, command_inputs.tuned_pools)
        return ["helm", "template", "gpus", ROOT / "charts/latbench-compare", "--kube-version=1.34.3", "-f", values]

    def agent(self, turns):
        workload = SHORT | {"conversation": COMPACTED | {"turns": turns}}
        return self.run(stages=[{"concurrency": 1, "requests": 1}], workload=workload)

    def with_sessions(self, sessions):
        file = self.file("sessions.jsonl", sessions, command_inputs.weka)
        return self.run(workload={"sessions": {"path": file, "maxPause": "0s"}})

    def with_trace(self, name, rows, write):
        return self.run(replay={"trace": {"path": self.file(name, rows, write)}, "duration": "1s"})

    def validate(self, stages):
        length = {"distribution": "LogNormal", "mean": 8000, "stddev": 4000}
        mix = [{"name": f"c{n}", "promptTokens": length, "outputTokens": length, "weight": 1 + n} for n in range(8)]
        return ["validate", self.manifest(stages=[{"rate": 20 + n} for n in range(stages)], workload={"mix": mix})]

    def result(self, targets, name="earlier"):
        def write(path, _):
            path.write_text(
                FORMATS["json"].render(reports.run(range(1, 41), targets).model_copy(update={"name": name}))
            )

        return self.file(f"{name}.json", targets, write)

    def compare(self, targets):
        return ["compare", self.result(targets), self.result(targets, "later")]

    def nights(self, runs):
        """A history, and the result of its last run."""

        def write(path, _):
            last, history = reports.nights(runs)
            path.write_text(history.exported())
            path.with_suffix(".last").write_text(FORMATS["json"].render(last))

        path = self.file("history.json", runs, write)
        return path, Path(path).with_suffix(".last")

    def in_cluster(self, *words):
        return ["--namespace", self.ns.name, *words]

    def finished(self, stages):
        """The manifest of a benchmark that has finished in the cluster."""

        def write(path, _):
            name, targets = f"stages-{stages}", [{"name": "t", "url": self.url}]
            path.write_text(json.dumps(benchmark(name, targets=targets)))
            self.ns.benchmark(name, targets=targets)
            Coordinator(self.ns, name).finish(*(stage(**reports.stage(n, 1 + n)) for n in range(stages)))
            self.ns.finished(name)

        return self.file("finished.yaml", stages, write)

    def on_finished(self, command, stages):
        manifest = self.finished(stages)
        return self.in_cluster(command, manifest if command == "apply" else f"stages-{stages}")

    def history(self, command, runs):
        return self.in_cluster("history", command, f"runs-{runs}", *self.nights(runs)[: command == "import"])

    def doctor(self, nodes):
        for number in range(1, nodes):
            self.plane.api.create({"kind": "Node", "metadata": {"name": f"node-{number}", "labels": GPU_NODE}})
        return self.in_cluster("doctor")

    def rows(self):
        """The command, what grows and its smaller size, and how to prepare it."""
        inputs = command_inputs
        yield "`--help`", "", None, lambda _: ["--help"]
        yield "`simulate`, until it listens", "", None, lambda _: ["simulate", "--port", "0"]
        yield "`validate`", "stages of 8 classes", 4, self.validate
        yield REFUSAL, "", None, self.too_large
        yield "`run`", "requests", 500, lambda n: self.run(stages=[{"concurrency": 16, "requests": n}])
        yield "`run`", "stages", 4, lambda n: self.run(stages=[FEW] * n)
        yield "`run`", "targets", 1, lambda n: self.run(targets=n)
        yield "`run`", "turns", 5, lambda n: self.run(workload=SHORT | {"conversation": {"turns": n}})
        yield "`run`", "turns of an agent", 100, self.agent
        yield "`run`", "recorded sessions", 40, self.with_sessions
        yield "`run`", "ShareGPT rows", 2000, lambda n: self.with_dataset("chats.json", n, inputs.sharegpt)
        yield "`run`", "CSV prompts", 20_000, lambda n: self.with_dataset("prompts.csv", n, inputs.prompts_csv)
        yield (
            "`run`",
            "targets, with 20,000 CSV prompts",
            1,
            lambda n: self.with_dataset("prompts.csv", 20_000, inputs.prompts_csv, n),
        )
        yield "`run`", "Azure rows", 50_000, lambda n: self.with_trace("azure.csv", n, inputs.azure)
        yield "`run`", "Mooncake rows", 50_000, lambda n: self.with_trace("mooncake.jsonl", n, inputs.mooncake)
        targets = "targets of 40 stages"
        for form in FORMATS:
            yield f"`report`, {form}", targets, 1, lambda n, form=form: ["report", self.result(n), "--format", form]
        yield "`show FILE`", targets, 1, lambda n: ["show", self.result(n)]
        yield "`compare`", targets, 1, self.compare
        yield "`plan`, for a demand", "targets", 1, lambda n: self.plan(n, "--demand=100")
        question = "--objective=ttft:95:500ms", "--prompt-tokens=1200"
        yield "`plan`, for other prompts", "targets", 1, lambda n: self.plan(n, *question)
        yield "`compare`, the gate", "runs of history", 40, lambda n: ["compare", *self.nights(n)]
        yield "`report --history`", "runs", 40, lambda n: ["report", "--history", *self.nights(n)]
        for command in ("apply", "show", "report"):
            yield f"`{command}`, finished in a cluster", "stages", 4, lambda n, word=command: self.on_finished(word, n)
        for command in ("import", "show", "export"):
            yield f"`history {command}`", "runs", 40, lambda n, word=command: self.history(word, n)
        yield "`doctor`", "nodes", 20, self.doctor
        yield "`helm template` of `latbench-compare`", "tuned pools", 1, self.chart

    def measure(self, words, is_refused):
        """Seconds on the clock, less a run's load; seconds of CPU; and the largest process's megabytes."""
        line = [program("helm"), *words[1:]] if words[0] == "helm" else [*LATBENCH, *words]
        command = [sys.executable, "-S", "-c", TIMER, *line]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, env=self.env)
        code, wall_s, cpu_s, peak_kib = map(float, done.stdout.split())
        # 3 is also the code of a run whose worker was held up, which has still done all its work.
        assert code in ((2,) if is_refused else (0, 1)) or (code, words[0]) == (3, "run"), done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        if words[0] == "run":
            for target in json.loads((self.folder / "run/result.json").read_text())["targets"]:
                assert "error" not in target, target["error"]
                wall_s -= sum(each["window"]["drained"] - each["window"]["start"] for each in target["stages"])
        return f"{wall_s:.2f}", f"{cpu_s:.2f}", f"{peak_kib * 1024 / 1e6:.0f}"


def main(wanted):
    compileall.compile_dir(ROOT / "loadgen", quiet=1)
    table = [["Command", "Input", "Seconds", "CPU seconds", "Peak MB"]]
    with Study() as study:
        for command, unit, size, prepare in study.rows():
            if not wanted or any(word in f"{command} {unit}" for word in wanted):
                sizes = [size, 10 * size] if size else [None]
                figures = zip(*(study.measure(prepare(each), command == REFUSAL) for each in sizes), strict=True)
                table.append([command, f"{size:,} / {10 * size:,} {unit}" if size else "", *map(" / ".join, figures)])
                print(*table[-1], sep=" | ", flush=True)
    if not wanted:
        fill("commands", table, ROOT / "docs/contributing/studies.md")


if __name__ == "__main__":
    main(sys.argv[1:])
