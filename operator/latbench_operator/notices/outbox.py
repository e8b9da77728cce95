"""Keeps each notice in a ConfigMap of the operator's namespace, and posts it until its webhook takes it.

The ConfigMap has no owner, so it outlasts its run and that run's namespace.
"""

import json
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import status_of
from latbench.result.base import Data
from latbench.spec.benchmark import GROUP, KIND
from latbench_operator.events import emit_event
from latbench_operator.metrics import Gauge, Metrics
from latbench_operator.names import annotation, label, name_of, reference, run_id
from latbench_operator.notices.notice import Notice, NoticeReason
from latbench_operator.notices.slack import slack_message
from latbench_operator.notices.webhook import TIMEOUT_S, post
from latbench_operator.settings import Channel, NoticeSettings

OUTBOX = f"{GROUP}/outbox"
CHANNEL = f"{GROUP}/channel"
DELIVERY = f"{GROUP}/delivery"
"""As a label: Pending, Failing or Sent. As an annotation: the Delivery, so that a list needs only the metadata."""
_MESSAGE = "message.json"
_PAUSE_S = 1  # Slack takes one message a second.
_POLL_S = 30
_MAX_BACKOFF_S = 300
_KEEP_SENT = timedelta(days=1)


class Delivery(Data):
    subject: Object
    """The schedule or benchmark that gets the Events."""
    run: tuple[str, str] | None = None
    """The benchmark's name and its run's id. The notice waits until that run has finished or is gone."""
    queued_at: datetime
    next_attempt_at: datetime
    attempts: int = 0
    error: str | None = None
    blocks_others: bool = True
    """Later notices wait for this one, so that a recovery never comes before its regression."""


class Entry(NamedTuple):
    delivery: Delivery
    config_map: Object

    @property
    def is_sent(self) -> bool:
        return label(self.config_map, DELIVERY) == "Sent"

    @property
    def is_stored(self) -> bool:
        return "resourceVersion" in self.config_map["metadata"]


def backoff_s(attempts: int) -> float:
    return min(2.0 ** min(attempts, 20), _MAX_BACKOFF_S)


def _marks(delivery: Delivery, state: str) -> Object:
    return {"labels": {DELIVERY: state}, "annotations": {DELIVERY: delivery.model_dump_json(exclude_none=True)}}


def _entry(config_map: Object) -> Entry:
    return Entry(Delivery.model_validate_json(annotation(config_map, DELIVERY)), config_map)


class Outbox:
    def __init__(self, api: Api, settings: NoticeSettings, metrics: Metrics) -> None:
        self._api, self.settings, self._metrics = api, settings, metrics
        self._unstored: dict[str, Object] = {}
        """By name, the ConfigMaps that the API server refused. They are posted from here, and offered to it again."""

    def add(self, notice: Notice, key: str, subject: Object, benchmark: Object | None = None) -> None:
        """Adding a key again changes the text of a notice that still waits, and posts nothing twice."""
        namespace, now = subject["metadata"]["namespace"], datetime.now(UTC)
        delivery = Delivery(
            subject=reference(subject) | {"namespace": namespace},
            run=(name_of(benchmark), run_id(benchmark)) if benchmark else None,
            queued_at=now,
            next_attempt_at=now,
        )
        for channel in self.settings.channels_of(namespace):
            if notice.kind not in channel.events:
                continue
            name = f"{self.settings.outbox}-notice-{channel.name}-{key}"
            metadata: Object = _marks(delivery, "Pending") | {"name": name, "namespace": self.settings.namespace}
            metadata["labels"] |= {OUTBOX: self.settings.outbox, CHANNEL: channel.name}
            data = {_MESSAGE: json.dumps(slack_message(notice))}
            self._store({"kind": "ConfigMap", "metadata": metadata, "data": data})

    def _write(self, config_map: Object) -> None:
        """The patch comes first, as a full quota refuses even to create an object that exists."""
        try:
            self._api.patch("ConfigMap", self.settings.namespace, name_of(config_map), {"data": config_map["data"]})
        except ApiError as error:
            if error.status != 404:
                raise
            self._api.create(config_map)

    def _store(self, config_map: Object) -> None:
        name = name_of(config_map)
        config_map["metadata"] = self._unstored.get(name, config_map)["metadata"]
        try:
            self._write(config_map)
            self._unstored.pop(name, None)
        except ApiError as error:
            if error.is_outage:
                raise
            if name not in self._unstored:
                message = f"the notice cannot be stored in namespace {self.settings.namespace}: {error}"
                self._report(_entry(config_map).delivery, NoticeReason.NOTICE_FAILED, message)
            self._unstored[name] = config_map

    def _report(self, delivery: Delivery, reason: NoticeReason, message: str) -> None:
        subject = delivery.subject | {"metadata": delivery.subject}
        emit_event(self._api, subject, reason, message, datetime.now(UTC), reason == NoticeReason.NOTICE_FAILED)

    def entries(self, channel: str) -> list[Entry]:
        """Oldest first."""
        selector = f"{OUTBOX}={self.settings.outbox},{CHANNEL}={channel}"
        found = self._api.find("ConfigMap", self.settings.namespace, selector, metadata_only=True)
        by_name = {name_of(config_map): config_map for config_map in (*self._unstored_of(channel), *found)}
        return sorted(map(_entry, by_name.values()), key=lambda entry: entry.delivery.queued_at)

    def _waits_for_its_run(self, delivery: Delivery) -> bool:
        if not delivery.run or delivery.attempts:
            return False
        name, wanted = delivery.run
        try:
            benchmark = self._api.get(KIND, delivery.subject["namespace"], name)
        except ApiError as error:
            if error.status != 403:
                raise
            return False  # The operator no longer serves that namespace.
        if not benchmark or "deletionTimestamp" in benchmark["metadata"]:
            return False
        return run_id(benchmark) == wanted and not status_of(benchmark).finished_at

    def _attempt(self, channel: Channel, entry: Entry) -> None:
        delivery, name = entry.delivery, name_of(entry.config_map)

        def save(state: str, pause_s: float, **metadata: str) -> Object:
            delivery.next_attempt_at = datetime.now(UTC) + timedelta(seconds=pause_s)
            marks = _marks(delivery, state)
            if entry.is_stored:
                return self._api.patch("ConfigMap", self.settings.namespace, name, {"metadata": marks | metadata})
            for field, values in marks.items():
                entry.config_map["metadata"][field] |= values
            return entry.config_map

        # Of two operators, only one gets past this write. If that one dies, the attempt is made again.
        delivery.attempts += 1
        version = entry.config_map["metadata"].get("resourceVersion")
        claimed = save(label(entry.config_map, DELIVERY), TIMEOUT_S + 5, resourceVersion=version)
        failure = post(self.settings, channel, json.loads(claimed["data"][_MESSAGE]), name)
        delivery.error = failure.cause if failure else None
        if failure:
            pause_s = max(backoff_s(delivery.attempts), failure.retry_after_s)
            delivery.blocks_others = not failure.is_about_message
            save("Failing", pause_s)
            message = f"channel {channel.name}: {failure.cause}; the next attempt is in {pause_s:.0f} s"
            self._report(delivery, NoticeReason.NOTICE_FAILED, message)
        else:
            save("Sent", 0)
            self._report(delivery, NoticeReason.NOTICE_SENT, f"posted to channel {channel.name}")

    def _forget(self, entry: Entry) -> None:
        self._unstored.pop(name_of(entry.config_map), None)
        if entry.is_stored:
            self._api.delete(entry.config_map)

    def _unstored_of(self, channel: str) -> list[Object]:
        return [config_map for config_map in self._unstored.copy().values() if label(config_map, CHANNEL) == channel]

    def _update_metrics(self, channel: str, entries: list[Entry]) -> None:
        unsent = [entry for entry in entries if not entry.is_sent]
        self._metrics.channels[self.settings.namespace, channel] = [
            Gauge("notices_unsent", {}, len(unsent)),
            Gauge("notices_failing", {}, sum(bool(entry.delivery.error) or not entry.is_stored for entry in unsent)),
        ]

    def deliver(self, _namespace: str, name: str) -> float:
        """Posts the next notice of the channel with this name. Returns the seconds until the next pass."""
        channel = next(channel for channel in self.settings.channels if channel.name == name)
        for config_map in self._unstored_of(name):
            self._store(config_map)
        entries = [*map(_entry, self._unstored_of(name))]  # These are counted even if the stored ones cannot be listed.
        try:
            entries = self.entries(name)
        finally:
            self._update_metrics(name, entries)
        now, pause_s = datetime.now(UTC), float(_POLL_S)
        for entry in entries:
            due_in_s = (entry.delivery.next_attempt_at - now).total_seconds()
            if entry.is_sent:
                if now - entry.delivery.next_attempt_at > _KEEP_SENT:
                    self._forget(entry)
            elif due_in_s > 0:
                pause_s = min(pause_s, due_in_s)
                if entry.delivery.blocks_others:
                    break
            elif not self._waits_for_its_run(entry.delivery):
                self._attempt(channel, entry)
                return _PAUSE_S
        return pause_s
