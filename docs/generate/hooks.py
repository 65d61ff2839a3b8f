"""MkDocs hooks for the parts of the site that come from outside docs/.

The home page is the README. `<!-- operators -->` becomes the table of operators, and
`<!-- help: COMMAND -->` a command's help. `<!-- faults: FRAMEWORK -->` becomes a table from
faults-found.toml. A linked file of the repository is served as text.
"""

import inspect
import json
import posixpath
import re
import tomllib
from itertools import groupby
from pathlib import Path

import click
from mkdocs.structure.files import File

from gradoracle import _catalogue
from gradoracle.cli import main

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
"""The pages at the top of the repository, and their names in the site."""
LINK = re.compile(r"(?s)(```.*?```|`[^`\n]*`)|(?<=\]\()(?!https?:)([^)#\s]+)")
"""Code, which is left alone, or the file that a link names."""


def on_files(files, config):
    for name, page in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text("utf-8")))
    linked = {
        _in_repository(target, page.src_uri)
        for page in files.documentation_pages()
        for _, target in LINK.findall(page.content_string)
        if target
    }
    for name in sorted(linked - set(PAGES)):
        if not name.startswith("docs/") and (ROOT / name).is_file():
            files.append(File.generated(config, _in_site(name), abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, page, **_):
    def relink(found):
        return found[1] or _in_site(_in_repository(found[2], page.file.src_uri))

    markdown = LINK.sub(relink, markdown)
    markdown = re.sub(r"<!-- operators -->", lambda _: _operators(), markdown)
    markdown = re.sub(r"<!-- faults: (\w+) -->", lambda found: _faults(found[1]), markdown)
    return re.sub(r"<!-- help: ?(.*?) -->", lambda found: _help(found[1]), markdown)


def _in_repository(target, page):
    return posixpath.normpath(target if page in PAGES.values() else f"docs/{target}")


def _in_site(name):
    if name.startswith("docs/"):
        return name.removeprefix("docs/")
    return PAGES.get(name, f"repository/{name}.txt")


def _help(words):
    context = click.Context(main, info_name="gradoracle", terminal_width=88, max_content_width=88)
    for word in words.split():
        command = context.command.get_command(context, word)
        context = click.Context(command, info_name=word, parent=context)
    return f"```text\n{context.get_help()}\n```"


def _faults(framework):
    lines = ["| Severity | Call | dtype | Order | Gives | Right | Cause |", "|---" * 7 + "|"]
    for fault in tomllib.loads((ROOT / "docs/faults-found.toml").read_text("utf-8"))[framework]:
        order = f"{fault['order']}, forward" if "mode" in fault else str(fault["order"])
        report = f" [Report]({fault['report']})" if "report" in fault else ""
        cells = [fault["severity"], fault["what"], fault["dtype"], order]
        cells += [_result(fault["gives"]), _result(fault["right"]), fault["cause"] + report]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _result(value):
    if isinstance(value, str):
        return "a crash" if value == "SIGSEGV" else "an error"
    return f"{value:.12g}"


def _operators():
    errors, lines = json.loads(Path(__file__).with_name("errors.json").read_text()), []
    for family, members in groupby(_catalogue.catalogue().values(), _family):
        lines += [f"## {family.capitalize()}", ""]
        lines += ["| Operator | Aliases | Parameters | Complex | Error |", "|---|---|---|---|---|"]
        lines += [*(_row(op, errors[op.name]) for op in members), ""]
    return "\n".join(lines)


def _family(op):
    modules = (m for m in vars(_catalogue).values() if inspect.ismodule(m))
    own = (m for m in modules if m.__name__.startswith(f"{_catalogue.__name__}."))
    return next(m for m in own if any(x is op for x in vars(m).values())).__name__.split(".")[-1]


def _row(op, error):
    parameters = inspect.signature(op.function).parameters.values()
    arrays = [p.name + "?" * (p.default is None) for p in parameters if p.kind != p.KEYWORD_ONLY]
    params = [
        f"`{p.name}`" if p.default is p.empty else f"`{p.name}={p.default!r}`"
        for p in parameters
        if p.kind == p.KEYWORD_ONLY
    ]
    cells = [f"`{op.name}({', '.join(arrays)})`", ", ".join(op.aliases), ", ".join(params)]
    return "| " + " | ".join([*cells, "yes" * op.complex, f"{error:g}"]) + " |"
