"""The administrator's settings. The chart passes them as JSON in LATBENCH_SETTINGS."""

from latbench.server_metrics.promql import PrometheusSettings
from latbench.spec.base import Duration, FreeForm, Model


class Limits(Model):
    rate: float | None = None
    concurrency: int | None = None
    workers: int | None = None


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
