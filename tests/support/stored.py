"""Compares what an earlier release stored with what this one reads."""

import json
import subprocess
import sys

from latbench import __version__

RUN_COMMANDS = """
import json, sys
from typer.testing import CliRunner
from latbench import __version__
from latbench.cli import app
runs = [CliRunner().invoke(app, line, catch_exceptions=False) for line in sys.argv[1:]]
assert not any(run.exit_code for run in runs), [run.output for run in runs if run.exit_code]
print(json.dumps([__version__, *(run.stdout for run in runs)]))
"""


def printed_by(lines, namespace, env, version=__version__):
    """What each latbench command prints. One process runs them all, as their imports take most of their time."""
    command = [sys.executable, "-c", RUN_COMMANDS, *(f"{line} -n {namespace}" for line in lines)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    its_version, *printed = json.loads(done.stdout)
    assert its_version == version
    return dict(zip(lines, printed, strict=True))


def lost(old, new, path=""):
    """The places where the new lacks or has changed what the old held. It may hold more."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for n, pair in enumerate(zip(old, new, strict=True)) for place in lost(*pair, f"{path}[{n}]")]
    if isinstance(old, float):  # Figures are read to eight digits.
        return [] if new in (old, float(f"{old:.8g}")) else [path]
    return [] if old == new else [path]
