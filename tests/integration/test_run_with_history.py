"""`latbench run` with a history file or a baseline."""

import json
import subprocess

from support.runs import LATBENCH, Run, write_manifest
from support.simulator import simulator

STAGES = [{"name": "idle", "concurrency": 1, "requests": 8}]
# A tolerance this wide keeps a busy machine from voiding a stage. The slowdown is far beyond it.
LOAD = {"timingTolerance": {"absolute": "30s"}}


def latbench(folder, *words):
    done = subprocess.run([*LATBENCH, *words], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return Run(done.returncode, done.stdout, folder / "out")


def test_a_slower_server_is_measured_twice_and_fails_until_it_is_accepted(tmp_path):
    def night(slowdown):
        with simulator("--slowdown", slowdown) as url:
            spec = {
                "workload": {"promptTokens": 20, "outputTokens": 3},
                "gate": {"metrics": ["e2e"], "percentiles": [50]},
            }
            write_manifest(tmp_path, url, STAGES, load=LOAD, **spec)
            return latbench(tmp_path, "run", "manifest.yaml", "-o", "out", "--history", "nights.json")

    first = night(0.1)
    assert first.code == 0 and "confirmation" not in first.target, first.output
    slow = night(8)
    assert (slow.code, slow.result["verdict"]["reason"]) == (1, "Regressed"), slow.output
    assert "t: measuring idle again, to confirm a regression" in slow.output and "in a second run" in slow.output
    assert [stage["requests"]["sent"] for stage in slow.target["confirmation"]["stages"]] == [8]

    accepted = latbench(tmp_path, *slow.output.partition("To accept it: latbench ")[2].splitlines()[0].split())
    assert accepted.code == 0, accepted.output
    runs = json.loads((tmp_path / "nights.json").read_text())["runs"]
    assert [run.get("accepted", False) for run in runs] == [False, True]


def test_a_file_that_is_no_history_is_refused_before_any_load_and_left_as_it_is(tmp_path):
    write_manifest(tmp_path, "http://127.0.0.1:1")
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    refused = latbench(tmp_path, "run", "manifest.yaml", "--history", "notes.json")
    assert refused.code == 2 and "not a history" in refused.output
    assert (tmp_path / "notes.json").read_text() == '{"mine": 1}'
