"""The administrator's settings. The chart passes them as JSON in LATBENCH_SETTINGS."""

import os
from typing import Literal, get_args

from pydantic import ValidationError

from latbench.server_metrics.promql import PrometheusSettings
from latbench.spec.base import Duration, FreeForm, Model

NoticeKind = Literal["Regression", "Recovery", "Failure", "Error", "Comparison"]


class Limits(Model):
    rate: float | None = None
    concurrency: int | None = None
    workers: int | None = None


class SecretKey(Model):
    name: str
    key: str

    def __str__(self) -> str:
        return f"the key {self.key} of Secret {self.name}"


class Channel(Model):
    """A webhook, and the notices that go to it."""

    name: str
    secret: SecretKey
    """Where its URL is. The kubelet mounts that, and the operator may read no Secret."""
    namespaces: list[str] = []
    """Default: all."""
    events: list[NoticeKind] = list(get_args(NoticeKind))


class NoticeSettings(Model):
    channels: list[Channel] = []
    report_urls: dict[str, str] = {}
    """By an archive's location, the web site that serves it."""
    proxy: str = ""
    namespace: str = ""
    """The operator's own, which holds the outbox."""
    outbox: str = ""
    """Tells this operator's notices from those of another in that namespace."""
    folder: str = "/etc/notices"
    """It holds each URL as channels/NAME, and any private CA as ca.crt."""

    def channels_of(self, namespace: str) -> list[Channel]:
        return [channel for channel in self.channels if not channel.namespaces or namespace in channel.namespaces]


class Settings(Model):
    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[str] = []
    namespace: str | None = None
    """The one namespace to serve. Default: all."""
    limits: Limits = Limits()
    pod_template: FreeForm = {}
    """Merged into the load pods. A benchmark's own podTemplate overrides it."""
    scheduling_timeout: Duration = Duration("5m")
    stalled_after: Duration = Duration("10m")
    """A reconcile that takes longer fails the liveness probe."""
    network_policy: bool = True
    is_ipv6: bool = False
    """Whether pods get IPv6 addresses first. The operator sees this from its own address."""
    prometheus: PrometheusSettings | None = None
    notices: NoticeSettings = NoticeSettings()


def settings_from_environment() -> Settings:
    try:
        return Settings.model_validate_json(os.environ.get("LATBENCH_SETTINGS", "{}"))
    except ValidationError as error:
        raise SystemExit(f"LATBENCH_SETTINGS, which the chart sets from its values, is wrong: {error}") from None
