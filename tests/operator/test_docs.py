"""Every page's manifests, values, commands and links are checked by the program that a reader would give them to."""

import re
from itertools import takewhile

import pytest

from support.control_plane import run
from support.docs import PAGES, ROOT, tokens
from support.manual import commands, is_workflow, missing_files, parse_as_latbench, shown_yaml, submit, validated

# The workflows and the charts' examples have tests of their own.
YAML = {place: text for place, text in shown_yaml().items() if not (is_workflow(text) or place.startswith("charts/"))}


@pytest.mark.parametrize("place", YAML)
def test_latbench_and_the_api_server_accept_the_yaml(plane, tmp_path, place):
    submit(plane, validated(YAML[place], tmp_path))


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
        assert missing_files(words) == []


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
