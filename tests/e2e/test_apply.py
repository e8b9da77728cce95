import csv
import json
import os
import subprocess

import yaml

from latbench.kube.api import API_VERSION
from latbench.kube.doctor import examine
from support.cluster import conditions, until
from support.deployed import SHORT
from support.runs import LATBENCH


def test_apply_runs_a_benchmark_whose_files_are_then_on_the_claim(ns, api, request):
    ns.serve("llm")
    # With a pod's name, the simulator's DCGM series name it, as doctor wants.
    ns.kubectl("set", "env", "deployment/llm", "POD_NAME=llm")
    ns.kubectl("rollout", "status", "deployment/llm")
    size = {"storage": "1Gi"}
    claim = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    # /tmp is the one folder of a node that anyone may write to; fsGroup does not apply to a hostPath.
    volume = {"capacity": size, "hostPath": {"path": "/tmp"}, "claimRef": {"namespace": ns.name, "name": "disk"}}
    archive = {"persistentVolumeClaim": {"claimName": "disk", "path": ns.name}, "records": True}
    load = {"warmup": "0s", "stages": [{"name": "few", "concurrency": 2, "requests": 4}]}
    spec = {"targets": [{"name": "llm", "service": {"name": "llm"}}], "workload": SHORT, "load": load}
    documents = [
        ("v1", "PersistentVolume", ns.name, claim | volume),
        ("v1", "PersistentVolumeClaim", "disk", claim | {"resources": {"requests": size}}),
        (API_VERSION, "LatencyBenchmark", "kept", spec | {"archive": archive}),
    ]
    text = yaml.safe_dump_all(
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": body}
        for version, kind, name, body in documents
    )
    request.addfinalizer(lambda: ns.kubectl("delete", "pv", ns.name, "--wait=false", "--ignore-not-found"))
    done = subprocess.run([*LATBENCH, "apply", "-", "-n", ns.name], input=text, capture_output=True, text=True)
    status = ns.status("kept")
    assert conditions(status)["Archived"]["status"] == "True", done.stderr
    assert (done.returncode, "4/4" in done.stdout) == (0, True), done.stdout

    folder = status["archive"]["location"].replace("disk:", "/disk")
    script = (
        f"import glob, json; print(json.dumps({{p.split('/')[-1]: open(p).read() for p in glob.glob('{folder}/*')}}))"
    )
    reader = {"name": "read", "image": os.environ["E2E_IMAGE"], "command": ["python", "-c", script]}
    reader["volumeMounts"] = [{"name": "disk", "mountPath": "/disk"}]
    volumes = [{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]
    gpuless = {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "DoesNotExist"}]}]
    }
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": gpuless}}
    pod = {"restartPolicy": "Never", "containers": [reader], "volumes": volumes, "affinity": affinity}
    ns.create("Pod", "read", spec=pod)
    until(lambda: ns.get("Pod", "read")["status"]["phase"] == "Succeeded")
    files = json.loads(ns.kubectl("logs", "read"))
    assert json.loads(files["result.json"]) == ns.result("kept").stored()
    assert [row["stage"] for row in csv.DictReader(files["records-llm.csv"].splitlines())] == ["few"] * 4
    assert "<html" in files["report.html"]

    findings = list(examine(api, ns.name))
    assert [finding for topic, finding in findings if finding.state != "ok" and topic != "GPU pools"] == []
    assert sum(topic == "Prometheus" for topic, _ in findings) == 3
