"""Builds a target's RunConfig for a local run, and refuses fields that need a cluster."""

from pathlib import Path

from latbench.driver import RunConfig
from latbench.errors import BadInput
from latbench.plan.sizing import workers_for
from latbench.protocol.address import headers_of
from latbench.protocol.config import ClientConfig
from latbench.protocol.tls import tls_context
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Credential, Target


def local_config(spec: BenchmarkSpec, target: Target, folder: Path) -> RunConfig:
    """Relative paths in the spec are relative to `folder`."""

    def variable(field: str, credential: Credential) -> str:
        if not credential.env:
            raise BadInput(f"target {target.name}: {field} names a Secret, which needs a cluster; here, use env: NAME")
        return credential.env

    if not target.url:
        raise BadInput(f"target {target.name} needs a cluster: use `latbench apply` or kubectl, or give it a url")
    if target.ca and not target.ca.path:
        raise BadInput(f"target {target.name}: ca names an object in a cluster; here, use path")
    data_file = spec.data_file.location(folder) if spec.data_file else None
    if spec.data_file and not data_file:
        raise BadInput("a configMap or persistentVolumeClaim is read in a cluster only; here, name the file by path")
    config = RunConfig(
        spec=spec,
        target=target.name,
        workers=workers_for(spec),
        key_variable=variable("apiKey", target.api_key) if target.api_key else None,
        header_variables={
            header.name: variable(header.name, header.value_from)
            for header in target.headers or []
            if header.value_from
        },
        ca_file=str(folder / Path(target.ca.path).expanduser()) if target.ca and target.ca.path else None,
        data_file=data_file,
    )
    # The keys and the CA file are read now, so that a later target does not fail on them after an hour of load.
    headers_of(ClientConfig([], key_variable=config.key_variable, header_variables=config.header_variables))
    if config.ca_file:
        tls_context(config.ca_file)
    return config
