"""Every page's manifests, values, commands and links are checked by the program that a reader would give them to."""

import re
import shlex
from contextlib import suppress
from itertools import groupby, takewhile

import pytest
import typer
import yaml

from latbench.cli import app
from latbench.kube.api import API_VERSION
from latbench.manifest.reader import read_manifest
from latbench.spec.benchmark import KIND, BenchmarkSpec
from support.control_plane import render, run
from support.docs import PAGES, ROOT, blocks, tokens

SPEC_FIELDS = BenchmarkSpec.model_json_schema(by_alias=True)["properties"].keys()
OPERATOR_VALUES = yaml.safe_load((ROOT / "charts/latbench-operator/values.yaml").read_text()).keys()
YAML = {f"{page}#{n}": text for page in PAGES for n, text in enumerate(blocks(page, "yaml"), 1)} | {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted((ROOT / "examples").rglob("*.yaml"))
}


def objects(document):
    """A page may show a whole object, part of a spec, either chart's values, or keys of Argo CD's ConfigMap."""
    named = {"metadata": {"name": "shown"}}
    if "apiVersion" in document:
        return [document]
    if (spec := document.get("spec", document)).keys() <= SPEC_FIELDS:
        spec = {"targets": [{"name": "any", "url": "http://llm"}]} | spec
        return [named | {"apiVersion": API_VERSION, "kind": KIND, "spec": spec}]
    if all(key.startswith("resource.customizations.") for key in document):
        return [named | {"apiVersion": "v1", "kind": "ConfigMap", "data": document}]
    chart = "latbench-operator" if document.keys() <= OPERATOR_VALUES else "latbench-compare"
    return render(chart, document, release="shown")


@pytest.mark.parametrize("place", YAML)
def test_latbench_and_the_api_server_accept_the_yaml(plane, tmp_path, place):
    # The API server has none of the Prometheus Operator's kinds.
    made = [body for document in yaml.safe_load_all(YAML[place]) for body in objects(document)]
    made = [body for body in made if not body["apiVersion"].startswith("monitoring.coreos.com/")]
    for body in made:
        body["metadata"].pop("namespace", None)
    (file := tmp_path / "shown.yaml").write_text(yaml.safe_dump_all(made))
    if any(body["apiVersion"] == API_VERSION for body in made):
        read_manifest(file)
    plane.kubectl("create", "--dry-run=server", "--validate=strict", "-f", file)


def commands(page):
    """The words of each, and whether it must be whole: running text may name a command without its arguments."""
    lines = [(line, True) for text in blocks(page, "sh") for line in text.replace("\\\n", " ").splitlines()]
    lines += [(token.content, False) for token in tokens(page) if token.type == "code_inline"]
    for line, whole in lines:
        if re.search(r"\b(latbench|kubectl|helm|make) ", line):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for between, words in groupby(lexer, lambda word: set(word) <= set("();|&")):
                if not between:
                    yield list(takewhile(lambda word: word[:1] not in "<>", words)), whole


def parse_as_latbench(words, whole):
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands"):
        # Only the parser, since an option such as --install-completion acts as soon as it is processed.
        words = command.make_parser(typer.Context(command)).parse_args(words)[1]
        command = command.commands[words.pop(0)] if words else command
    if whole and not hasattr(command, "commands"):
        with suppress(typer.Exit):
            command.make_context("latbench", words)
    else:
        command.make_parser(typer.Context(command)).parse_args(words)


@pytest.mark.usefixtures("plane")
@pytest.mark.parametrize("page", PAGES)
def test_each_command_is_parsed_by_its_program_and_names_files_that_exist(page):
    for words, whole in commands(page):
        print(words)
        match words:
            case ["latbench", *rest] | ["kubectl", "latbench", *rest]:
                parse_as_latbench(rest, whole)
            case ["kubectl" | "helm" as program, *rest]:
                run(program, *takewhile("--".__ne__, rest), "--help")
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        assert [
            word for word in words if re.match("(charts|examples|tests)/", word) and not (ROOT / word).exists()
        ] == []


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    headings = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = {token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)} - {None}
    for path, _, anchor in (link.partition("#") for link in links if "://" not in link):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    links = {token.attrs.get("href") for token in tokens("README.md")}
    assert [page for page in PAGES if page.startswith("docs/") and page not in links] == []


@pytest.mark.parametrize("package", ["loadgen/latbench", "operator/latbench_operator"])
def test_the_architecture_page_says_what_each_package_is_for(package):
    named = {token.content for token in tokens("docs/contributing/architecture.md") if token.type == "code_inline"}
    subpackages = {f"{path.parent.name}/" for path in (ROOT / package).glob("*/__init__.py")}
    assert subpackages - named == set()
