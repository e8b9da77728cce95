import pytest

from latbench.report.html import render
from support.browser import browser
from support.reports import HOSTILE, SHAPES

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
}"""


@pytest.fixture(scope="module")
def page():
    with browser() as opened:
        yield opened


def count(page, selector):
    return page.evaluate(f"document.querySelectorAll({selector!r}).length")


def show(page, folder, shape, width=1280):
    (path := folder / "report.html").write_text(render(*SHAPES[shape]()), encoding="utf-8")
    page.open(path, width)
    return path


@pytest.mark.parametrize("shape", SHAPES)
def test_a_report_draws_within_a_phones_screen_with_no_error_and_no_request(page, tmp_path, shape):
    path = show(page, tmp_path, shape, 375)
    page.evaluate(SHOW_EVERYTHING + HOVER_ON_DATA)
    assert count(page, "figure > svg") == count(page, "figure")
    assert count(page, "[aria-label=line] path") >= count(page, "figure") >= (shape != "unreachable")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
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


def test_the_checks_notice_an_error_and_a_request(page, tmp_path):
    (path := tmp_path / "bad.html").write_text("<img src=missing.png><script>broken()</script>")
    page.open(path)
    assert (tmp_path / "missing.png").as_uri() in page.requests
    assert "broken is not defined" in str(page.complaints)
