"""However `latbench run` ends, the result is kept and the load stops."""

import json
import os
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from support.runs import finish, run, start, wait_for_line, write_manifest
from support.simulator import simulator

SHORT = {"promptTokens": 20, "outputTokens": 2}
STAGES = [{"name": "first", "concurrency": 1, "requests": 2}, {"name": "second", "rate": 5, "duration": "1h"}]


@pytest.fixture(scope="module")
def url():
    with simulator("--step-ms", 25) as url:
        yield url


@contextmanager
def in_second_stage(manifest, **options):
    process = start(manifest, **options)
    try:
        wait_for_line(process, "second: measuring")
        yield process
    finally:
        process.kill()


def stage_names(folder):
    return [stage["name"] for stage in json.loads((folder / "result.json").read_text())["targets"][0]["stages"]]


def test_a_hangup_keeps_the_result_and_no_other_run_harms_it(tmp_path, url):
    manifest = write_manifest(tmp_path, url, STAGES, load={"maxAttempts": 1}, workload=SHORT)
    with in_second_stage(manifest, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        rival = finish(start(manifest), manifest)
        assert (rival.code, "another latbench is writing" in rival.output) == (2, True)
        process.send_signal(signal.SIGHUP)
        found = finish(process, manifest)
    assert (found.code, stage_names(found.folder)) == (3, ["first"])
    files = {file.name: file.read_bytes() for file in found.folder.iterdir()}
    assert files.keys() == {"result.json", "report.html", "records.csv"}

    failed = run(tmp_path, url, target={"model": "absent"})
    [earlier] = (failed.folder / "previous").iterdir()
    assert {file.name: file.read_bytes() for file in earlier.iterdir()} == files
    assert (failed.target["stages"], failed.records) == ([], [])


def test_a_run_whose_folder_vanishes_prints_its_table_and_saves_elsewhere(tmp_path, url):
    manifest = write_manifest(tmp_path, url, STAGES, load={"maxAttempts": 1}, workload=SHORT)
    with in_second_stage(manifest, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        shutil.move(tmp_path / "out", tmp_path / "gone")
        process.terminate()
        found = finish(process, manifest)
    [spare] = tmp_path.glob("latbench-test-*")
    assert (found.code, stage_names(spare)) == (3, ["first"])
    assert "TTFT" in found.output and f"Wrote result.json and report.html to {spare}" in found.output


def test_a_worker_ends_with_a_killed_run_and_does_not_wait_to_miss_its_heartbeats(tmp_path, url):
    manifest = write_manifest(tmp_path, url, STAGES, load={"maxAttempts": 1}, workload=SHORT)
    with in_second_stage(manifest) as process:
        assert psutil.Process(process.pid).children()
        process.kill()
        # The pipe closes when the worker has gone. Missed heartbeats would end it after 7 s or more.
        process.communicate(timeout=5)
