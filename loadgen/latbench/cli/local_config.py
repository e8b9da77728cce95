"""What a manifest means on this machine: URLs, environment variables and files, with no cluster."""

from pathlib import Path

from latbench.driver import RunConfig
from latbench.errors import BadInput
from latbench.plan.sizing import workers_for
from latbench.protocol.address import headers_of
from latbench.protocol.config import ClientConfig
from latbench.protocol.tls import tls_context
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Credential, Target


def assign(spec: BenchmarkSpec, target: Target, folder: Path) -> RunConfig:
    """Relative paths count from `folder`."""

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
    assignment = RunConfig(
        spec=spec,
        target=target.name,
        workers=workers_for(spec),
        key_variable=variable("apiKey", target.api_key) if target.api_key else None,
        header_variables={
            one.name: variable(one.name, one.value_from) for one in target.headers or [] if one.value_from
        },
        ca_file=str(folder / Path(target.ca.path).expanduser()) if target.ca and target.ca.path else None,
        data_file=data_file,
    )
    # A later target's missing key or file should not show only after an hour of load.
    headers_of(
        ClientConfig([], True, key_variable=assignment.key_variable, header_variables=assignment.header_variables)
    )
    if assignment.ca_file:
        tls_context(assignment.ca_file)
    return assignment
