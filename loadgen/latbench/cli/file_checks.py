"""`latbench doctor -f`: checks a manifest, or a values file of the latbench-compare chart."""

import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from typer import echo

from latbench.cli.cluster import Cluster
from latbench.cli.display import show_finding
from latbench.errors import BadInput
from latbench.kube.api import Api
from latbench.kube.doctor import operator_settings
from latbench.manifest.documents import MAX_BYTES, read_documents
from latbench.manifest.reader import Manifest, read_manifest
from latbench_operator.benchmark.dry_run import check_manifests


def _is_values_file(path: Path) -> bool:
    # The manifest reader explains a file that cannot be read.
    with suppress(OSError, BadInput):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            values = [document.value for document in read_documents(path.read_bytes())]
            return len(values) == 1 and isinstance(values[0], dict) and not values[0].keys() & {"apiVersion", "kind"}
    return False


def _manifest_or_values(path: Path, chart: str, namespace: str) -> list[Manifest]:
    if not _is_values_file(path):
        return read_manifest(path)
    command = ["helm", "template", f"--namespace={namespace}", "--values=-", "--", "compare", chart]
    try:
        rendered = subprocess.run(command, input=path.read_bytes(), capture_output=True, check=False)
    except FileNotFoundError:
        raise BadInput(f"{path} has no kind, so it is taken for a values file, which needs helm; install it") from None
    if rendered.returncode:
        why = rendered.stderr.decode(errors="replace").strip().partition("\n\nUse --debug")[0]
        raise BadInput(f"{path} is taken for a values file of {chart} (see --chart), and Helm says: {why}")
    with TemporaryDirectory() as folder:
        manifest = Path(folder, "rendered.yaml")
        manifest.write_bytes(rendered.stdout)
        try:
            return read_manifest(manifest)
        except BadInput as error:
            raise BadInput(str(error).replace(str(manifest), f"{path} as Helm renders it")) from None


def read_file_to_check(path: Path, chart: str, cluster: Cluster, namespace: str) -> list[Manifest]:
    manifests = _manifest_or_values(path, chart, namespace)
    cluster.check_namespaces(manifests)
    return manifests


def show_file_checks(api: Api, manifests: list[Manifest], namespace: str) -> bool:
    """Returns whether none failed."""
    settings = operator_settings(api, namespace)
    if not settings:
        show_finding("Settings", "unknown", "the operator's cannot be read, so the chart's defaults are assumed", "")
    passed, heading = True, None
    for subject, check in check_manifests(api, manifests, namespace, settings or {"image": "latbench"}):
        if subject != heading:
            heading = subject
            echo(f"\n{heading}")
        show_finding(check.topic, check.state, check.found, check.fix)
        passed = passed and check.state != "fail"
    return passed
