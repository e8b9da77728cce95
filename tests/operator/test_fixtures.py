"""What each release stored, in tests/fixtures, opens whole. Mend the code, never a fixture."""

import base64
import json
import subprocess

import pytest
import requests

from latbench import __version__
from latbench.driver import Measurements
from latbench.kube.history import load_history
from latbench.regression.files import read_result
from latbench.spec.benchmark import GROUP, KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import conditions
from support.confirming import is_confirming
from support.control_plane import ROOT
from support.runs import LATBENCH
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, add_server
from support.stored import lost, printed_by

FIXTURES = ROOT / "tests/fixtures"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(params=sorted(path.name for path in FIXTURES.iterdir()))
def release(request):
    return FIXTURES / request.param


@pytest.fixture
def latbench(plane, bare):
    def latbench(*words, code=0):
        done = subprocess.run([*LATBENCH, "-n", bare.name, *words], env=plane.env, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    return latbench


@pytest.fixture
def objects(plane, bare, release):
    """Put straight into etcd, where an upgrade finds them. The API server would give them new UIDs."""
    objects = read(release / "objects.json")
    for body in objects:
        body["metadata"]["namespace"] = bare.name
        group = f"{GROUP}/" if body["apiVersion"].startswith(GROUP) else ""
        key = f"/registry/{group}{body['kind'].lower()}s/{bare.name}/{body['metadata']['name']}"
        entry = {"key": key, "value": json.dumps(body)}
        encoded = {name: base64.b64encode(text.encode()).decode() for name, text in entry.items()}
        requests.post(f"{plane.etcd}/v3/kv/put", json=encoded, timeout=30).raise_for_status()
    return objects


def regressed_run(release):
    return release / f"results/{read(release / 'history.json')['runs'][-1]['name']}.json"


def test_this_version_has_fixtures():
    assert (FIXTURES / __version__).is_dir(), "run `make fixtures`"


def test_its_files_are_shown_reported_compared_and_imported_whole(release, latbench):
    for path in (release / "results").iterdir():
        assert lost(read(path), read_result(path).stored()) == []
    history, red = release / "history.json", regressed_run(release)
    assert "Regressed" in latbench("show", red, code=1)
    assert "runs since" in latbench("report", red, "--history", history, "--output=-")
    assert "TTFT" in latbench("compare", history, red, code=1)
    latbench("history", "import", "restored", history)
    assert lost(read(history), json.loads(latbench("history", "export", "restored"))) == []


def test_its_objects_are_served_whole_and_the_operator_leaves_them_alone_and_goes_on(plane, bare, release, objects):
    own = [body for body in objects if body["kind"] in (KIND, SCHEDULE_KIND)]
    elsewhere = [body | {"metadata": {"name": body["metadata"]["name"]}} for body in own]
    plane.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", "-", text="".join(map(json.dumps, elsewhere))
    )
    for body in objects:
        assert lost(body, bare.get(body["kind"], body["metadata"]["name"])) == []

    red = read_result(regressed_run(release))
    add_server(bare)
    with plane.operator({}):
        # The old schedule's next run, as slow as its last, is judged by the old history.
        schedule = Scheduled(bare, None)
        again = Measurements(target=red.targets[0].model_copy(update={"confirmation": None}), finished=True)

        def measure_twice(name):
            (first := Coordinator(bare, name)).save(again)
            assert is_confirming(bare, name, first)
            Coordinator(bare, name).save(again)

        status = schedule.after(measure_twice)
    assert (status["lastRun"]["reason"], conditions(status)["Regressed"]["status"]) == ("Regressed", "True")
    runs = json.loads(load_history(plane.api, bare.name, "nightly").exported())["runs"]
    assert lost(read(release / "history.json")["runs"], runs[:-1]) == []

    for body in objects:
        name = body["metadata"]["name"]
        if not name.endswith("nightly"):  # The schedule and its history have moved on.
            assert lost(body, bare.get(body["kind"], name)) == []
    names = [body["metadata"]["name"] for body in objects if body["kind"] == KIND]
    lines = [f"report lb/{name} {option}" for name in names for option in ("--format=json", "--output=-")]
    printed = printed_by(lines, bare.name, plane.env)
    for name in names:
        stored = json.loads(printed[f"report lb/{name} --format=json"])
        assert lost(read(release / f"results/{name}.json"), stored) == []
        assert "<html" in printed[f"report lb/{name} --output=-"]
