"""A run that measures only some targets again."""

from typing import Annotated

from pydantic import Field

from latbench.spec.base import Model, Name, ObjectName


class Rerun(Model):
    """Measures some targets again, and keeps an earlier run's measurements of the others. In a cluster only."""

    targets: Annotated[list[Name], Field(min_length=1, max_length=10)]
    """The targets to measure. One that the earlier run lacks or did not finish is measured too."""
    keep_from: ObjectName | None = None
    """The benchmark whose measurements are kept. Default: this one's previous run, or else its Helm release's."""
