"""In a namespace that enforces the restricted Pod Security level."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from support import echo
from support.canary import FAILURES, HEADER, KEY, leaks
from support.cluster import conditions, until
from support.deployed import SHORT, shell
from support.stage_hand import RESTRICTED


@pytest.fixture
def restricted(ns):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    ns.api.patch("Namespace", None, ns.name, {"metadata": {"labels": labels}})
    return ns


def container(name, *command, **fields):
    return {"name": name, "image": os.environ["E2E_IMAGE"], "command": command, "securityContext": RESTRICTED, **fields}


def sidecar(name, **fields):
    """Ready once the test has made its file, and never ends by itself."""
    probe = {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1, "timeoutSeconds": 20}
    return container(name, "sh", "-c", "trap exit TERM; sleep 600 & wait", readinessProbe=probe, **fields)


def serve_echo(ns):
    """Its pod also holds a claim on the one folder of a node that anyone may write to."""
    size, disk = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"], "storageClassName": ns.name}
    volume = {"metadata": {"name": ns.name}, "spec": disk | {"capacity": size, "hostPath": {"path": "/tmp"}}}
    ns.create("PersistentVolumeClaim", "disk", spec=disk | {"resources": {"requests": size}})
    server = container("echo", "python", "-c", Path(echo.__file__).read_text())
    server["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    server["volumeMounts"] = [{"name": "disk", "mountPath": "/disk"}]
    volumes = [{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]
    volume = ns.api.create({"kind": "PersistentVolume", **volume})
    ns.create("Pod", "echo", {"app": "echo"}, spec={"containers": [server], "volumes": volumes})
    ns.create("Service", "echo", spec={"selector": {"app": "echo"}, "ports": [{"port": 8000}]})
    return volume


def started(ns, component):
    def probe():
        pods = ns.children("keyed", component)
        return pods and pods[0]["status"]["phase"] == "Running" and pods[0]["metadata"]["name"]

    return until(probe, explain=lambda: ns.status("keyed"))


def test_a_run_waits_for_late_sidecars_and_keys_that_the_server_echoes_show_nowhere(restricted, request):
    ns, volume = restricted, serve_echo(restricted)
    request.addfinalizer(lambda: ns.api.delete(volume))
    ns.create("Secret", "keys", stringData={"key": KEY, "header": HEADER})
    key, header = ({"secretKeyRef": {"name": "keys", "key": name}} for name in ("key", "header"))
    target = {"name": "echo", "service": {"name": "echo"}, "model": "echo"}
    ns.benchmark(
        "keyed",
        targets=[target | {"apiKey": key, "headers": [{"name": "X-Auth", "valueFrom": header}]}],
        workload=SHORT,
        load={"warmup": "0s", "stages": [{"concurrency": 1, "requests": 7}]},
        archive={"persistentVolumeClaim": {"claimName": "disk", "path": ns.name}, "records": True},
        podTemplate={
            "spec": {"initContainers": [sidecar("native", restartPolicy="Always")], "containers": [sidecar("classic")]}
        },
    )
    coordinator, worker = pods = started(ns, "coordinator"), started(ns, "worker")
    follow = ["kubectl", "-n", ns.name, "logs", "--follow", "--container=latbench"]
    logs = [subprocess.Popen([*follow, pod], stdout=subprocess.PIPE, text=True) for pod in pods]
    for log in logs:
        request.addfinalizer(log.kill)
    assert "serviceaccount" not in ns.kubectl("exec", worker, "-c", "latbench", "--", "cat", "/proc/mounts")
    # Each pod is held by one sidecar alone for a while: first a classic one, then a native one.
    ready = {coordinator: ["native", "classic"], worker: ["classic", "native"]}
    for pod, (first, _) in ready.items():
        ns.kubectl("exec", pod, "-c", first, "--", "touch", "/tmp/ready")
    for pod, (_, last) in ready.items():
        until(lambda pod=pod, last=last: f"[{last}]" in str(ns.get("Pod", pod)["status"]["conditions"]))
        ns.when("keyed", lambda status, pod=pod: f"{pod} is running and not ready" in status["message"])
        released = time.time()
        ns.kubectl("exec", pod, "-c", last, "--", "touch", "/tmp/ready")

    status = ns.finished("keyed")
    [result] = ns.result("keyed").targets
    assert result.started > released and conditions(status)["Archived"]["status"] == "True"
    assert {error.kind for error in result.stages[0].errors if "[hidden]" in error.example} == FAILURES
    folder = status["archive"]["location"].replace("disk:", "/disk")
    archived = ns.kubectl("exec", "echo", "--", "sh", "-c", f"cd {folder} && tail -n +1 * && rm -r /disk/{ns.name}")
    assert all(f"==> {name} <==" in archived for name in ("result.json", "report.html", "records-echo.csv"))
    places = {
        "result": ns.result("keyed").model_dump_json(),
        "archive": archived,
        "objects": ns.kubectl("get", "lb,events,configmaps,pods", "-o", "yaml"),
        "operator": shell("kubectl", "logs", "-n", "latbench", "deployment/latbench-operator"),
        **{pod: log.communicate(timeout=60)[0] for pod, log in zip(pods, logs, strict=True)},
    }
    assert [place for place, text in places.items() if leaks(text)] == []
    assert [log.returncode for log in logs] == [0, 0]


def test_a_dns_server_that_cannot_be_reached_is_named(restricted):
    no_dns = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    restricted.benchmark("lost", targets=[{"name": "a", "url": "http://llm"}], podTemplate=no_dns)
    message = restricted.finished("lost")["message"]
    assert "the coordinator cannot look up llm in DNS" in message and "port 53" in message
