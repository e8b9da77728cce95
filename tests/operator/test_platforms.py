"""The real API server, with admission policies that refuse what GKE Autopilot and OpenShift refuse."""

import shutil

import pytest
import yaml

from latbench.kube.api import ApiError
from latbench.spec.benchmark import KIND
from support.argo_cd import sync_as_argo_cd
from support.cluster import Namespace, until
from support.control_plane import ROOT, render, run
from support.stage_hand import Coordinator, new_pods, start

HOSTED = [{"name": "hosted", "url": "https://llm.example.com/v1"}]
AUTOPILOT_KEYS = ["cloud.google.com/gke-accelerator", "cloud.google.com/gke-spot", "kubernetes.io/arch"]
AUTOPILOT = {
    "[denied by autogke-node-affinity-selector-limitation] Key is not allowed with node affinity": (
        "object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms"
        f".orValue([]).all(term, term.matchExpressions.all(match, match.key in {AUTOPILOT_KEYS}))"
    ),
    "[denied by autogke-node-affinity-selector-limitation] Key is not allowed with node selector": (
        f"object.spec.?nodeSelector.orValue({{}}).all(key, key in {AUTOPILOT_KEYS})"
    ),
    # As older versions of Autopilot do.
    "[denied by autogke-node-affinity-selector-limitation] disallows use of safe-to-evict=false": (
        "!('cluster-autoscaler.kubernetes.io/safe-to-evict' in object.metadata.?annotations.orValue({}))"
    ),
}
RESTRICTED_V2 = {
    f"provider restricted-v2: .spec.securityContext.{field}: Invalid value: not in the namespace's range": (
        f"object.spec.?securityContext.?{field}.orValue(1000650000) >= 1000650000"
    )
    for field in ("fsGroup", "runAsUser")
}


def enforce(plane, ns, rules):
    """Returns once the API server refuses a pod that breaks the rules."""
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    scope = {"resourceRules": [pods], "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}}
    validations = [{"expression": rule, "message": message, "reason": "Forbidden"} for message, rule in rules.items()]
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": scope, "validations": validations},
        "ValidatingAdmissionPolicyBinding": {"policyName": ns.name, "validationActions": ["Deny"]},
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": ns.name}}
    bodies = [common | {"kind": kind, "spec": spec} for kind, spec in specs.items()]
    plane.kubectl("create", "-f", "-", text=yaml.safe_dump_all(bodies))
    bad = {"containers": [{"name": "a", "image": "a"}], "nodeSelector": {"a": "b"}, "securityContext": {"fsGroup": 1}}

    def is_refused():
        try:
            path = f"/api/v1/namespaces/{ns.name}/pods"
            ns.api.call("POST", path, {"metadata": {"name": "probe"}, "spec": bad}, {"dryRun": "All"})
        except ApiError as error:
            return "ValidatingAdmissionPolicy" in str(error)

    until(is_refused)


@pytest.fixture
def ns(plane, ns):
    return Namespace(plane.api, security="baseline")


def test_autopilots_example_runs_and_a_users_own_affinity_is_never_dropped(plane, ns):
    enforce(plane, ns, AUTOPILOT)
    values = yaml.safe_load((ROOT / "charts/latbench-compare/examples/gke-autopilot.yaml").read_text())
    spec = render("latbench-compare", values)[-1]["spec"]
    ns.benchmark("auto", **spec | {"targets": spec["targets"][:1], "load": {}})
    start(ns, new_pods(ns, "auto", "server")[0])
    Coordinator(ns, "auto").finish()
    assert ns.finished("auto")["phase"] != "Error"

    terms = [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    ns.benchmark("own", targets=HOSTED, podTemplate={"spec": {"affinity": affinity}})
    ns.when("own", lambda status: "not allowed with node affinity" in status["message"])


def test_on_openshift_a_run_archives_to_a_claim_and_its_coordinator_waits_for_the_pull_secret(plane, ns):
    enforce(plane, ns, RESTRICTED_V2)
    pull_secret = {"imagePullSecrets": [{"name": "dockercfg"}]}
    ns.patch("ServiceAccount", "default", **pull_secret)
    ns.create(
        "PersistentVolumeClaim",
        "disk",
        spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    )
    image = {"name": "latbench", "image": "image-registry.openshift-image-registry.svc:5000/team/latbench:1"}
    archive = {"persistentVolumeClaim": {"claimName": "disk"}, "records": True}
    ns.benchmark("shift", targets=HOSTED, archive=archive, podTemplate={"spec": {"containers": [image]}})
    assert "has no secret" in ns.target_when("shift", reason="ImagePullFailed")["message"]
    assert not ns.children("shift", "coordinator")
    [account] = ns.children("shift", "coordinator", "ServiceAccount")
    ns.patch("ServiceAccount", account["metadata"]["name"], **pull_secret)
    coordinator = Coordinator(ns, "shift")
    coordinator.finish()
    for pod in (coordinator.pod, *new_pods(ns, "shift", "archiver")):
        assert pull_secret.items() <= pod["spec"].items() and "fsGroup" not in pod["spec"]["securityContext"]


def test_argo_cd_rates_only_a_releases_current_benchmark_also_after_a_rollback(plane, ns):
    def rated():
        all_metadata = [benchmark["metadata"] for benchmark in ns.find(KIND)]
        return [
            one["name"] for one in all_metadata if "argocd.argoproj.io/ignore-healthcheck" not in one["annotations"]
        ]

    for run_number in (1, 2, 1):
        current = sync_as_argo_cd(plane, ns, run_number)
        until(lambda current=current: rated() == [current], explain=rated)
    assert len(ns.find(KIND)) == 2


def test_the_chart_keeps_its_crds_where_symbolic_links_are_left_out_as_by_flux(plane, tmp_path):
    def links(folder, names):
        return [name for name in names if (ROOT / folder / name).is_symlink()]

    chart = shutil.copytree(ROOT / "charts/latbench-operator", tmp_path / "chart", ignore=links)
    crds = filter(None, yaml.safe_load_all(run("helm", "show", "crds", chart)))
    assert sorted(crd["spec"]["names"]["kind"] for crd in crds) == [KIND, f"{KIND}Schedule"]
