"""What the operator and its pods may do, and what a benchmark can make them do."""

import pytest

from latbench.kube.api import Api, ApiError
from latbench.spec.benchmark import KIND
from support.argo_cd import sync_as_argo_cd
from support.cluster import Namespace, until
from support.control_plane import render
from support.scheduled import Scheduled
from support.stacks import template
from support.stage_hand import (
    RESTRICTED,
    Coordinator,
    add_server,
    add_stateful_server,
    new_pods,
    place,
    set_state,
    set_status,
    start,
    stop,
)

SERVICE = [{"name": "prod", "service": {"name": "llm"}}]
HOSTED = {"name": "hosted", "url": "https://llm.example.com/v1"}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
KEY = {"secretKeyRef": {"name": "llm", "key": "token"}}


def verbs_in(rules):
    return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


def copy_each_kind(ns):
    """Only the Deployment exists, and it mounts a claim of some storage class."""
    ns.create("PersistentVolumeClaim", "cache", spec=CLAIM | {"storageClassName": "disk"})
    pod = template({"app": "cached"}, securityContext=RESTRICTED)
    pod["spec"]["volumes"] = [{"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}]
    ns.create("Deployment", "cached", spec={"selector": {"matchLabels": {"app": "cached"}}, "template": pod})
    for field in ("fromDeployment", "fromLeaderWorkerSet", "fromInferenceService"):
        ns.benchmark(field.lower(), targets=[{"name": "a", "vllm": {field: "cached"}}])
        ns.when(field.lower(), lambda status: status["targets"][0].keys() & {"reason", "error"})


# These come first: they start operators of their own, and the others share one.
@pytest.mark.parametrize("release", ["narrow", "wide"])
def test_an_install_for_one_namespace_or_for_all_uses_every_verb_that_it_is_given_and_no_other(plane, bare, release):
    values = {"watchNamespace": bare.name * (release == "narrow"), "rbac": {"aggregate": False}}
    add_server(bare)
    add_stateful_server(bare, "shard")
    with plane.operator(values, release=release):
        bare.benchmark(
            "all",
            targets=[
                {"name": "shards", "service": {"name": "shard"}},
                {"name": "direct", "deployment": {"name": "llm"}},
            ],
            ttlSecondsAfterFinished=0,
        )
        Coordinator(bare, "all").finish()
        Coordinator(bare, "all").finish()
        until(lambda: not bare.get(KIND, "all"))
        Scheduled(bare, {"targets": SERVICE}).after(lambda run: Coordinator(bare, run).finish())
        bare.create("PersistentVolumeClaim", "models", spec=CLAIM)
        restricted = {"spec": {"containers": [{"name": "vllm", "securityContext": RESTRICTED}]}}
        server = {"model": "m", "modelCache": {"claimName": "models"}, "podTemplate": restricted}
        bare.benchmark("crash", targets=[{"name": "a", "vllm": server}])
        stop(bare, new_pods(bare, "crash", "server")[0], exitCode=1)
        bare.finished("crash")
        tuned = {"name": "a", "vllm": {"model": "m", "podTemplate": restricted, "tune": {}}}
        bare.benchmark("tuned", targets=[tuned], load={"search": {}, "workers": 1})
        start(bare, new_pods(bare, "tuned", "server")[0])
        Coordinator(bare, "tuned", claim=False)
        new_pods(bare, "tuned", "keeper")
        plane.api.delete(bare.get(KIND, "tuned"))
        copy_each_kind(bare)
        earlier = sync_as_argo_cd(plane, bare, run=1)
        sync_as_argo_cd(plane, bare, run=2)
        until(lambda: "argocd.argoproj.io/ignore-healthcheck" in bare.get(KIND, earlier)["metadata"]["annotations"])
    made = plane.calls(f"{release}-operator")
    assert [call["requestURI"] for call in made if call.get("responseStatus", {}).get("code") == 403] == []
    used = {
        ("/".join(filter(None, map(call["objectRef"].get, ["resource", "subresource"]))), call["verb"]) for call in made
    }
    assert verbs_in(rule for body in render("latbench-operator", values) for rule in body.get("rules", [])) == used


def test_the_operators_pod_meets_the_restricted_level(bare):
    values = {"prometheus": {"url": "http://prometheus", "bearerTokenSecret": {"name": "a", "key": "b"}}}
    [pod] = [body["spec"]["template"] for body in render("latbench-operator", values) if body["kind"] == "Deployment"]
    assert bare.create("Pod", "operator", spec=pod["spec"] | {"serviceAccountName": "default"})


def test_the_account_that_a_pod_template_names_gains_the_verbs_that_a_coordinator_uses_and_no_others(plane, ns):
    ns.create("ServiceAccount", "cloud")
    api, used = Api.connect(plane.account(ns.name, "cloud")), set()
    review = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": ns.name}}
    before, call = api.call("POST", *review)["status"]["resourceRules"], api.call

    def recording(method, path, *args, **options):
        used.add((path.split("/")[-2], method.lower()))
        return call(method, path, *args, **options)

    api.call = recording
    ns.benchmark("own", targets=[HOSTED], podTemplate={"spec": {"serviceAccountName": "cloud"}})
    coordinator = Coordinator(ns, "own", api=lambda _: api)
    gained = [rule for rule in call("POST", *review)["status"]["resourceRules"] if rule not in before]
    assert coordinator.workers[0]["spec"]["automountServiceAccountToken"] is False
    coordinator.finish()
    assert verbs_in(gained) == used
    assert {name for rule in gained for name in rule["resourceNames"]} == {"own", *coordinator.arguments[1:]}


@pytest.mark.parametrize("spec", [{"hostNetwork": True}, {"volumes": [{"name": "tmp", "hostPath": {"path": "/"}}]}])
def test_a_pod_template_is_held_to_the_namespaces_pod_security_level(ns, spec):
    ns.benchmark("bold", targets=[HOSTED], podTemplate={"spec": spec})
    assert 'violates PodSecurity "restricted' in ns.target_when("bold", reason="Refused")["message"]


def test_no_reference_or_template_reaches_another_namespace(plane, ns):
    other = Namespace(plane.api)
    add_server(other)
    other.benchmark("theirs", targets=SERVICE, cancel=True)
    other.finished("theirs")
    for name in (f"../../{other.name}/services/llm", f"{other.name}/llm", "llm%2F..", "llm?namespace=a"):
        for target in ({"service": {"name": name}}, {"vllm": {"fromDeployment": name}}):
            with pytest.raises(ApiError, match="should match"):
                ns.benchmark("path", targets=[{"name": "a", **target}])
    with pytest.raises(ApiError, match="unknown field"):
        ns.benchmark("field", targets=[HOSTED | {"apiKey": {"secretKeyRef": KEY["secretKeyRef"] | {"namespace": "a"}}}])

    already = len(plane.calls("latbench-operator"))
    away = {"metadata": {"namespace": other.name, "ownerReferences": [{"name": "theirs"}], "finalizers": ["a/b"]}}
    ns.benchmark("service", targets=SERVICE)
    ns.benchmark("copy", targets=[{"name": "a", "vllm": {"fromDeployment": "llm"}}])
    ns.benchmark("baseline", targets=[HOSTED], baseline={"benchmark": "theirs"})
    ns.benchmark("query", targets=[HOSTED | {"podSelector": {"app": f"llm&namespace={other.name}"}}])
    ns.benchmark("selector", targets=[HOSTED | {"podSelector": {"app": "llm"}}], podTemplate=away)
    coordinator = Coordinator(ns, "selector")
    assert coordinator.observe().pods == {} and "finalizers" not in coordinator.pod["metadata"]
    coordinator.finish()
    for name in ("service", "copy"):
        assert f"does not exist in namespace {ns.name}" in ns.target_when(name, reason="TargetNotFound")["message"]
    assert "there is no other benchmark theirs" in ns.finished("baseline")["message"]
    assert "podSelector" in ns.finished("query")["message"]
    assert ns.finished("selector")["phase"] == "Passed"
    touched = [call["objectRef"] for call in plane.calls("latbench-operator")[already:]]
    assert [
        ref for ref in touched if ref.get("namespace") == other.name and ref["resource"] in ("services", "deployments")
    ] == []


def test_keys_reach_only_the_pods_that_send_requests_and_literal_ones_no_result(ns):
    vllm = {
        "model": "m",
        "args": ["--api-key", "canary-1"],
        "env": [{"name": "HF_TOKEN", "value": "canary-2"}],
        "podTemplate": {"spec": {"containers": [{"name": "vllm", "securityContext": RESTRICTED}]}},
    }
    dataset = {"url": "https://me:canary-3@files.example/a.jsonl?signature=canary-4"}
    targets = [{"name": "a", "vllm": vllm, "apiKey": KEY}]
    ns.benchmark("keyed", targets=targets, workload={"dataset": dataset}, archive={"url": "s3://results"})
    [server] = new_pods(ns, "keyed", "server")
    start(ns, server)
    coordinator = Coordinator(ns, "keyed")
    coordinator.finish()
    [archiver] = new_pods(ns, "keyed", "archiver")
    pods = coordinator.pod, *coordinator.workers, server, archiver
    assert ["secretKeyRef" in str(pod["spec"]) for pod in pods] == [True, True, False, False]
    assert [pod["spec"]["automountServiceAccountToken"] for pod in pods] == [True, False, False, False]
    assert all("holdApplication" in pod["metadata"]["annotations"]["proxy.istio.io/config"] for pod in pods)
    assert "canary" not in str([ns.result("keyed").stored(), ns.status("keyed"), ns.find("Event")])


@pytest.mark.parametrize("kind", ["containers", "initContainers"], ids=["classic", "native"])
def test_no_load_starts_until_the_sidecar_of_every_pod_is_ready(ns, kind):
    sidecar = {"name": "mesh", "image": "mesh:1", "securityContext": RESTRICTED}
    template = {"spec": {kind: [sidecar | ({"restartPolicy": "Always"} if kind == "initContainers" else {})]}}
    server = {"name": "vllm", "securityContext": RESTRICTED}
    own = {"spec": template["spec"] | {"containers": [server, *template["spec"].get("containers", [])]}}
    ns.benchmark("meshed", targets=[{"name": "a", "vllm": {"model": "m", "podTemplate": own}}], podTemplate=template)
    pods = []
    for number, component in enumerate(["server", "coordinator", "worker"], 1):
        [pod] = new_pods(ns, "meshed", component)
        place(ns, pod)
        set_state(ns, pod, {"running": {}}, phase="Running", podIP=f"10.9.9.{number}")
        pods.append(pod)
        if component == "server":
            ns.target_when("meshed", reason="NotReady", phase="Preparing")
            assert not ns.children("meshed", "coordinator")
            set_status(ns, pods.pop(), conditions=[{"type": "Ready", "status": "True"}])
    for pod in pods:
        name = pod["metadata"]["name"]
        ns.when("meshed", lambda status, name=name: f"{name} is running and not ready" in status["message"])
        assert "surroundings" not in ns.children("meshed", "link", "ConfigMap")[0]["data"]
        set_status(ns, pod, conditions=[{"type": "Ready", "status": "True"}])
    ns.target_when("meshed", phase="Running")
