import json
import subprocess
from pathlib import Path

import pytest

from latbench.cli.output import OutputFolder, new_dated_folder, write_file, write_files
from latbench.errors import BadInput, CannotMeasure
from latbench.regression.files import read_result
from support.control_plane import ROOT
from support.runs import LATBENCH

RESULT = json.dumps({"schemaVersion": 1, "name": "earlier"}, indent=2)


def texts(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}


def test_each_earlier_run_is_moved_aside_whole_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    runs = [dict.fromkeys(["result.json", "report.html", "records.csv", "junit.xml"], run) for run in "ab"]
    for files in runs:
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        with OutputFolder(tmp_path):
            assert texts(tmp_path) == {"notes.txt": "mine"}
    assert [texts(folder) for folder in sorted((tmp_path / "previous").iterdir())] == runs


def test_records_stay_with_their_own_run_and_leave_with_it(tmp_path):
    first, second = (read_result(ROOT / f"tests/fixtures/0.1.0/results/{name}.json") for name in ("local", "mix"))
    write_files(first, tmp_path, "json")
    (tmp_path / "records.csv").write_text("rows")
    write_files(first, tmp_path, "json")
    assert texts(tmp_path).keys() == {"result.json", "records.csv"}
    write_files(second, tmp_path, "json")
    assert texts(tmp_path).keys() == {"result.json"}


def test_a_folder_in_use_is_refused_and_left_as_it_is(tmp_path):
    with OutputFolder(tmp_path):
        (tmp_path / "result.json").write_text(RESULT)
        with pytest.raises(BadInput, match="another latbench is writing"), OutputFolder(tmp_path):
            pass
        assert texts(tmp_path) == {"result.json": RESULT}


def test_a_folder_that_was_made_again_is_not_written_to(tmp_path):
    with OutputFolder(tmp_path / "out") as first:
        first.path.rmdir()
        with OutputFolder(first.path), pytest.raises(CannotMeasure, match="replaced"), first.file("result.json"):
            pass


def test_runs_that_start_in_one_second_get_a_folder_each(tmp_path):
    assert len({new_dated_folder(tmp_path / "results", 0) for _ in range(3)}) == 3


@pytest.mark.parametrize("earlier", [RESULT, '{"formatVersion":1,"runs":[]}', "target,stage,phase,class\n"])
def test_a_file_of_measurements_is_moved_aside_before_it_is_replaced(tmp_path, earlier):
    (tmp_path / "kept").write_text(earlier)
    write_file(tmp_path / "kept", "a report")
    assert texts(tmp_path) == {"kept": "a report"}
    assert [texts(folder) for folder in (tmp_path / "previous").iterdir()] == [{"kept": earlier}]


def test_a_report_or_the_same_result_is_just_replaced(tmp_path):
    for text in ("a report", RESULT, RESULT):
        write_file(tmp_path / "result.json", text)
    assert [file.name for file in tmp_path.iterdir()] == ["result.json"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_neither_bad_input_nor_a_missed_objective(tmp_path):
    with pytest.raises(CannotMeasure, match="No space left"):
        write_file(Path("/dev/full"), "a report")
    with pytest.raises(BadInput, match="No such file"):
        write_file(tmp_path / "absent" / "report.html", "a report")
    with open("/dev/full", "w") as full:
        done = subprocess.run([*LATBENCH, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (3, "latbench: cannot write to standard output: No space left on device\n")
