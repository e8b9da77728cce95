import subprocess

import pytest

from latbench.engines import VLLM_LAUNCH
from latbench_operator.pods.variables import expand
from latbench_operator.precheck import nodes, quotas
from latbench_operator.precheck.pod import _SCRIPT


def pod(cpu="1", image="a", **spec):
    return {"spec": {"containers": [{"name": "a", "image": image, "resources": {"requests": {"cpu": cpu}}}], **spec}}


def node(cpu, name="n", **spec):
    return {"metadata": {"name": name, "labels": {"pool": "a"}}, "spec": spec, "status": {"allocatable": {"cpu": cpu}}}


def test_pods_need_a_node_that_they_may_use_that_is_large_enough_for_each_and_nodes_enough_for_all():
    tainted = node("8", taints=[{"key": "gpu", "effect": "NoSchedule"}])
    assert "node n has 0.94" in nodes.why_no_room([pod()], [node("940m")], "pods")
    assert "need 3 cpu, and their nodes have 2" in nodes.why_no_room([pod()] * 3, [node("2")], "pods")
    assert "taint" in nodes.why_no_room([pod()], [tainted], "pods")
    assert "labels" in nodes.why_no_room([pod(nodeSelector={"pool": "b"})], [node("2")], "pods")
    assert not nodes.why_no_room([pod(tolerations=[{"key": "gpu", "operator": "Exists"}])], [tainted], "pods")
    assert not nodes.why_no_room([pod()] * 3, [node("2"), node("1", "m")], "pods")


@pytest.mark.parametrize(
    ("image", "needed"),
    [
        (VLLM_LAUNCH.image, 580),
        (f"mirror.example:5000/{VLLM_LAUNCH.image}@sha256:abc", 580),
        ("vllm/vllm-openai:v0.32.0-cu129", 525),
        ("vllm/vllm-openai:latest", None),
    ],
)
def test_the_driver_that_an_image_needs_is_known_from_its_tag_or_not_at_all(image, needed):
    assert nodes.min_driver(pod(image=image), VLLM_LAUNCH) == needed


def test_a_quota_counts_only_the_pods_in_its_scope_and_what_others_use_may_pass():
    def lack(used="0", **spec):
        quota = {"metadata": {"name": "q"}, "spec": {"hard": {"cpu": "2"}, **spec}, "status": {"used": {"cpu": used}}}
        return quotas.shortfall(quota, [pod(), pod(priorityClassName="high")])

    high = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}]}
    assert not lack() and not lack("1", scopeSelector=high) and not lack("2", scopes=["NotTerminating"])
    assert not lack("1").is_permanent and lack(hard={"pods": "1"}).is_permanent


def test_the_precheck_pods_script_names_the_first_secret_that_has_no_file(tmp_path):
    for index, files in enumerate([["key"], [".dockerconfigjson"], []]):
        (folder := tmp_path / str(index) / "..data").mkdir(parents=True)
        for name in files:
            (folder / name).touch(0)
    command = ["sh", "-c", expand(_SCRIPT, {}).replace("/mnt/precheck", str(tmp_path)), "precheck", "a", "b"]
    assert subprocess.run(command).returncode == 0
    done = subprocess.run([*command, "Secret `c`"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "Secret `c`\n")
