"""Each fault starts its trial's benchmark, disturbs it, and says which endings are then true."""

import time

from chaos.world import HOME, OPERATOR, OPERATOR_PODS, SPARE_NODE, on_the_spare_node
from latbench.spec.benchmark import KIND
from support.cluster import until
from support.webhook import accept

WAYS = ("deleted", "force-deleted", "evicted", "SIGKILL")
_NAMESPACE_DELAY_S = 5
"""Kubernetes waits this long before it deletes anything in a deleted namespace."""
_FATES = {"deleted": "Lost", "force-deleted": "Lost", "evicted": "Evicted", "SIGKILL": "Crashed"}
_NO_REPLIES = {"Unreachable", "ServerUnavailable", "TooManyErrors", "NothingSucceeded", "ErrorsRanAway", "UsersStuck"}
_PARTITIONS = {
    ("worker", "coordinator"): {"WorkerLost", "CoordinatorUnreachable"},
    ("worker", "server"): _NO_REPLIES,
    ("coordinator", "server"): {"Unreachable", "PreflightFailed", "OtherTrafficUnknown"},
    ("coordinator", "API server"): set(),
}


def _begin(trial):
    trial.serve()
    trial.apply()
    trial.await_moment()


def _kill(trial, pod):
    """Returns whether there was a pod to kill."""
    is_killed = bool(pod and trial.world.kill(pod, trial.how))
    trial.missed |= not is_killed
    return is_killed


def _causes(role, how):
    """A pod that is gone before the operator looks can only be called lost."""
    return {f"{role}{_FATES[how]}", f"{role}Lost"}


def _load_pod_killed(trial, role):
    _begin(trial)
    trial.how = trial.draw.choice(WAYS)
    if _kill(trial, trial.victim(role)):
        trial.causes = _causes(role.capitalize(), trial.how)


def coordinator_killed(trial):
    _load_pod_killed(trial, "coordinator")


def worker_killed(trial):
    _load_pod_killed(trial, "worker")


def target_killed(trial):
    trial.replicas, trial.how = trial.draw.choice([1, 2]), trial.draw.choice(WAYS)
    _begin(trial)
    if _kill(trial, pod := trial.victim("server")):
        trial.hit = pod["metadata"]["name"], time.time()
        trial.causes = _causes("Server", trial.how) if trial.how == "SIGKILL" else {"TargetEvicted"}
        if "app" not in pod["metadata"]["labels"]:
            trial.causes |= _causes("Server", trial.how)


def archiver_killed(trial):
    trial.milestone, trial.delay_s, trial.how = "archiver", 0, trial.draw.choice(WAYS)
    _begin(trial)
    if _kill(trial, trial.victim("archiver")) and trial.how == "SIGKILL":
        trial.causes = {"UploadFailed"}


def node_lost(trial):
    """The node of a server or of the load pods falls silent until the run has ended, with its pods dead or alive."""
    world, role = trial.world, trial.draw.choice(["server", "server", "coordinator"])
    fate = trial.draw.choice(["cut off", "powered off"])
    if trial.milestone.startswith("archiv"):
        role, trial.milestone, trial.delay_s = "archiver", "archiver", 0
    trial.how = f"the {role}'s is {fate}"
    if role == "server":
        trial.replicas = trial.draw.choice([1, 2, 2])
        trial.server_pods = on_the_spare_node(evicted_after_s=60, one_replica_only=trial.replicas == 2)
        causes = _NO_REPLIES | _causes("Server", "evicted") | {"TargetEvicted", "PreflightFailed"}
    else:
        trial.load_pods = on_the_spare_node(evicted_after_s=5)
        causes = _causes("Coordinator", "evicted") | _causes("Worker", "evicted") | {"PrecheckFailed"}
    world.await_spare_node()
    _begin(trial)
    if not trial.victim(role):
        return
    pods = [pod for pod in trial.ns.find("Pod") if pod["spec"].get("nodeName") == SPARE_NODE]
    trial.missed |= not pods
    with world.dropping(SPARE_NODE, "iifname eth0", "oifname eth0"):
        trial.causes = causes
        if lost := [pod for pod in trial.running("server") if pod["spec"]["nodeName"] == SPARE_NODE]:
            trial.hit = lost[0]["metadata"]["name"], time.time()
        for pod in pods if fate == "powered off" else []:
            world.kill(pod, "SIGKILL")
        trial.until(trial.is_finished, "Finished")
    trial.reconnected_at = time.time()


def partition(trial):
    """Two pods cannot reach each other, for some seconds or until the run has ended."""
    (role, other), causes = trial.draw.choice(list(_PARTITIONS.items()))
    is_lasting = other != "API server" and trial.draw.random() < 0.3
    seconds = trial.draw.uniform(5, 30) if other == "API server" else trial.draw.uniform(1, 12)
    trial.how = f"{role} from {other} {'for good' if is_lasting else f'for {seconds:.0f} s'}"
    _begin(trial)
    if not (pod := trial.victim(role)):
        return
    own = pod["status"]["podIP"]
    matches = [f"ip saddr {own} tcp dport 6443"]
    if other != "API server":
        peers = [peer["status"]["podIP"] for peer in trial.running(other)]
        matches = [f"ip saddr {one} ip daddr {two}" for peer in peers for one, two in ((own, peer), (peer, own))]
    trial.missed |= not matches
    with trial.world.dropping(pod["spec"]["nodeName"], *matches):
        trial.causes, trial.may_lack_server_figures = causes, (role, other) == ("coordinator", "server")
        end = time.monotonic() + seconds
        trial.until(trial.is_finished if is_lasting else lambda: time.monotonic() > end, "Finished")


def _kill_operator(trial):
    world = trial.world
    with world.turns[OPERATOR], world.operator_cannot_act():
        for pod in world.api.find("Pod", HOME, OPERATOR_PODS):
            world.kill(pod, trial.how)
        time.sleep(3)  # For the kubelet to report it.
        world.scale(OPERATOR, 1, OPERATOR_PODS)


def operator_killed(trial):
    trial.how = trial.draw.choice(WAYS)
    _begin(trial)
    _kill_operator(trial)


def two_operators(trial):
    trial.serve()
    trial.apply()
    with trial.world.turns[OPERATOR]:
        trial.world.scale(OPERATOR, 2, OPERATOR_PODS)
        try:
            end = time.monotonic() + 30  # Other trials wait for their turn.
            trial.until(lambda: trial.is_finished() or time.monotonic() > end)
        finally:
            trial.world.scale(OPERATOR, 1, OPERATOR_PODS)


def api_server_away(trial):
    world, trial.how = trial.world, trial.draw.choice(["killed", "frozen"])
    _begin(trial)
    with world.turns["api"], world.operator_cannot_act():
        world.cluster("api", trial.how, str(world.outage_s)).check_returncode()


def prometheus_away(trial):
    world = trial.world
    with world.turns["prometheus"]:
        _begin(trial)
        world.scale("prometheus", 0, "app=prometheus")
        time.sleep(world.outage_s)
        world.scale("prometheus", 1, "app=prometheus")


def webhook_away(trial):
    """It refuses every notice until the run has ended, and the operator is then killed."""
    world = trial.world
    _begin(trial)
    with world.turns["webhook"]:
        world.webhook.answer = lambda _: (503, {}, "")
        try:
            trial.until(trial.is_finished, "Finished")
            trial.how = "SIGKILL"
            _kill_operator(trial)
        finally:
            world.webhook.answer = accept


def permissions_withdrawn(trial):
    """All of the operator's, or those for one kind of object."""
    world, role = trial.world, f"{OPERATOR}-{HOME}"
    trial.how = trial.draw.choice(["all", "pods", "configmaps", "latencybenchmarks/status", "roles"])
    _begin(trial)
    with world.turns["permissions"]:
        rules = world.api.get("ClusterRole", None, role)["rules"]
        kept = [rule for rule in rules if trial.how not in ("all", *rule["resources"])]
        with world.operator_cannot_act():
            world.api.patch("ClusterRole", None, role, {"rules": kept})
            time.sleep(trial.draw.uniform(0.05, 0.25) * world.outage_s)
            world.api.patch("ClusterRole", None, role, {"rules": rules})


def quota_full(trial):
    """It leaves room for none or only some of the run. Half of those on pods are never lifted."""
    trial.how = resource = trial.draw.choice(["pods", "pods", "configmaps"])
    room, lifted_after_s = trial.draw.randrange(2), trial.draw.uniform(0, 15)
    lifted = resource == "configmaps" or trial.draw.random() < 0.5
    trial.serve()
    if resource == "configmaps":
        trial.apply()
        trial.await_moment()
    used = len(trial.ns.find("Pod" if resource == "pods" else "ConfigMap"))
    quota = trial.ns.create("ResourceQuota", "full", spec={"hard": {resource: used + room}})
    trial.until(lambda: trial.ns.get("ResourceQuota", "full")["status"].get("used"))
    if not trial.runs:
        trial.apply()
    # The operator does not wait for a quota that could never hold a managed server and its load pods.
    least_pods = 2 + trial.workers
    too_small = resource == "pods" and any(map(trial.is_managed, trial.names)) and used + room < least_pods
    trial.causes, trial.may_pass = {"QuotaExceeded"} if too_small or not lifted else set(), lifted
    if lifted:
        time.sleep(lifted_after_s)
        trial.api.delete(quota)


def image_cannot_be_pulled(trial):
    trial.how = role = trial.draw.choice(["coordinator", "worker", "server"])
    absent = "registry.invalid/absent:1"
    if role == "server":
        trial.kind, trial.server_image = "vllm", absent
    else:
        trial.load_pods = {"containers": [{"name": role, "image": absent}]}
    trial.causes, trial.may_pass = {"ImagePullFailed"}, False
    _begin(trial)


def sidecar_never_exits(trial):
    """As process 1 it ignores SIGTERM, too."""
    sidecar = {"name": "proxy", "image": trial.server_image, "command": ["sleep", "3600"]}
    trial.how = trial.draw.choice(["containers", "initContainers"])
    native = {"restartPolicy": "Always"} if trial.how == "initContainers" else {}
    trial.load_pods = {trial.how: [sidecar | native]}
    _begin(trial)


def secret_missing(trial):
    trial.how = trial.draw.choice(["absent", "lacks the key", "deleted"])
    trial.target["apiKey"] = {"secretKeyRef": {"name": "llm", "key": "token"}}
    content = {"token" if trial.how == "deleted" else "other": "canary-key"}
    secret = trial.how != "absent" and trial.ns.create("Secret", "llm", stringData=content)
    trial.causes, trial.may_pass = {"MissingReference"}, trial.how == "deleted"
    _begin(trial)
    if trial.how == "deleted":
        trial.api.delete(secret)


def cancelled(trial):
    _begin(trial)
    trial.ns.patch(KIND, trial.name, spec={"cancel": True})
    trial.causes = {"Cancelled"}


def deleted_and_made_again(trial):
    _begin(trial)
    trial.api.delete(trial.ns.get(KIND, trial.name))
    trial.deleted[trial.run] = time.time()
    trial.apply()


def namespace_deleted_with_no_operator(trial):
    world = trial.world
    _begin(trial)
    with world.turns[OPERATOR], world.operator_cannot_act():
        world.api.patch("Deployment", HOME, OPERATOR, {"spec": {"replicas": 0}})
        for pod in world.api.find("Pod", HOME, OPERATOR_PODS):
            world.kill(pod, "force-deleted")
        trial.api.delete(trial.ns.body)
        trial.deleted[trial.run] = time.time() + _NAMESPACE_DELAY_S
        try:
            until(lambda: not trial.api.get("Namespace", None, trial.ns.name), 180 + world.outage_s, every_s=0.5)
        finally:
            world.scale(OPERATOR, 1, OPERATOR_PODS)
