"""The driver of a coordinator in a cluster, which talks to the operator through the control channel."""

import logging
import math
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
from latbench.reasons import FaultReason
from latbench.spec.benchmark import KIND

_MAX_OUTAGE_S = 600
_CALL_INTERVAL_S = 2
T = TypeVar("T")
log = logging.getLogger(__name__)


def _retry(call: Callable[[], T]) -> T:
    """Retries while the API server is away, or while permissions are yet to take effect or are withdrawn."""
    deadline = time.monotonic() + _MAX_OUTAGE_S
    while True:
        try:
            return call()
        except ApiError as error:
            if error.status in (400, 404, 413, 422) or time.monotonic() > deadline:
                raise CannotMeasure(FaultReason.API_UNAVAILABLE, str(error)) from error
            log.warning("%s; trying again", error)
            time.sleep(0.5)


class ConfigMapDriver:
    def __init__(self, api: Api, namespace: str, channel_name: str, measurements_name: str) -> None:
        self._api = api
        self._namespace = namespace
        self._channel_name = channel_name
        self._measurements_name = measurements_name
        self._claimant = uuid.uuid4().hex
        self._target_state = TargetState(urls=[])
        self._progress = Progress()
        self._shown_at = -math.inf
        self._confirmed_at = time.monotonic()
        """When the benchmark last showed that this run should go on."""

    def _channel_config_map(self) -> Object | None:
        return self._api.get("ConfigMap", self._namespace, self._channel_name)

    def _patch_channel(self, patch: Object) -> None:
        self._api.patch("ConfigMap", self._namespace, self._channel_name, patch)

    def claim(self) -> RunConfig:
        """Waits until the operator starts the run, and becomes the only process that will ever send this run's load."""
        while not (run_config := _retry(self._try_claim)):
            time.sleep(0.25)
        return run_config

    def _try_claim(self) -> RunConfig | None:
        if not (config_map := self._channel_config_map()):
            raise CannotMeasure(FaultReason.RUN_OVER, "the run is over")
        channel = ControlChannel.read(config_map)
        if channel.claim not in (None, self._claimant):
            raise CannotMeasure(
                FaultReason.RUN_CLAIMED, "another coordinator has claimed this run, and load is never sent twice"
            )
        if not (channel.benchmark and channel.run_config and channel.target_state):
            return None
        unchanged = {"metadata": {"resourceVersion": config_map["metadata"]["resourceVersion"]}}
        self._patch_channel(ControlChannel(claim=self._claimant).content() | unchanged)
        self._benchmark, self._run_config = channel.benchmark, channel.run_config
        # A second operator that lags behind could have made this channel anew after the run's own was removed.
        if not self._running_benchmark():
            raise CannotMeasure(FaultReason.RUN_OVER, "the run is over")
        self._target_state, self._confirmed_at = channel.target_state, time.monotonic()
        return channel.run_config

    def _running_benchmark(self) -> Object | None:
        """None once the benchmark is gone, or has moved on from this run of this target."""
        benchmark = self._api.get(KIND, self._namespace, self._benchmark["name"])
        if not benchmark or benchmark["metadata"]["uid"] != self._benchmark["uid"]:
            return None
        status = status_of(benchmark)
        running = [target.name for target in status.targets if target.phase == "Running"]
        return benchmark if status.run == self._run_config.spec.run and self._run_config.target in running else None

    def observe(self) -> TargetState:
        """The benchmark is read too, so that a cancel or a deletion stops the load while the operator is away."""
        # Load that nobody could stop must not go on.
        cancel = time.monotonic() - self._confirmed_at > _MAX_OUTAGE_S
        with suppress(ApiError):
            if latest := ControlChannel.read(self._channel_config_map() or {}).target_state:
                self._target_state = latest
            else:
                cancel = True
            if time.monotonic() - self._confirmed_at >= _CALL_INTERVAL_S:
                if (benchmark := self._running_benchmark()) and not benchmark["spec"].get("cancel"):
                    self._confirmed_at = time.monotonic()
                else:
                    cancel = True
        return self._target_state.model_copy(update={"cancel": True}) if cancel else self._target_state

    def show(self, progress: Progress) -> None:
        self._progress = progress.model_copy(update={"at": round(time.time(), 3)})
        if time.monotonic() - self._shown_at >= _CALL_INTERVAL_S:
            self._shown_at = time.monotonic()
            with suppress(ApiError):
                self._patch_channel(ControlChannel(progress=self._progress).content())

    def store(self, measurements: Measurements) -> None:
        content = pack_measurements(measurements)
        while not _retry(lambda: self._try_store(content)):
            time.sleep(0.5)

    def _try_store(self, content: Object) -> bool:
        """False while the ConfigMap is gone and the run goes on, as the operator then makes it again."""
        try:
            self._api.patch("ConfigMap", self._namespace, self._measurements_name, content)
        except ApiError as error:
            if error.status != 404 or not self._running_benchmark():
                raise
            return False
        return True

    def save(self, measurements: Measurements) -> None:
        self.store(measurements)
        if measurements.finished:
            last = ControlChannel(finished=True, progress=self._progress).content()
            _retry(lambda: self._patch_channel(last))
