"""The coordinator's side of the link."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from latbench.driver import Measurements, Progress, RunConfig, TargetState
from latbench.errors import CannotMeasure
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import status_of
from latbench.kube.storage import pack_measurements
from latbench.spec.benchmark import KIND

_OUTAGE_S = 600
_EVERY_S = 2
T = TypeVar("T")
log = logging.getLogger(__name__)


def _retry(call: Callable[[], T]) -> T:
    """Outlasts an absent API server, and permissions that are yet to take effect or were withdrawn for a while."""
    deadline = time.monotonic() + _OUTAGE_S
    while True:
        try:
            return call()
        except ApiError as error:
            if error.status in (400, 404, 413, 422) or time.monotonic() > deadline:
                raise CannotMeasure("ApiUnavailable", str(error)) from error
            log.warning("%s; trying again", error)
            time.sleep(0.5)


class ConfigMapDriver:
    def __init__(self, api: Api, namespace: str, link: str, measurements: str) -> None:
        self._api, self._namespace, self._link, self._measurements = api, namespace, link, measurements
        self._claimant = uuid.uuid4().hex
        self._surroundings = TargetState(urls=[])
        self._progress, self._shown_at = Progress(), -float("inf")
        self._wanted_at = time.monotonic()

    def claim(self) -> RunConfig:
        """Waits for the operator's go, and becomes the only process that will ever send this run's load."""
        while not (assignment := _retry(self._try_claim)):
            time.sleep(0.25)
        return assignment

    def _try_claim(self) -> RunConfig | None:
        if not (config_map := self._api.get("ConfigMap", self._namespace, self._link)):
            raise CannotMeasure("RunOver", "the run is over")
        link = ControlChannel.read(config_map)
        if link.claim not in (None, self._claimant):
            raise CannotMeasure("RunClaimed", "another coordinator has claimed this run, and load is never sent twice")
        if not (link.benchmark and link.assignment and link.surroundings):
            return None
        unchanged = {"metadata": {"resourceVersion": config_map["metadata"]["resourceVersion"]}}
        self._api.patch(
            "ConfigMap", self._namespace, self._link, ControlChannel(claim=self._claimant).content() | unchanged
        )
        self._benchmark, self._assignment = link.benchmark, link.assignment
        # A second operator that lags behind could have made this link anew after the run's own was removed.
        if not self._running_benchmark():
            raise CannotMeasure("RunOver", "the run is over")
        self._surroundings, self._wanted_at = link.surroundings, time.monotonic()
        return link.assignment

    def _running_benchmark(self) -> Object | None:
        """None once the benchmark is gone, or has moved on from this run of this target."""
        benchmark = self._api.get(KIND, self._namespace, self._benchmark["name"])
        if not benchmark or benchmark["metadata"]["uid"] != self._benchmark["uid"]:
            return None
        status = status_of(benchmark)
        running = [target.name for target in status.targets if target.phase == "Running"]
        return benchmark if status.run == self._assignment.spec.run and self._assignment.target in running else None

    def observe(self) -> TargetState:
        """The benchmark is read too, so that a cancel or a deletion stops the load while the operator is away."""
        cancel = time.monotonic() - self._wanted_at > _OUTAGE_S  # No load may go on that nobody can stop.
        with suppress(ApiError):
            told = ControlChannel.read(self._api.get("ConfigMap", self._namespace, self._link) or {}).surroundings
            self._surroundings = told or self._surroundings
            cancel = cancel or not told
            if time.monotonic() - self._wanted_at >= _EVERY_S:
                if (benchmark := self._running_benchmark()) and not benchmark["spec"].get("cancel"):
                    self._wanted_at = time.monotonic()
                else:
                    cancel = True
        return self._surroundings.model_copy(update={"cancel": True}) if cancel else self._surroundings

    def show(self, progress: Progress) -> None:
        self._progress = progress.model_copy(update={"at": round(time.time(), 3)})
        if time.monotonic() - self._shown_at >= _EVERY_S:
            self._shown_at = time.monotonic()
            with suppress(ApiError):
                self._api.patch(
                    "ConfigMap", self._namespace, self._link, ControlChannel(progress=self._progress).content()
                )

    def store(self, measurements: Measurements) -> None:
        content = pack_measurements(measurements)
        while not _retry(lambda: self._try_store(content)):
            time.sleep(0.5)

    def _try_store(self, content: Object) -> bool:
        """False while the ConfigMap is gone and the run goes on, as the operator then makes it again."""
        try:
            self._api.patch("ConfigMap", self._namespace, self._measurements, content)
        except ApiError as error:
            if error.status != 404 or not self._running_benchmark():
                raise
            return False
        return True

    def save(self, measurements: Measurements) -> None:
        self.store(measurements)
        if measurements.finished:
            last = ControlChannel(finished=True, progress=self._progress).content()
            _retry(lambda: self._api.patch("ConfigMap", self._namespace, self._link, last))
