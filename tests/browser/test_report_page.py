import re

import pytest

from latbench.report.html import render
from support.browser import browser
from support.reports import HOSTILE, SHAPES

PHONE_WIDTH = 390
SCREEN_HEIGHT = 900
MIN_CONTRAST = 4.5
"""Of the Web Content Accessibility Guidelines, level AA."""
CELLS_OUT_OF_SIGHT = """
[...document.querySelectorAll("td")].filter((cell) => cell.getBoundingClientRect().right > innerWidth + 1)
  .map((cell) => cell.textContent)"""
# For each element with text of its own: its colour, and that of the nearest background behind it.
TEXT_COLOURS = """
[...document.querySelectorAll("body :not(script, option)")]
  .filter((element) => element.checkVisibility() && [...element.childNodes].some((node) => node.data?.trim()))
  .map((element) => {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const style = getComputedStyle(element);
    const colour = element instanceof SVGElement ? style.fill : style.color;
    return [element.textContent.slice(0, 40), colour, getComputedStyle(behind).backgroundColor];
  })"""
SHOW_EVERYTHING = """
for (const details of document.querySelectorAll("details")) details.open = true;
for (const select of document.querySelectorAll("select")) {
  select.selectedIndex = select.length - 1;
  select.dispatchEvent(new Event("change"));
}"""
HOVER_ON_DATA = """
for (const path of document.querySelectorAll("[aria-label=line] path:first-child")) {
  if (!path.checkVisibility() || !path.getTotalLength()) continue;
  const {x, y} = path.getPointAtLength(0).matrixTransform(path.getScreenCTM());
  path.ownerSVGElement.dispatchEvent(new PointerEvent("pointerenter", {clientX: x, clientY: y, pointerType: "mouse"}));
}
// Plot draws a tooltip in the next frame.
new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));"""


@pytest.fixture(scope="module")
def page():
    with browser() as opened:
        yield opened


def count(page, selector):
    return page.evaluate(f"document.querySelectorAll({selector!r}).length")


def show(page, folder, shape, width=1280, scheme="light"):
    (path := folder / "report.html").write_text(render(*SHAPES[shape]()), encoding="utf-8")
    page.open(path, width, scheme)
    return path


@pytest.mark.parametrize("shape", SHAPES)
def test_a_report_draws_within_a_phones_screen_with_no_error_and_no_request(page, tmp_path, shape):
    path = show(page, tmp_path, shape, PHONE_WIDTH)
    page.evaluate(SHOW_EVERYTHING + HOVER_ON_DATA)
    assert count(page, "figure > svg") == count(page, "figure")
    drawn = count(page, "figure:has([aria-label=line] path, [aria-label=dot] circle)")
    assert drawn == count(page, "figure") >= (shape != "unreachable")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert page.evaluate(CELLS_OUT_OF_SIGHT) == []
    assert not page.evaluate(r"/NaN|undefined|\bNone\b/.test(document.querySelector('main').innerText)")
    assert page.complaints == []
    assert [url for url in page.requests if not url.startswith("data:")] == [path.as_uri()]


def test_hostile_text_stays_text_in_tables_legends_and_tips(page, tmp_path):
    show(page, tmp_path, "hostile")
    page.evaluate(SHOW_EVERYTHING + HOVER_ON_DATA)
    for place in ("td", ".legend button", "li", "pre", "option", ".facts dd", "title"):
        assert HOSTILE in page.evaluate(f"[...document.querySelectorAll({place!r})].map(e => e.textContent).join()")
    assert "</script>" in page.evaluate("document.querySelector('#load [aria-label=tip]').textContent")
    assert (count(page, "img"), page.evaluate("window.pwned")) == (0, None)


def test_a_legend_hides_its_target_and_a_picker_changes_the_view(page, tmp_path):
    show(page, tmp_path, "ten-targets")
    lines = "#load figure:first-of-type [aria-label=line] path"
    assert count(page, lines) == 10
    page.evaluate("document.querySelector('#load .legend button').click()")
    assert count(page, lines) == 9
    page.evaluate(SHOW_EVERYTHING)
    assert page.evaluate("document.querySelector('#stages').innerText").count("50 requests/s") == 10


def luminance(colour):
    channels = [float(each) / 255 for each in re.findall(r"[\d.]+", colour)[:3]]
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(*colours):
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def is_dark(page):
    return luminance(page.evaluate("getComputedStyle(document.body).backgroundColor")) < 0.1


@pytest.mark.parametrize(("shape", "scheme"), [("pools", "dark"), ("failed", "light")])
def test_all_text_stands_out_from_its_background_in_both_themes(page, tmp_path, shape, scheme):
    show(page, tmp_path, shape, scheme=scheme)
    page.evaluate(SHOW_EVERYTHING + HOVER_ON_DATA)
    assert is_dark(page) == (scheme == "dark")
    assert [text for text, *colours in page.evaluate(TEXT_COLOURS) if contrast(*colours) < MIN_CONTRAST] == []
    tips = page.evaluate("[...document.querySelectorAll('[aria-label=tip] path')].map(e => getComputedStyle(e).fill)")
    assert {luminance(fill) < 0.1 for fill in tips} == {scheme == "dark"}


def test_the_first_screen_of_a_comparison_holds_the_answer_and_why_each_other_pool_lost(page, tmp_path):
    show(page, tmp_path, "pools")
    in_sight = page.evaluate(f"""[...document.querySelectorAll("h1, p, dd, td")]
      .filter((element) => element.getBoundingClientRect().bottom <= {SCREEN_HEIGHT}).map((e) => e.innerText).join()""")
    answer = ["medium is the cheapest", "8,468 USD", "range 7,410 to 8,468", "0.35 USD a GPU hour", "800 prompt tokens"]
    losers = ["costs 33% more", "costs 102% more", "p95 TTFT is 820 ms"]
    assert [text for text in answer + losers if text not in in_sight] == []


def test_a_tooltip_names_its_stage(page, tmp_path):
    show(page, tmp_path, "pools")
    page.evaluate(HOVER_ON_DATA)
    for section, stage in (("load", "rate-13"), ("percentiles", "rate-")):
        assert stage in page.evaluate(f"document.querySelector('#{section} [aria-label=tip]').textContent")


@pytest.mark.parametrize("shape", ["pools", "tuned"])
def test_print_holds_all_that_is_folded_or_behind_a_selector_within_the_paper(page, tmp_path, shape):
    show(page, tmp_path, shape)
    page.show_as_printed()
    hidden = "[...document.querySelectorAll('td, li, dd, pre, figure')].filter((e) => !e.checkVisibility())"
    assert page.evaluate(f"{hidden}.map((e) => e.textContent)") == []
    planned = "[...document.querySelectorAll('.gallery > script')].flatMap((e) => JSON.parse(e.textContent)).length"
    assert count(page, "figure > svg") == page.evaluate(planned) > 0
    assert page.evaluate(CELLS_OUT_OF_SIGHT) == []
    assert not is_dark(page) and page.complaints == []


def test_printing_gives_a_pdf_and_leaves_the_page_as_it_was(page, tmp_path):
    show(page, tmp_path, "tuned")
    state = "[...document.querySelectorAll('details')].map((e) => e.open)"
    before = page.evaluate(state)
    page.evaluate(f"addEventListener('beforeprint', () => window.printed = {state})")
    assert page.pdf().startswith(b"%PDF")
    assert not all(before) and all(page.evaluate("window.printed"))
    assert page.evaluate(state) == before


def test_the_checks_notice_an_error_and_a_request(page, tmp_path):
    (path := tmp_path / "bad.html").write_text("<img src=missing.png><script>broken()</script>")
    page.open(path)
    assert (tmp_path / "missing.png").as_uri() in page.requests
    assert "broken is not defined" in str(page.complaints)
