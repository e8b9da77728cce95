"""`latbench doctor -f`: takes a manifest through the operator's own checks, with the rights of whoever asks."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime

from latbench.errors import BadInput, CannotMeasure
from latbench.kube.api import API_VERSION, Api, ApiError, Object
from latbench.manifest.reader import Manifest, parse_spec
from latbench.spec.benchmark import KIND, BenchmarkSpec
from latbench_operator.benchmark.admission import admit
from latbench_operator.benchmark.baseline import check_baseline
from latbench_operator.benchmark.canary import inherited_fields
from latbench_operator.benchmark.observe import observe
from latbench_operator.benchmark.precheck import Check, checks, failed
from latbench_operator.names import ChildNames
from latbench_operator.observation import Observation
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.settings import Settings
from latbench_operator.state_machine.preparing import create_servers
from latbench_operator.state_machine.statuses import first_status
from latbench_operator.waits import Reason


class _WithFile(Api):
    """The cluster as it would be with the file's other documents applied."""

    def __init__(self, api: Api, manifests: list[Manifest]) -> None:
        super().__init__(api.configuration)
        self._manifests = manifests

    def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        for manifest in self._manifests:
            if (manifest.kind, manifest.name, manifest.namespace or namespace) == (kind, name, namespace):
                metadata = manifest.document["metadata"] | {"namespace": namespace, "uid": ""}
                spec = ({"type": "ClusterIP"} if kind == "Service" else {}) | (manifest.document.get("spec") or {})
                return {"status": {}} | manifest.document | {"metadata": metadata, "spec": spec}
        return super().get(kind, namespace, name)


def _benchmark(manifest: Manifest, spec: BenchmarkSpec, namespace: str, now: datetime) -> Object:
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": manifest.name, "namespace": namespace, "uid": str(uuid.uuid4())},
        "spec": spec.model_dump(mode="json", exclude_none=True, exclude_unset=True) | {"run": spec.run},
        "status": {"startedAt": now.isoformat()},
    }


def _target(api: Api, observation: Observation) -> Iterator[Check]:
    servers: list[Object] = []
    observe(api, observation)
    if managed := observation.target.managed:
        decision = create_servers(observation, managed)
        if decision and (refused := decision.fault or decision.wait):
            yield Check("Server", "fail", refused.message)
        servers = decision.planned_servers if decision else []
    elif not isinstance(observation.endpoint, Endpoint):
        yield failed("Target", observation.endpoint)
    for check in checks(api, observation, servers, read_secrets=True):
        is_own_refusal = check.obstacle and check.obstacle.reason == Reason.FORBIDDEN
        yield Check(check.topic, "unknown", "a dry run needs the right to create Pods") if is_own_refusal else check


def _load_image(api: Api, namespace: str, settings: Settings) -> Check:
    try:
        absent = [name for name in settings.image_pull_secrets if not api.get("Secret", namespace, name)]
    except ApiError:
        absent = []
    if absent:
        return Check("Load image", "warn", f"namespace {namespace} has no pull secret {absent[0]}", "copy it there")
    found = f"only a pod can show that {settings.image} can be pulled; the operator tries it before it starts a server"
    return Check("Load image", "unknown", found)


def check_manifests(
    api: Api, manifests: list[Manifest], namespace: str, settings: Object
) -> Iterator[tuple[str, Check]]:
    """Each check, with what it is about. `settings` are the operator's."""
    known = {field.alias or name for name, field in Settings.model_fields.items()}
    # The operator may be a later version than this command.
    parsed = Settings.model_validate({name: value for name, value in settings.items() if name in known})
    now, with_file = datetime.now(UTC), _WithFile(api, [manifest for manifest in manifests if not manifest.spec])
    for manifest in manifests:
        if not (spec := manifest.spec):
            continue
        own_namespace = manifest.namespace or namespace
        benchmark = _benchmark(manifest, spec, own_namespace, now)
        try:
            if inherited := inherited_fields(api, benchmark):
                benchmark["spec"] |= inherited
                spec = parse_spec(benchmark["spec"])
            admit(spec, parsed.limits)
            if manifest.kind == KIND:
                check_baseline(api, benchmark)
        except (BadInput, CannotMeasure, ApiError) as error:
            yield manifest.name, Check("Spec", "unknown" if isinstance(error, ApiError) else "fail", str(error))
            continue
        is_stored = spec.baseline and not spec.baseline_target
        found = "the operator accepts it" + (", and its baseline can be compared" if is_stored else "")
        yield manifest.name, Check("Spec", "ok", found)
        yield manifest.name, _load_image(with_file, own_namespace, parsed)
        for target in spec.targets:
            status, child_names = first_status(target.name, now), ChildNames(benchmark, target.name)
            observation = Observation(child_names, spec, target, parsed, now, status, [status], [])
            subject = f"{manifest.name}, target {target.name}"
            try:
                for check in _target(with_file, observation):
                    yield subject, check
            except ApiError as error:
                yield subject, Check("Target", "unknown", str(error))
