"""A new user's way through the README and on to the rollout script of docs/guides/ci.md, taken from their text.

Only the registry, the namespace, the servers (simulators) and the length of the load are other than printed.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from latbench.kube.history import load_history
from latbench.spec.benchmark import KIND
from support.cluster import until
from support.deployed import SHORT, shell, with_image
from support.docs import ROOT, block, follow, rewritten
from support.retries import retry_if_held_up
from support.scheduled import Scheduled

BRIEF = {
    "workload": SHORT | {"outputTokens": 1},
    "load": {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 5}]},
}
RELEASE = ("latbench", "--namespace=latbench")
CHART = ROOT / "charts/latbench-operator"


@pytest.fixture
def no_operator():
    values = shell("helm", "get", "values", *RELEASE, "--output=json")
    shell("helm", "uninstall", *RELEASE)
    yield
    shell("helm", "upgrade", "--install", *RELEASE, CHART, "--values=-", "--wait", text=values)


@pytest.fixture
def user(ns, tmp_path):
    """Runs a script in a copy of the repository's files, with the test's namespace as the current one."""
    for folder in ("charts", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    config = json.loads(shell("kubectl", "config", "view", "--minify", "--flatten", "--output=json"))
    config["contexts"][0]["context"]["namespace"] = ns.name
    (kubeconfig := tmp_path / "kubeconfig").touch(mode=0o600)
    kubeconfig.write_text(json.dumps(config))
    env = os.environ | {"KUBECONFIG": str(kubeconfig), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def user(script, may_fail=False):
        print((done := follow(script, tmp_path, env)).stdout)
        assert may_fail or not done.returncode
        return done

    return user


def save_briefly(path, text):
    document = yaml.safe_load(text)
    document["spec"].get("template", document["spec"]).update(BRIEF, objectives=[{"metric": "ttft", "max": "5s"}])
    path.write_text(yaml.safe_dump(document))


def readme(words):
    return block("README.md", "sh", words)


@pytest.mark.timeout(600)
def test_the_readme_leads_from_installing_to_a_gated_rollout(ns, gpu_pools, no_operator, user, tmp_path):
    image = os.environ["E2E_IMAGE"]
    ns.serve("qwen", "--slowdown=1")
    pool = {
        "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"},
        "tolerations": [{"operator": "Exists"}],
    }
    ns.patch("Deployment", "qwen", spec={"template": {"spec": pool}})
    loaded = {"docker .*": "", "REGISTRY/latbench": "{},image.tag={}".format(*image.rsplit(":", 1))}
    assert "NVIDIA-H100" in user(rewritten(readme("helm install latbench"), loaded)).stdout

    voice = rewritten(block("README.md", "yaml", "name: voice"), {'url: ".*"': "service: {name: qwen}"})
    save_briefly(tmp_path / "voice.yaml", voice)
    user(readme("kubectl apply -f voice.yaml"))
    assert ns.measured("voice")["phase"] == "Passed" and (tmp_path / "report.html").exists()
    user(block("docs/reference/result.md", "sh", "resultConfigMaps"))
    assert json.loads((tmp_path / "result.json").read_text()) == ns.result("voice").stored()

    chart = tmp_path / "charts/latbench-compare"
    simulated = yaml.safe_load(with_image((chart / "examples/simulated.yaml").read_text()))
    (tmp_path / "simulated.yaml").write_text(yaml.safe_dump(simulated | BRIEF | {"objectives": []}))
    notes = user(readme("helm install gpus").strip() + " -f simulated.yaml").stdout
    save_briefly(nightly := tmp_path / "examples/nightly.yaml", nightly.read_text())
    user(readme("examples/nightly.yaml"))
    user("\n".join(line for line in re.findall(r"^  (kubectl .*)", notes, re.MULTILINE) if "--watch" not in line))
    [comparison] = (body["metadata"]["name"] for body in ns.find(KIND, "latbench.dev/series=gpus"))
    assert [target["name"] for target in ns.measured(comparison)["targets"] if target["stages"]] == ["a100", "h100"]

    schedule = Scheduled(ns, None)

    def night(attempt):
        return schedule.when(lambda status: "lastRun" in status, timeout_s=200) if attempt == 1 else schedule.after()

    status = retry_if_held_up(night, schedule.voiding_kinds)
    assert status["lastRun"]["phase"] == "Passed", status["message"]

    def latest_canary():
        canaries = [body["metadata"] for body in ns.find(KIND) if body["metadata"]["name"].startswith("canary-")]
        return max(canaries, key=lambda metadata: metadata["creationTimestamp"])["name"]

    def rolls_out(*flags):
        changes = {r'image: "vllm/.*"': f"image: {image}, args: {json.dumps(flags)}"}
        save_briefly(tmp_path / "canary.yaml", rewritten(block("docs/guides/ci.md", "yaml", "canary-"), changes))
        script = block("docs/guides/ci.md", "sh", "kubectl set image")
        done = retry_if_held_up(lambda _: user(script, may_fail=True), lambda _: ns.voiding_kinds(latest_canary()))
        now = ns.get("Deployment", "qwen")["spec"]["template"]["spec"]["containers"][0]["image"]
        assert (now != image) == (done.returncode == 0)
        return now != image, done.stdout

    ns.patch("Deployment", "qwen", spec={"paused": True})  # So that no node pulls the script's image.
    rolled, output = rolls_out("--slowdown=1.5")
    assert not rolled and "TTFT +" in output
    assert rolls_out("--slowdown=0.9")[0]

    user("helm uninstall gpus\n" + block("docs/start/install.md", "sh", "helm uninstall"))
    until(lambda: not ns.find("Pod", "latbench.dev/benchmark"))
    assert all(ns.result(name).targets for name in ("voice", comparison, status["lastRun"]["name"]))
    assert load_history(ns.api, ns.name, "nightly").last_gated
