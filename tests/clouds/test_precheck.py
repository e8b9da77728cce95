"""The precheck pod on real kubelets, and a real vLLM's log coming back through one."""

import pytest

from support.control_plane import ROOT
from support.deployed import with_image

LOGS = ROOT / "tests/captures/vllm-start-failures"
LOAD = {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 2}]}


def prints(name, log, **vllm):
    container = {
        "name": "vllm",
        "command": ["sh", "-c", 'echo "$LOG"; exit 1', "--"],
        "env": [{"name": "LOG", "value": log}],
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi", "ephemeral-storage": "10Mi"}},
    }
    template = {"spec": {"containers": [container]}}
    return {"name": name, "vllm": {"model": "m", "image": with_image("latbench:dev"), "podTemplate": template, **vllm}}


def token(name, key):
    return {"secretKeyRef": {"name": name, "key": key}}


@pytest.mark.timeout(400)
def test_the_cause_of_a_failed_start_reaches_the_status_and_a_missing_secret_starts_no_server(ns, gpu_pools):
    ns.create("Secret", "hf", stringData={"token": "canary-token"})
    log = (LOGS / "kv-cache-too-small.log").read_text()
    assert "available KV cache" not in log[-2048:]
    targets = [
        prints("cache", log, huggingFaceToken=token("hf", "token")),
        prints("no-key", "", huggingFaceToken=token("hf", "other")),
        prints("no-secret", "", huggingFaceToken=token("absent", "token")),
    ]
    ns.benchmark("causes", targets=targets, load=LOAD)
    template = {"spec": {"containers": [{"name": "latbench", "image": "absent:1", "imagePullPolicy": "Never"}]}}
    ns.benchmark("image", targets=[prints("a", "")], load=LOAD, podTemplate=template)
    cache, no_key, no_secret = errors = [target["error"] for target in ns.finished("causes", 300)["targets"]]
    [image] = [target["error"] for target in ns.finished("image")["targets"]]
    print(*errors, image, sep="\n")
    assert cache["reason"] == "KvCacheTooSmall" and "larger than the available KV cache" in cache["message"]
    assert "has no Secret hf with the key other" in no_key["message"]
    assert "has no Secret absent with the key token" in no_secret["message"]
    assert image["reason"] == "ImagePullFailed" and image["message"].startswith("precheck pod")
    scheduled = [event["involvedObject"]["name"] for event in ns.find("Event") if event["reason"] == "Scheduled"]
    assert len([name for name in scheduled if "-server-" in name]) == 1
