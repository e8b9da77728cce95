"""The search for the highest load that meets the objectives."""

from typing import Annotated, Literal

from pydantic import Field

from latbench.spec.base import Duration, Model, Rule, positive

By = Literal["Rate", "Concurrency"]


class Search(Model):
    """Finds the highest load that meets all objectives and maxErrorRate with no growing queue."""

    rules = (
        Rule(
            "max must be at least 1 in a search by Concurrency",
            "!has(self.max) || !has(self.by) || self.by != 'Concurrency' || self.max >= 1.0",
            lambda search: search.max is None or search.by != "Concurrency" or search.max >= 1,
        ),
        positive("time_limit"),
    )
    by: By = "Rate"
    """What is raised: requests per second with Poisson arrivals, or requests in flight."""
    max: Annotated[float, Field(ge=0.01, le=50_000)] | None = None
    """The highest rate or concurrency to try. Every search starts with a few requests, one at a time."""
    tolerance: Annotated[float, Field(ge=0.01, le=0.5)] = 0.05
    """How close to the true capacity the answer should be, as a share of it. Twice as much is up to 4 times quicker."""
    allow_other_traffic: bool = False
    """Search even if other clients use the server, or its metrics do not show. It will be overloaded for them too."""
    recovery_timeout: Duration = Duration("5m")
    """How long to wait for a server that has stopped answering. All waits together get at most timeLimit."""
    time_limit: Duration = Duration("8h")
    """The most load time for each target. Probes are planned to end within it, and one that runs late is cut off."""
