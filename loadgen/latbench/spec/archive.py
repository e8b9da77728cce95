"""The spec of the archive, which keeps a run's files after its benchmark is deleted."""

from typing import Annotated

from pydantic import Field

from latbench.spec.base import Model, ObjectName, exactly_one, needs

_FOLDER = "[A-Za-z0-9_][-._=A-Za-z0-9]*"


class ClaimedFolder(Model):
    """A folder on a PersistentVolumeClaim in the benchmark's namespace."""

    claim_name: ObjectName
    """The claim's name."""
    path: Annotated[str, Field(max_length=512, pattern=f"^/?({_FOLDER}(/{_FOLDER})*/?)?$")] = ""
    """The folder within the volume. Default: its root."""


class SecretRef(Model):
    """A Secret in the benchmark's namespace."""

    name: ObjectName
    """The Secret's name."""


class Archive(Model):
    """Where results are copied to. Each run gets a folder of its own, with result.json and report.html.

    A failed upload does not change the verdict.
    """

    rules = (exactly_one("url", "persistent_volume_claim"), needs("secret_ref", "url"))
    url: Annotated[str, Field(max_length=512, pattern=f"^(s3|gs|gcs)://{_FOLDER}(/{_FOLDER})*/?$")] | None = None
    """An existing bucket and a prefix, such as s3://benchmarks/latbench or gs://benchmarks."""
    persistent_volume_claim: ClaimedFolder | None = None
    """A folder on a volume. In a cluster only."""
    secret_ref: SecretRef | None = None
    """A Secret whose keys, such as AWS_ACCESS_KEY_ID, become environment variables of the upload.

    Default: the identity of the pod or, with `latbench run`, your own.
    """
    records: bool = False
    """Whether to archive the request records too, as one CSV row for each request."""
