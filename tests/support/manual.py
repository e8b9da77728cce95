"""The manifests, values and commands that the manual shows, and the checks by the programs that take them."""

import re
import shlex
from contextlib import suppress
from itertools import groupby, takewhile

import typer
import yaml

from latbench.cli import app
from latbench.kube.api import API_VERSION
from latbench.manifest.reader import read_manifest
from latbench.spec.benchmark import KIND, BenchmarkSpec
from support.control_plane import render
from support.docs import ROOT, blocks, pages, tokens

SPEC_FIELDS = BenchmarkSpec.model_json_schema(by_alias=True)["properties"].keys()
OPERATOR_VALUES = yaml.safe_load((ROOT / "charts/latbench-operator/values.yaml").read_text()).keys()


def shown_yaml(root=ROOT):
    """By its place, each block of a page and each example."""
    texts = {f"{page}#{n}": text for page in pages(root) for n, text in enumerate(blocks(root / page, "yaml"), 1)}
    files = sorted(path for pattern in ("examples/**/*.y*ml", "charts/*/examples/*") for path in root.glob(pattern))
    return texts | {str(path.relative_to(root)): path.read_text() for path in files}


def is_workflow(text):
    return bool(re.search("^jobs:", text, re.MULTILINE))


def manual(root=ROOT):
    """What a release's fixtures keep of it."""
    shown = {(shlex.join(words), whole) for page in pages(root) for words, whole in commands(root / page)}
    return {
        "yaml": {place: text for place, text in shown_yaml(root).items() if not is_workflow(text)},
        "defaults": {path.parent.name: path.read_text() for path in sorted(root.glob("charts/*/values.yaml"))},
        "commands": sorted(line for line, whole in shown if whole),
        "mentions": sorted(line for line, whole in shown if not whole),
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


def validated(text, folder):
    """The objects that the text stands for, once latbench has accepted its own kinds."""
    # The API server has none of the Prometheus Operator's kinds.
    made = [body for document in yaml.safe_load_all(text) for body in objects(document)]
    made = [body for body in made if not body["apiVersion"].startswith("monitoring.coreos.com/")]
    for body in made:
        body["metadata"].pop("namespace", None)
    if any(body["apiVersion"] == API_VERSION for body in made):
        (file := folder / "shown.yaml").write_text(yaml.safe_dump_all(made))
        read_manifest(file)
    return made


def submit(plane, bodies):
    plane.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=yaml.safe_dump_all(bodies))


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


def missing_files(words):
    return [word for word in words if re.match("(charts|examples|tests)/", word) and not (ROOT / word).exists()]
