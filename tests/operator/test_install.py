"""The packaged operator chart, from an older version to its removal, by the commands of docs/start/install.md."""

import shutil

import pytest
import yaml

from latbench import __version__
from latbench.kube.history import load_history
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until
from support.control_plane import ControlPlane, program, run
from support.docs import ROOT, block, follow, rewritten
from support.scheduled import Scheduled
from support.stage_hand import Coordinator

HOSTED = [{"name": "hosted", "url": "https://llm.example.com/v1"}]


@pytest.fixture
def empty(plane, tmp_path):
    """An API server of its own, with no CRDs. The shared one is asked for only because it skips where none can run."""
    with ControlPlane(tmp_path) as own:
        own.start().kubectl("delete", "-f", ROOT / "crds")
        yield own


def older_chart(folder):
    chart = shutil.copytree(ROOT / "charts/latbench-operator", folder / "older")
    crd = yaml.safe_load((path := chart / "crds/latencybenchmarks.yaml").read_text())
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["status"]["properties"]["resultConfigMaps"]
    path.write_text(yaml.safe_dump(crd))
    run("helm", "package", chart, "--version=0.0.1", "--app-version=0.0.1", "--destination", folder)
    return folder / "latbench-operator-0.0.1.tgz"


def test_the_packaged_chart_installs_upgrades_with_its_crds_and_uninstalls_keeping_results(empty, tmp_path):
    def documented(words, changes=()):
        env = empty.env | {"PATH": f"{program('helm').parent}:{empty.env['PATH']}"}
        done = follow(rewritten(block("docs/start/install.md", "sh", words), dict(changes)), tmp_path, env)
        assert not done.returncode, done.stdout

    def installed():
        kinds = "deployments,services,serviceaccounts,configmaps,roles,rolebindings,clusterroles,clusterrolebindings"
        return empty.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/instance=latbench", "-o", "name").split()

    run("helm", "package", ROOT / "charts/latbench-operator", "--destination", tmp_path)
    install = ("helm", "install", "latbench", older_chart(tmp_path), "-n", "latbench", "--set=image.repository=mine")
    run(*install, env=empty.env)
    ns = Namespace(empty.api)
    with empty.operator({}, release="newer"):
        ns.benchmark("early", targets=HOSTED)
        log = (tmp_path / "operator.log").read_text
        until(lambda: f"lack {KIND}.status.resultConfigMaps; run: helm show crds" in log(), explain=log)
        assert ns.status("early") == {"observedGeneration": -1}

        # With no kubelet here, --wait would never end.
        documented("helm upgrade", {"charts/latbench-operator": f"latbench-operator-{__version__}.tgz", " --wait": ""})
        [container] = empty.api.get("Deployment", "latbench", "latbench-operator")["spec"]["template"]["spec"][
            "containers"
        ]
        assert container["image"] == f"mine:{__version__}"
        Coordinator(ns, "early").finish()
        ns.finished("early")
        night = Scheduled(ns, {"targets": HOSTED}).after(lambda name: Coordinator(ns, name).finish())["lastRun"]["name"]

    assert installed()
    documented("helm uninstall")
    assert installed() == []
    assert ns.result("early").verdict.passed and ns.result(night).verdict.passed
    assert [entry.name for entry in load_history(empty.api, ns.name, "nightly").runs] == [night]
    run(*install, env=empty.env)  # Another version's CRDs meet no conflict.
