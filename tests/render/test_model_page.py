"""The page of a watched model, in a real browser."""

import pytest

import gradoracle
from tests.render.test_page import browser, pytestmark  # noqa: F401
from tests.sweep.planted import MARKUP

torch = pytest.importorskip("torch")


class Spoiled(torch.autograd.Function):
    """The identity, whose gradient is wrong in the last four columns."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.cat([grad[:, :-4], 2 * grad[:, -4:]], 1)


def test_the_page_shows_the_module_its_depth_and_its_columns(browser, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    name, spoiled = MARKUP.replace(".", ""), torch.nn.Identity()
    spoiled.forward = Spoiled.apply
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    model.add_module(name, spoiled)
    model.add_module("last", torch.nn.Linear(32, 32))
    with gradoracle.watch(model) as run:
        model(torch.randn(8, 32)).square().sum().backward()
    file = run.write_html(tmp_path / "step.html")
    page, trouble = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.goto(file.as_uri())
    name = name.encode("unicode_escape").decode()  # Control characters are spelled out.
    assert page.locator(".failure h2").text_content() == name
    names = page.locator("#modules td:first-child").all_text_contents()
    assert names[1:] == [name, "0", "last", "(outside)"]
    first, faulty, last, *_ = (dot.bounding_box() for dot in page.locator("#depth circle").all())
    assert first["x"] < faulty["x"] < last["x"] and faulty["y"] < min(first["y"], last["y"])
    columns = {cell.get_attribute("x") for cell in page.locator(".errors .beyond").all()}
    assert "smallest relative error" in page.locator("section:has(#modules) p").text_content()
    assert columns == {"28", "29", "30", "31"}
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.locator("script, img").count() == 0 and trouble == []
    page.close()


def test_the_page_of_a_step_tells_the_story_and_marks_the_modules(browser, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    spoiled, x = torch.nn.Identity(), torch.randn(8, 32)
    spoiled.forward = Spoiled.apply
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), spoiled, torch.nn.Linear(32, 32))
    model(x).square().sum().backward()
    report = gradoracle.check_step(model, lambda m: m(x).square().sum(), raise_exception=False)
    page = browser.new_page()
    page.goto(report.write_html(tmp_path / "step.html").as_uri())
    assert "wrong from 0 back" in page.locator(".note").first.text_content()
    assert page.locator(".failure h2").all_text_contents() == ["0"]
    faulty, sound = (dot.bounding_box() for dot in page.locator("#depth circle").all())
    assert faulty["x"] < sound["x"] and faulty["y"] < sound["y"]
    rows = {cell.get_attribute("y") for cell in page.locator(".errors .beyond").all()}
    assert rows == {"28", "29", "30", "31"}
    page.close()
