"""Every store here is on loopback, with made-up credentials."""

import base64
import json
import os
import shutil
import socket
import subprocess

import pytest

from latbench.archive import UploadFailed, upload
from latbench.kube.storage import pack_result
from support import reports
from support.cluster import until
from support.control_plane import free_port, process
from support.runs import LATBENCH, run, run_undisturbed
from support.simulator import simulator

KEYS = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": "made-up-secret"}
ALONE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1", "NO_PROXY": "127.0.0.1"}
TINY = {"promptTokens": 20, "outputTokens": 3}


@pytest.fixture
def store(tmp_path):
    """A real S3 server, whose bucket `results` is the folder of that name. Yields the environment that reaches it."""
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("needs rclone 1.65 or later")
    (tmp_path / "store/results").mkdir(parents=True)
    port = free_port()
    command = ["rclone", "serve", "s3", f"--addr=127.0.0.1:{port}", f"--auth-key={','.join(KEYS.values())}"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with process([*command, tmp_path / "store"], tmp_path / "rclone.log"):
        until(listens)
        yield KEYS | ALONE | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


def mount(folder, variables):
    folder.mkdir()
    for name, value in variables.items():
        (folder / name).write_text(f"{value}\n")
    return str(folder)


def test_a_local_run_puts_its_result_report_and_records_in_a_bucket(tmp_path, store):
    archive = {"url": "s3://results/team/", "records": True}
    with simulator() as url:
        done = run(tmp_path, url, env=os.environ | store, archive=archive, workload=TINY)
    [folder] = tmp_path.glob("store/results/team/test/*Z-*")
    assert f"Archive: written to s3://results/team/test/{folder.name}" in done.output
    for name in ("result.json", "report.html", "records.csv"):
        assert (folder / name).read_bytes() == (done.folder / name).read_bytes()


def test_a_mounted_secret_signs_the_upload_and_a_refusal_says_why(tmp_path, store):
    (file := tmp_path / "result.json").write_text("{}")
    secret = mount(tmp_path / "good", store)
    upload([file], "s3://results/a", secret)
    assert (tmp_path / "store/results/a/result.json").read_text() == "{}"
    with pytest.raises(UploadFailed, match="bucket does not exist"):
        upload([file], "s3://absent/a", secret)
    with pytest.raises(UploadFailed, match="signature"):
        upload([file], "s3://results/b", mount(tmp_path / "bad", store | {"AWS_SECRET_ACCESS_KEY": "another"}))


def test_a_failed_upload_is_reported_and_changes_neither_the_files_nor_the_exit_code(tmp_path):
    env = os.environ | KEYS | ALONE | {"AWS_ENDPOINT_URL": "not-a-url"}
    with simulator() as url:
        done = run_undisturbed(tmp_path, url, env=env, archive={"url": "s3://results"}, workload=TINY)
    assert (done.code, done.stage["requests"]["succeeded"]) == (0, 6)
    assert "Archive: failed, and the result is still in" in done.output


@pytest.mark.parametrize(
    ("archive", "error_message"),
    [
        ({"persistentVolumeClaim": {"claimName": "a"}}, "here, use a url"),
        ({"persistentVolumeClaim": {"claimName": "a", "path": "b/../../c"}}, "archive.persistentVolumeClaim.path"),
        ({"url": "https://example.com/a"}, "archive.url"),
    ],
)
def test_an_archive_that_cannot_be_used_is_refused_before_any_load(tmp_path, archive, error_message):
    done = run(tmp_path, f"http://127.0.0.1:{free_port()}", archive=archive)
    assert (done.code, error_message in done.output) == (2, True), done.output


def test_the_archiver_joins_the_parts_of_a_result_and_says_when_its_secret_is_missing(tmp_path):
    result = reports.run()
    packed = base64.b64decode(pack_result(result)[0]["binaryData"]["result.json.gz"])
    for name, part in enumerate((packed[:100], packed[100:])):
        (tmp_path / str(name)).write_bytes(part)
    command, env = [*LATBENCH, "archiver", "0", "1"], os.environ | {"LATBENCH_ARCHIVE": str(tmp_path / "a/b")}
    subprocess.run(command, env=env, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "a/b/result.json").read_text()) == result.stored()
    assert "<html" in (tmp_path / "a/b/report.html").read_text()
    env["LATBENCH_ARCHIVE_SECRET"] = mount(tmp_path / "keys", {})
    failed = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (failed.returncode, failed.stderr) == (1, "Secret keys does not exist or is empty\n")
