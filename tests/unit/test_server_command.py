"""The command line, GPUs and environment of a server: as the operator makes them, and as it records them."""

import json
import os
import random
import subprocess
from uuid import uuid4

import pytest

from latbench.errors import BadInput
from latbench.kube.gpus import gpu_counts
from latbench.manifest.reader import parse_spec
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import ChildNames
from latbench_operator.pods.original import Original
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.shell import effective_words, server_words, with_arguments
from latbench_operator.pods.variables import masked_output

BENCHMARK = {
    "apiVersion": "v",
    "kind": "k",
    "metadata": {"name": "b", "namespace": "n", "uid": "u"},
    "spec": {"run": 1},
}
JSON_FLAG = """--speculative-config={"method": "ngram", "note": "it's $HOME; `id`"}"""


def gpus(count, **others):
    return {"limits": {"nvidia.com/gpu": str(count), **others}}


def clone(container, **vllm):
    spec = parse_spec({"targets": [{"name": "t", "vllm": {"fromDeployment": "llm", **vllm}}]})
    template = {"metadata": {}, "spec": {"containers": [{"name": "server", "image": "vllm:1", **container}]}}
    server = spec.targets[0].vllm
    [pod] = server_pods(ChildNames(BENCHMARK, "t"), spec, server, Original(server.original, [template]))
    return pod["spec"]["containers"][0]


def sglang_container(original=None, **fields):
    spec = parse_spec({"targets": [{"name": "t", "sglang": fields}]})
    server = spec.targets[0].managed
    template = {"metadata": {}, "spec": {"containers": [{"name": "server", "image": "sglang:1", **(original or {})}]}}
    [pod] = server_pods(ChildNames(BENCHMARK, "t"), spec, server, original and Original(server.original, [template]))
    return pod["spec"]["containers"][0]


def running(*containers):
    named = [{"name": f"c{index}", "image": "vllm:1", **one} for index, one in enumerate(containers)]
    return {"metadata": {"name": str(uuid4())}, "spec": {"nodeName": "node", "containers": named}, "status": {}}


def recorded(container):
    return setup_of([running(container)], [], None)


@pytest.fixture
def received(tmp_path):
    """Runs a container's command line with a real shell, and returns the arguments that vLLM is given."""
    for name in ("vllm", "python3"):
        (tmp_path / name).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
        (tmp_path / name).chmod(0o755)

    def run(container):
        words = [*container.get("command", []), *container.get("args", [])]
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
        return subprocess.run(words, env=env, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]

    return run


@pytest.mark.parametrize(
    ("command", "args"),
    [
        (["vllm", "serve"], ["m"]),
        (["/bin/sh", "-c"], ["vllm serve m"]),
        (["sh", "-c", "vllm serve m", "unused", "--unused"], []),
        (["bash", "-euo", "pipefail", "-c"], ["# It's a comment.\nexport A='b; c'\nexec vllm serve \\\n  m\n\n"]),
        (["env", "A=b", "bash", "-ec"], ['true && A="$(echo b)" vllm serve "m" 2>&1; # The end.']),
        (["sh", "-c"], ["if true; then true | true; fi\nvllm serve m \\\n"]),
        (["sh", "-c", 'vllm serve "$@"', "--"], ["m"]),
        (["sh", "-c", 'vllm serve m "$@"'], []),
        ([], ["sh", "-c", 'true; exec "$@"', "--", "vllm", "serve", "m"]),
    ],
)
def test_added_flags_reach_vllm_unchanged_and_are_recorded(received, command, args):
    container = clone({"command": command, "args": args, "resources": gpus(1)}, gpus=2, args=[JSON_FLAG])
    assert received(container) == ["serve", "m", "--tensor-parallel-size=2", JSON_FLAG]
    setup = recorded(container)
    assert setup.args[-2:] == ["--tensor-parallel-size=2", JSON_FLAG]
    assert "--unused" not in setup.flags and setup.gpus_per_replica == 2


def test_vllm_started_as_a_python_module_takes_flags_too(received):
    container = clone({"command": ["sh", "-c", "python3 -m vllm.entrypoints.openai.api_server"]}, args=["--seed=1"])
    assert received(container)[-1] == "--seed=1"


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "vllm serve m | tee log"],
        ["sh", "-c", "vllm serve m & wait"],
        ["sh", "-c", "vllm serve m; echo ended"],
        ["sh", "-c", "test -f done || vllm serve m"],
        ["sh", "-c", "while true; do vllm serve m; done"],
        ["sh", "-c", "cat <<END\nvllm serve m"],
        ["sh", "-c", "vllm serve $0", "m"],
        ["sh", "-c", "echo 'vllm serve m"],
        ["bash", "/start"],
        ["/opt/entrypoint.sh"],
    ],
)
def test_flags_that_might_not_reach_vllm_are_refused(command):
    container = {"command": command, "resources": gpus(2)}
    for field, value in {"args": ["--seed=1"], "gpus": 4}.items():
        with pytest.raises(BadInput, match=rf"vllm\.{field}: .*podTemplate"):
            clone(container, **{field: value})
    assert clone(container)["command"] == clone(container, gpus=2)["command"] == command


def test_flags_are_added_to_a_command_line_that_pod_template_writes():
    template = {"spec": {"containers": [{"name": "vllm", "args": ["other"]}]}}
    assert clone({"args": ["m"]}, args=["--seed=1"], podTemplate=template)["args"] == ["other", "--seed=1"]


def test_any_script_is_either_refused_or_gives_the_flags_to_its_last_command():
    draw = random.Random(0)
    pieces = [*"'\"\\\n;&|#$()<>` ", "vllm serve m", "; vllm serve m", '"$@"', "exec ", "&&", "2>&1", " a"]
    accepted = 0
    for _ in range(3000):
        words = ["sh", "-c", "".join(draw.choices(pieces, k=draw.randrange(7)))]
        assert effective_words(words)[:2] == words[:2] and "--flag" not in server_words(words)
        if extended := with_arguments(words, ["--flag"]):
            assert "--flag" in server_words(extended)
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize(
    ("own", "added"),
    [
        (["--data-parallel-size", "2"], ["--tensor-parallel-size=2"]),
        (["-tp=8", "-pp", "2", "--data_parallel_size=2"], ["--tensor-parallel-size=1"]),
        (["-dp=$(COPIES)"], ["--tensor-parallel-size=2"]),
        (["-dp=16", "--data-parallel-size-local=2"], ["--tensor-parallel-size=2"]),
        (["--tensor-parallel-size", "4"], []),
    ],
)
def test_tensor_parallelism_takes_the_gpus_that_the_deployments_own_sizes_leave(own, added):
    container = {"args": own, "env": [{"name": "COPIES", "value": "2"}], "resources": gpus(2)}
    assert clone(container, gpus=4)["args"] == own + added


@pytest.mark.parametrize("own", [["-dp=3"], ["-dp=$(UNKNOWN)"], ["--config", "vllm.yaml"]])
def test_gpus_that_may_not_fit_the_parallel_sizes_are_refused_and_the_cure_works(own):
    container = {"args": own, "resources": gpus(3)}
    with pytest.raises(BadInput, match=r"set the parallel sizes in vllm\.args"):
        clone(container, gpus=4)
    assert clone(container, gpus=4, args=["-dp=1", "-tp=4"])["args"] == [*own, "-dp=1", "-tp=4"]


def test_only_known_accelerators_and_gpu_resource_count_as_gpus():
    counted = ["nvidia.com/gpu.shared", "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb.shared", "amd.com/gpu"]
    counted += ["amd.com/cpx_nps4", "gpu.intel.com/xe", "habana.ai/gaudi", "aws.amazon.com/neuron", "google.com/tpu"]
    others = ["nvidia.com/roce", "nvidia.com/hostdev", "nvidia.com/gpumem", "nvidia.com/gpucores", "rdma/ib", "cpu"]
    others += ["gpu.intel.com/millicores", "aliyun.com/gpu-mem", "aws.amazon.com/neuroncore", "example.com/npu"]
    resources = dict.fromkeys(counted + others, "2")
    assert list(gpu_counts(resources)) == counted
    assert list(gpu_counts(resources, "example.com/npu")) == [*counted, "example.com/npu"]


def test_a_clone_keeps_the_resources_that_are_not_gpus():
    adapter = {"nvidia.com/roce": "1"}
    container = {"resources": gpus(2, **adapter)}
    assert clone(container)["resources"]["limits"] == container["resources"]["limits"]
    assert clone(container, gpus=4)["resources"]["limits"] == {"nvidia.com/gpu": 4, **adapter}
    assert clone(container, gpuResource="example.com/npu")["resources"]["limits"] == {"example.com/npu": 2, **adapter}
    assert recorded(container).gpus_per_replica == 2


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([running({"resources": gpus(4)}), running({"resources": gpus(2)})], 3),
        ([running({"resources": gpus(2)}, {"resources": gpus(1)})], 3),
        ([running({"resources": gpus(1)}), running({"resources": gpus(2)})], None),
        ([running({"resources": gpus(2)}), running({"resources": {"claims": [{"name": "gpu"}]}})], None),
        ([running({"resources": gpus(8), "args": ["-tp=8", "-pp=2"]})], None),
    ],
)
def test_gpus_per_replica_gives_the_true_total_or_is_absent(pods, expected):
    assert setup_of(pods, [], None).gpus_per_replica == expected


def test_the_environment_and_resources_are_recorded_and_variables_are_expanded():
    container = {
        "args": ["--max-num-seqs=$(BATCH)", "--name=$(POD)", "--text=$$(BATCH)"],
        "env": [
            {"name": "TENS", "value": "6"},
            {"name": "BATCH", "value": "$(TENS)4"},
            {"name": "POD", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}},
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}},
        ],
        "envFrom": [{"prefix": "VLLM_", "configMapRef": {"name": "tuning"}}],
        "resources": {"requests": {"cpu": "4"}, **gpus(1)},
    }
    setup = recorded(container)
    assert setup.args == ["--max-num-seqs=64", "--name=$(POD)", "--text=$(BATCH)"]
    assert setup.env == {
        "TENS": "6",
        "BATCH": "64",
        "POD": "fieldRef metadata.name",
        "HF_TOKEN": "secretKeyRef hf token",
        "envFrom[0]": "configMapRef tuning",
    }
    assert setup.resources == {"requests.cpu": "4", "limits.nvidia.com/gpu": "1"}
    assert (recorded({}).env, recorded({}).resources) == ({}, {})


def test_no_secret_is_recorded_or_quoted_from_a_log_whatever_its_variable_is_called():
    values = {"HF_TOKEN": "canary-1", "PART": "canary-2", "DOOR": "$(PART)", "GATE": "canary-3", "WORD": "canary-4"}
    values |= {"STORE": "redis://user:$(WORD)@cache", "COPY": "$(HF_TOKEN)"}
    container = {
        "command": ["sh", "-c", 'vllm serve m --note=$(HF_TOKEN) --api-key=$(DOOR) --hf-token "${GATE}" --seed=1'],
        "env": [{"name": name, "value": value} for name, value in values.items()],
    }
    setup = recorded(container)
    assert "canary" not in json.dumps(setup.stored())
    assert (setup.env["STORE"], setup.flags["--seed"]) == ("redis://user:***@cache", "1")
    assert "canary" not in masked_output("got canary-1, canary-2, canary-3 and canary-4", running({}, container))


def test_the_flags_at_the_end_of_a_long_script_are_recorded():
    assert recorded({"command": ["sh", "-c", "true; " * 500 + "vllm serve m --seed=1"]}).flags["--seed"] == "1"


def test_a_new_sglang_server_listens_for_other_pods_and_its_probe_generates_nothing():
    container = sglang_container(model="m", gpus=2, args=["--context-length=64"])
    line = "sglang serve m --host=0.0.0.0 --port=8000 --enable-metrics --tp-size=2 --context-length=64"
    assert (container["name"], container["command"] + container["args"]) == ("sglang", line.split())
    assert {"name": "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "value": "false"} in container["env"]


@pytest.mark.parametrize(
    ("sizes", "tensor"), [("--tp 2", 8), ("--tp-size 1 --dp-size 2", 4), ("--tp 2 --dp 2 --enable-dp-attention", 8)]
)
def test_a_resized_copy_of_sglang_gets_the_tensor_size_that_uses_its_gpus(received, sizes, tensor):
    script = f"exec python3 -m sglang.launch_server --model-path m {sizes}"
    container = sglang_container({"command": ["sh", "-c", script], "resources": gpus(2)}, fromDeployment="llm", gpus=8)
    assert received(container)[-1] == f"--tp-size={tensor}"


def test_a_refusal_names_the_field_and_the_command_of_sglang():
    with pytest.raises(BadInput, match=r"^sglang\.args: .*`exec sglang serve"):
        sglang_container({"command": ["sh", "-c", "serve | tee log"]}, fromDeployment="llm", args=["--a"])
