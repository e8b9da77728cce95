"""Drives a LatencyBenchmarkSchedule, for the operator tests and the end-to-end tests."""

import uuid
from datetime import UTC, datetime

from latbench.kube.history import annotate
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import until
from support.retries import problem_kinds, retry_if_held_up


class Scheduled:
    """A schedule on a real API server, whose slot is far off unless one is given. With no template, one that exists."""

    def __init__(self, ns, template, name="nightly", **fields):
        self.ns, self.name = ns, name
        far_off = f"0 0 1 {(datetime.now(UTC).month + 5) % 12 + 1} *"
        if template:
            ns.create(SCHEDULE_KIND, name, spec={"schedule": far_off, "template": template, **fields})

    def when(self, holds, timeout_s=90):
        def probe():
            body = self.ns.get(SCHEDULE_KIND, self.name)
            status = body["status"]
            return status["observedGeneration"] == body["metadata"]["generation"] and holds(status) and status

        return until(probe, timeout_s, lambda: self.ns.get(SCHEDULE_KIND, self.name)["status"])

    def after(self, act=str):
        """Run now, call `act` with the run's name, and return the status once that run is recorded."""
        annotate(self.ns.api, self.ns.name, self.name, "latbench.dev/run-now", token := uuid.uuid4().hex)
        act(name := self.when(lambda status: status.get("lastRunNow") == token)["active"])
        return self.when(lambda status: status.get("lastRun", {}).get("name") == name)

    def after_valid_run(self, act=str):
        """On a cluster with nodes. A run whose worker was held up is left out of the baseline, so another follows."""
        return retry_if_held_up(lambda _: self.after(act), self.voiding_kinds)

    def voiding_kinds(self, status):
        last = status["lastRun"]
        if last["reason"] == "Unconfirmed":  # Its first measurement was valid.
            return problem_kinds(self.ns.result(last["name"]).stored()["targets"])
        return self.ns.voiding_kinds(last["name"])
