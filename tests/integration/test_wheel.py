"""The quick part of `make release-check`: the wheel, on this environment's own dependencies."""

import os
import subprocess
import sys

from latbench import __version__
from support.control_plane import ROOT


def test_the_wheel_holds_every_file_and_runs_a_benchmark_away_from_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, ROOT], check=True)
    for package in ("loadgen/latbench", "operator/latbench_operator"):
        sources = [path for path in (ROOT / package).rglob("*.*") if "__pycache__" not in path.parts]
        assert [path for path in sources if not (tmp_path / path.relative_to((ROOT / package).parent)).exists()] == []
    licences = {path.name for path in (tmp_path / f"latbench-{__version__}.dist-info/licenses").rglob("*LICENSE")}
    assert licences == {"LICENSE", "d3.LICENSE", "plot.LICENSE"}
    job = [sys.executable, ROOT / "tests/release/main_job.py", tmp_path / "bin"]
    subprocess.run(job, env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path, check=True)
