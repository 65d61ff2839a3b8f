"""The web page, in a real browser."""

import shutil

import pytest

from gradoracle._render.page import as_html

api = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, sweep, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(as_html(sweep), encoding="utf-8")
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.goto(file.as_uri())
    yield page
    page.close()
    assert not trouble


def rows(page):
    return [name[:6] for name in page.locator("tbody th").all_inner_texts()]


def test_filters(page):
    assert rows(page) == ["[bold]", "sinh", "abs", "sin"]
    page.get_by_label("Sort").select_option("name")
    assert rows(page) == ["[bold]", "abs", "sin", "sinh"]
    page.get_by_role("searchbox").fill("SIN")
    assert rows(page) == ["sin", "sinh"]
    page.get_by_role("button", name="1 wrong").click()
    assert rows(page) == ["sinh"]
    page.locator("#dtype").select_option("float64")
    assert rows(page) == []
    assert "No operator matches" in page.inner_text("#shown")
    page.get_by_role("button", name="1 inconclusive").click()
    assert rows(page) == ["sin"]
    for name in ("1 wrong", "1 inconclusive"):
        page.get_by_role("button", name=name).click()
    page.locator("#order").select_option("order 2")
    assert rows(page) == ["sinh"]
    assert page.inner_text("#detail h2") == "sinh, float64, order 2"


def test_a_failure_shows_its_cause_reproducer_and_plot(page):
    page.get_by_label("sinh, float32, order 1: wrong").click()
    text = page.inner_text("#detail")
    assert "cause: sign" in text and "gradoracle.compare('sinh'" in text
    errors, bounds = page.locator("circle.beyond").all(), page.locator("line.bound").all()
    assert len(errors) == len(bounds) == 3
    for error, bound in zip(errors, bounds):
        assert 0 < float(error.get_attribute("cy")) < float(bound.get_attribute("y1")) < 200

    page.get_by_label("abs, float32, order 1: known").click()
    assert "reason: why" in page.inner_text("#detail")
    assert "NaN" in page.locator("svg").first.text_content()


def test_names_and_messages_stay_text(page):
    markup = "</script><img src=x onerror=alert(1)>"
    for place in ("h1", "#warnings", "tbody th", "#detail h2", "summary", "pre", "pre.code"):
        assert markup in page.locator(place).first.inner_text()
    assert markup in page.title()
    assert page.locator("img").count() == 0


def test_on_a_phone_the_details_cover_the_grid(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert not page.is_visible("#detail")
    page.get_by_label("sinh, float32, order 1: wrong").click()
    assert page.locator("#detail").bounding_box()["width"] == 360
    page.get_by_role("button", name="Back").click()
    assert not page.is_visible("#detail")
