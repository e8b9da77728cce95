"""What each earlier release's manual showed still works, or the changelog's upgrade steps name it."""

import json
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from support.control_plane import render, run
from support.docs import ROOT
from support.manual import manual, missing_files, parse_as_latbench, submit, validated

CURRENT = manual()
OLD = {path.parent.name: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/fixtures/*/manual.json"))}
UPGRADE_STEPS = "".join(line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if line.startswith("|"))


def test_every_release_has_its_manual_stored():
    assert OLD.keys() == {path.name for path in (ROOT / "tests/fixtures").iterdir()}


@pytest.mark.parametrize("version", OLD)
def test_latbench_helm_and_the_api_server_accept_its_manifests_and_values(plane, tmp_path, version):
    bodies = []
    for place, text in OLD[version]["yaml"].items():
        # The text that the manual still has is checked by the tests of the docs and the charts.
        if text not in CURRENT["yaml"].values():
            print(place)
            bodies += validated(text, tmp_path)
    if bodies:
        submit(plane, bodies)


@pytest.mark.parametrize("version", OLD)
def test_an_edited_copy_of_each_charts_own_values_still_installs(plane, version):
    edits = {"latbench-compare": {"pools": {"h100": {"nodeSelector": {"gpu": "h100"}, "price": {"perGpuHour": 2}}}}}
    for chart, text in OLD[version]["defaults"].items():
        if text != CURRENT["defaults"][chart]:
            submit(plane, render(chart, yaml.safe_load(text) | edits.get(chart, {}), release="copied"))


@pytest.mark.parametrize("version", OLD)
def test_each_of_its_examples_is_still_there_or_has_an_upgrade_step(version):
    gone = missing_files(place for place in OLD[version]["yaml"] if "#" not in place)
    assert [place for place in gone if f"`{Path(place).name}`" not in UPGRADE_STEPS] == []


@pytest.mark.usefixtures("plane")
@pytest.mark.parametrize("version", OLD)
def test_each_of_its_commands_is_parsed_and_names_files_and_values_that_exist(version):
    for kind in ("commands", "mentions"):
        for words in map(shlex.split, set(OLD[version][kind]) - set(CURRENT[kind])):
            print(words)
            match words:
                case ["latbench", *rest] | ["kubectl", "latbench", *rest]:
                    parse_as_latbench(rest, whole=kind == "commands")
                case ["helm", "install" | "upgrade", release, chart, *flags] if kind == "commands":
                    run("helm", "template", release, ROOT / chart, "--kube-version=1.34.3", *set_flags(flags))
                case ["make", target, *_]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            assert missing_files(words) == []


def set_flags(flags):
    return [f"--set={value}" for flag, value in pairwise(flags) if flag == "--set"]
