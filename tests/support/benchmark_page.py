"""The tables of docs/contributing/benchmark.md, which the benchmark and the conformance tests write."""

from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/contributing/benchmark.md"


def fill(name, rows, page=PAGE):
    """Puts a table, whose first row is its head, between the page's two comments that carry the name."""
    head, *body = rows
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in [head, ["---"] * len(head), *body])
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n\n{table}\n{end}{rest.split(end)[1]}")
