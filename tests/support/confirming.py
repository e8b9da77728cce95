"""Plays a run that may be measured again, to confirm a regression."""

from support.cluster import until
from support.stage_hand import Coordinator, remove


def is_confirming(ns, name, first):
    """Once the load of the `first` coordinator has ended: whether another follows. Its pods then stop."""

    def decided():
        status = ns.status(name)
        return ("finishedAt" in status or any("repeat" in target for target in status["targets"])) and status

    if "finishedAt" in until(decided, explain=lambda: ns.status(name)):
        return False
    for pod in (first.pod, *first.workers):
        remove(ns, pod)
    return True


def measure_and_confirm(ns, name, *stages):
    """Finishes the load of one target with these stages, and again if they regress."""
    (first := Coordinator(ns, name)).finish(*stages)
    if is_confirming(ns, name, first):
        Coordinator(ns, name).finish(*stages)
