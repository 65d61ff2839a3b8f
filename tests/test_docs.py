"""Every Python example in the README and in docs/ runs, and every link leads somewhere."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(?:<!-- needs: ([^>]*?) -->\n)?^```python\n(.*?)^```$", re.M | re.S)


def examples(pages=PAGES):
    """For each page, its blocks for each set of needs, after the blocks that need nothing."""
    for page in pages:
        blocks = BLOCK.findall(page.read_text())
        for needs in dict.fromkeys(needs for needs, _ in blocks):
            last = max(k for k, block in enumerate(blocks) if block[0] == needs)
            code = [text for own, text in blocks[: last + 1] if own in ("", needs)]
            yield pytest.param(page, needs, code, id=f"{page.name} {needs}".strip())


@pytest.mark.parametrize(("page", "needs", "blocks"), list(examples()))
def test_examples_run(page, needs, blocks, tmp_path, monkeypatch):
    for module in needs.replace(",", " ").split():
        if module != "mxnet":
            pytest.importorskip(module)
        elif not os.environ.get("GRADORACLE_TEST_MXNET_191"):
            pytest.skip("GRADORACLE_TEST_MXNET_191 names no interpreter with MXNet")
        else:
            monkeypatch.setenv("MXNET_PYTHON", os.environ["GRADORACLE_TEST_MXNET_191"])
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)
    assert len(namespace) > 2


def test_the_readme_shows_a_real_report(capsys):
    text = (ROOT / "README.md").read_text()
    exec(BLOCK.search(text)[2], {"__name__": "example"})
    assert capsys.readouterr().out in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_listed_in_the_readme():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in PAGES if p.parent != ROOT and f"docs/{p.name}" not in readme] == []
