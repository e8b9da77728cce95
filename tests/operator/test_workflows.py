"""The GitHub Actions workflows: the project's own, the examples, and those that a page shows."""

import os
import subprocess

import pytest
import yaml

from latbench import __version__
from support.control_plane import program
from support.docs import ROOT, follow
from support.manual import is_workflow, shown_yaml

RELEASE = ".github/workflows/release.yaml"
OWN = {str(path.relative_to(ROOT)): path.read_text() for path in sorted(ROOT.glob(".github/workflows/*"))}
WORKFLOWS = OWN | {place: text for place, text in shown_yaml().items() if is_workflow(text)}


@pytest.mark.usefixtures("plane")  # It skips the platforms for which no programs are pinned.
@pytest.mark.parametrize("place", WORKFLOWS)
def test_actionlint_and_shellcheck_accept_the_workflow(place):
    env = os.environ | {"PATH": str(program("shellcheck").parent)}
    done = subprocess.run([program("actionlint"), "-"], input=WORKFLOWS[place], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("tag", "code"), [(f"v{__version__}", 0), ("v0.0.1", 1), (f"v{__version__}-rc1", 1)])
def test_a_release_starts_only_from_the_tag_of_its_version(tmp_path, tag, code):
    [script] = (step["run"] for step in yaml.safe_load(WORKFLOWS[RELEASE])["jobs"]["build"]["steps"] if "id" in step)
    (outputs := tmp_path / "outputs").touch()
    given = {"GITHUB_REF_NAME": tag, "GITHUB_REPOSITORY_OWNER": "Acme", "GITHUB_OUTPUT": str(outputs)}
    assert follow(script, ROOT, os.environ | given).returncode == code
    assert outputs.read_text() == ("" if code else f"version={__version__}\nregistry=ghcr.io/acme\n")
