"""The examples in the README, the manual and the docstrings run, and print what they show.

A page's Python blocks share one namespace, and a `text` block right after one is its output. Set
GRADORACLE_TEST_UPDATE_DOCS=1 to write the real output into the pages. `mkdocs build` checks links.
"""

import doctest
import inspect
import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import gradoracle
from gradoracle._catalogue import catalogue
from gradoracle.cli import main

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted([README, *ROOT.glob("docs/*.md")])
BLOCK = re.compile(
    r"(?:<!-- needs: ([^>]*?) -->\n)?^```python\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?",
    re.M | re.S,
)
COMMAND = re.compile(
    r"^(?:\$ |pip install \. && )?gradoracle ([^#\n]*).*\n((?:(?!```).*\n)*)", re.M
)
EXCERPT = re.compile(r"<!-- from: (\S+) -->\n```\w+\n(.*?)```", re.S)
NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(?:e[-+]\d+)?")
PUBLIC = {
    name: getattr(module, name)
    for module in (gradoracle, gradoracle.fixtures, gradoracle.testing)
    for name in module.__all__
}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("GRADORACLE_SEED", raising=False)
    torch.manual_seed(0)


def examples(pages=PAGES):
    """For each page, its blocks for each set of needs, after the blocks that need nothing."""
    for page in pages:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        for needs in dict.fromkeys(block[0] for block in blocks):
            last = max(k for k, block in enumerate(blocks) if block[0] == needs)
            code = [block[1:] for block in blocks[: last + 1] if block[0] in ("", needs)]
            yield pytest.param(page, needs, code, id=f"{page.name} {needs}".strip())


def assert_shown(page, before, shown, printed):
    """The words must be equal. Numbers may differ a little, as they do between machines."""
    printed = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
    if os.environ.get("GRADORACLE_TEST_UPDATE_DOCS"):
        text = page.read_text("utf-8")
        start = text.index(shown, text.index(before) + len(before))
        page.write_text(text[:start] + printed + text[start + len(shown) :], "utf-8")
        return
    words = [NUMBER.sub("#", text).replace("+cpu", "") for text in (shown, printed)]
    assert words[0] == words[1]
    old, new = ([float(n.replace(",", "")) for n in NUMBER.findall(t)] for t in (shown, printed))
    assert new == pytest.approx(old, rel=0.1)


def run_tests_in(namespace):
    """Run the first case of each pytest function that an example defines."""
    for name, test in namespace.items():
        if name.startswith("test_"):
            test(*(mark.args[1][0] for mark in getattr(test, "pytestmark", ())))


def run_blocks(page, needs, blocks, monkeypatch, capsys):
    for module in needs.replace(",", " ").split():
        if module != "mxnet":
            pytest.importorskip(module)
        elif not os.environ.get("GRADORACLE_TEST_MXNET_191"):
            pytest.skip("GRADORACLE_TEST_MXNET_191 names no interpreter with MXNet")
        else:
            monkeypatch.setenv("MXNET_PYTHON", os.environ["GRADORACLE_TEST_MXNET_191"])
    namespace = {"__name__": "example"}
    for block, shown in blocks:
        exec(compile(block, str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if shown and printed:
            assert_shown(page, block, shown, printed)
    assert len(namespace) > 2
    return namespace


@pytest.mark.parametrize(("page", "needs", "blocks"), list(examples()))
def test_examples_run(page, needs, blocks, monkeypatch, capsys):
    namespace = run_blocks(page, needs, blocks, monkeypatch, capsys)
    if "@sweep_search" not in page.read_text("utf-8"):  # A whole passing search is slow.
        run_tests_in(namespace)


def test_the_fault_in_the_readme_gets_past_pytorch(capsys):
    _, code, shown = BLOCK.findall(README.read_text("utf-8"))[0]
    exec(code, namespace := {"__name__": "example"})
    assert shown.startswith("wrong") and capsys.readouterr().out.startswith("wrong")
    assert torch.autograd.gradcheck(namespace["Softplus"].apply, (namespace["x"].double(),))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["README.md", "docs/sweeps.md", "docs/fixtures.md", "docs/cli.md"], ids=str
)
def test_commands_run(name):
    blocks = re.findall(
        r"^```(sh|console)\n(.*?```)", (ROOT / name).read_text("utf-8"), re.M | re.S
    )
    commands = [(kind, *found) for kind, block in blocks for found in COMMAND.findall(block)]
    assert commands
    for kind, line, shown in commands:
        done = CliRunner().invoke(main, shlex.split(line), env={"COLUMNS": "100"})
        assert done.exit_code == (kind == "console" and "wrong" in done.stdout), done.output
        if kind == "console":
            assert_shown(ROOT / name, line, shown, done.stdout)


def test_excerpts_are_from_programs_that_run():
    excerpts = [found for page in PAGES for found in EXCERPT.findall(page.read_text("utf-8"))]
    assert excerpts
    for name, excerpt in excerpts:
        source = " ".join((ROOT / name).read_text("utf-8").split())
        assert all(" ".join(part.split()) in source for part in excerpt.split("\n...\n"))


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_docstrings(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert ("Args:" in text and "Returns:" in text) or not signature.parameters
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert example.examples
    if name != "interpret_triton":  # It would change this process. tests/real_kernels calls it.
        assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
        run_tests_in(example.globs)


def test_the_reference_is_complete():
    listed = re.findall(r"^::: \S*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(PUBLIC) - set(listed) == {"fixtures", "Adapter", "Unsupported"}
    assert set(json.loads((ROOT / "docs/generate/errors.json").read_text())) == set(catalogue())


def test_the_readme_lists_every_page():
    readme = README.read_text("utf-8")
    names = [page.name for page in PAGES if page != README]
    assert [name for name in names if f"docs/{name}" not in readme] == []


def test_the_changelog_starts_with_this_version():
    assert (
        re.search("## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
        == gradoracle.__version__
    )
