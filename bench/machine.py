"""This machine's name, and how its cores are shared between the client and the referee."""

import math
import os
import platform
from pathlib import Path

_MAX_REFEREE_CORES_A_WORKER = 3
_MIN_REFEREE_CORES_A_WORKER = 0.75


def _cores():
    """Hyperthreads of one core stand together, so that the client and the referee, at opposite ends, share none."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return sorted(os.sched_getaffinity(0), key=lambda core: (Path(siblings.format(core)).read_text(), core))


def machine_name():
    model = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    return f"{len(_cores())} cores of {model.partition(': ')[2] or platform.machine()}"


def _client_cores(workers):
    """One worker shares its core with the coordinator, as the peers have one core in all. Several do not."""
    return workers + (workers > 1)


def cores_needed(workers):
    return _client_cores(workers) + math.ceil(_MIN_REFEREE_CORES_A_WORKER * workers)


def has_room(workers):
    return cores_needed(workers) <= len(_cores())


def share_cores(workers):
    """The referee's cores and the client's."""
    cores, taken = _cores(), _client_cores(workers)
    return cores[:-taken][: _MAX_REFEREE_CORES_A_WORKER * workers], cores[-taken:]
