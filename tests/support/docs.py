"""The text of the README and the docs, as tests take it."""

import re
import subprocess
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def pages(root):
    patterns = ("*.md", "docs/**/*.md", "tests/*/README.md")
    return sorted(str(path.relative_to(root)) for pattern in patterns for path in root.glob(pattern))


PAGES = pages(ROOT)


@cache
def tokens(page):
    """Blocks, each followed by the links and code spans inside it."""
    blocks = MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or []))]


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def block(page, language, words):
    """The one block that has these words."""
    [found] = [text for text in blocks(page, language) if words in text]
    return found


def rewritten(text, changes):
    """With what a reader would fill in. A pattern that the page no longer has is an error."""
    for pattern, value in changes.items():
        text, count = re.subn(pattern, str(value), text)
        assert count, f"{pattern} is not in {text}"
    return text


def follow(script, folder, env=None):
    """Runs the lines in a shell, up to the first that fails."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], cwd=folder, env=env, **options)


def _wording(line):
    """A line of output without what varies between runs: measured numbers, and so the widths of columns."""
    without_numbers = re.sub(r"\b\d[\d,.]*", "0", line)
    return " ".join(re.sub("─+", "─", without_numbers).split())


def missing_lines(shown, printed):
    """The lines that a page shows and the command did not print in that order. `...` stands for omitted lines."""
    remaining = map(_wording, printed.splitlines())
    lines = [line for line in shown.splitlines() if line.strip() not in ("", "...")]
    return [line for line in lines if _wording(line) not in remaining]
