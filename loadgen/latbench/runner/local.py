"""Runs a target's coordinator in this process, with its workers beside it."""

import subprocess
import sys
from collections.abc import Callable

from latbench.analysis.group_run import Course
from latbench.driver import Assignment, Site
from latbench.result.run import TargetResult
from latbench.runner.coordinator import Coordinator
from latbench.runner.worker_pool import Fleet

_LOOPBACK = "127.0.0.1"


def run_here(assignment: Assignment, site: Site, on_course: Callable[[Course], None] | None) -> TargetResult:
    fleet = Fleet(assignment.workers, _LOOPBACK, 0)
    # -P: a folder named latbench where the user stands must not be imported.
    command = [sys.executable, "-P", "-m", "latbench", "worker", "--coordinator", _LOOPBACK, "--port", str(fleet.port)]
    command.append("--until-stdin-closes")
    # Ctrl-C is for the coordinator alone, which stops the workers once it has what they measured.
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) for _ in range(fleet.size)]
    fleet.has_died = lambda: any(worker.poll() is not None for worker in workers)
    try:
        return Coordinator(assignment, site, fleet, on_course).run()
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
