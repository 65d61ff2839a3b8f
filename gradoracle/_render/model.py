"""The modules of a watched model, as a tree of text and as a web page without scripts."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from string import Template

from gradoracle import __version__
from gradoracle._core.report import NO_POWER, amount, printable
from gradoracle._watch.results import ModuleResult

_ROOT = "(model)"
_POWER = "power is the smallest relative error in a whole gradient that would surely have been seen"


def _noun(results: list[ModuleResult]) -> str:
    return "rule" if any(r.callers is not None for r in results) else "module"


def _headline(results: list[ModuleResult], unchecked: dict[str, str]) -> str:
    counts = Counter(r.outcome for r in results if r.outcome)
    total = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    return (
        f"{_noun(results).title()}s: {total}" if counts else f"Nothing was checked: {unchecked['']}"
    )


def _rank(result: ModuleResult) -> int:
    return 0 if result.outcome == "wrong" else 1 if result.failed else 2


def _failures(results: list[ModuleResult]) -> list[ModuleResult]:
    return sorted((r for r in results if r.failed), key=_rank)


def _rows(results: list[ModuleResult]) -> Iterator[tuple[int, str, ModuleResult]]:
    """Each module's depth and name in the tree. A branch that holds a failure comes first."""
    shown = [r for r in results if r.outcome]
    paths = {r.path for r in results}
    below: dict[str | None, list[ModuleResult]] = {}
    for result in results:
        below.setdefault(result.parent if result.parent in paths else None, []).append(result)

    def held(result: ModuleResult) -> list[ModuleResult]:
        return [r for r in shown if r is result or r.is_below(result.path)]

    def branch(parent: str | None, depth: int) -> Iterator[tuple[int, str, ModuleResult]]:
        members = filter(held, below.get(parent, []))
        for result in sorted(members, key=lambda r: min(map(_rank, held(r)))):
            yield depth, result.path.removeprefix(f"{parent}.") or _ROOT, result
            yield from branch(result.path, depth + 1)

    return branch(None, 0)


def _power(result: ModuleResult) -> str:
    power = result.report.power if result.outcome == "pass" and result.report else None
    return amount(power) if power else ""


def _least_power(results: list[ModuleResult]) -> str:
    """What a run that passed has shown."""
    powers = [r.report.power for r in results if r.report and r.report.power]
    if not powers:
        return NO_POWER
    return f"a relative error of {amount(max(powers))} in any whole gradient would have been seen"


def as_tree(results: list[ModuleResult], unchecked: dict[str, str]) -> str:
    """The failures' reports, the tree, and why any went unchecked. A pass takes two lines."""
    lines = [_headline(results, unchecked)]
    if not unchecked and not _failures(results):
        return "\n".join([*lines, _least_power(results)])
    for result in _failures(results):
        lines += ["", f"{_noun(results)} {result.path or _ROOT} is {result.report}"]
    rows = [(f"{'  ' * depth}{name} ({r.kind})", r) for depth, name, r in _rows(results)]
    if rows:
        width = max(len(name) for name, _ in rows)
        lines += ["", f"{_noun(results):{width}}  {'verdict':9}  power"]
        lines += [f"{name:{width}}  {r.outcome:9}  {_power(r)}".rstrip() for name, r in rows]
    if any(map(_power, results)):
        lines.append(f"({_POWER})")
    lines += [f"{r.path or _ROOT} is unchecked: {r.reason}" for r in results if r.reason]
    return printable("\n".join(lines))


def _text(words: object) -> str:
    return escape(printable(str(words)))


def _chart(results: list[ModuleResult]) -> str:
    """Each module's relative error on a logarithmic axis, in the order of the forward pass."""
    points = sorted((r for r in results if r.error), key=lambda r: r.position or 0)
    if not points:
        return "<p>No gradient has a measurable error.</p>"
    logs = [math.log10(r.error or 1) for r in points]
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1
    marks = []
    for power in range(low, high + 1, (high - low) // 10 + 1):
        y = 190 - 180 * (power - low) / (high - low)
        marks.append(f'<path class="rule" d="M44 {y:.0f}H800"/>')
        marks.append(f'<text x="0" y="{y + 4:.0f}">1e{power}</text>')
    for k, (result, log) in enumerate(zip(points, logs)):
        x, y = 50 + 744 * (k + 0.5) / len(points), 190 - 180 * (log - low) / (high - low)
        kind, title = "beyond" if result.failed else "within", _text(result.path or _ROOT)
        marks.append(
            f'<circle class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="{5 if result.failed else 3}">'
            f"<title>{title}: {result.error:.2g}</title></circle>"
        )
    return f'<svg id="depth" role="img" viewBox="0 0 800 200">{"".join(marks)}</svg>'


def _failure(result: ModuleResult) -> str:
    picture, figure = result.picture, ""
    if picture:
        cells = "".join(
            f'<rect x="{x}" y="{y}" width="1" height="1" class="{"beyond" if r > 1 else "within"}" '
            f'fill-opacity="{min(1, 0.15 + 0.85 * r):.2f}"/>'
            for y, row in enumerate(picture)
            for x, r in enumerate(row)
        )
        figure = (
            f'<figure><svg class="errors" role="img" viewBox="0 0 {len(picture[0])} {len(picture)}"'
            f' preserveAspectRatio="none">{cells}</svg><figcaption>Where the errors of the first '
            "finding lie. The last axis runs across, and the others run down. A darker block has "
            "a larger error, and a red one is beyond its bound.</figcaption></figure>"
        )
    title, report = _text(result.path or _ROOT), _text(result.report)
    return f'<section class="failure"><h2>{title}</h2><pre>{report}</pre>{figure}</section>'


def as_html(
    results: list[ModuleResult], unchecked: dict[str, str], notes: Sequence[str] = ()
) -> str:
    """The page. Every name and message is escaped."""
    rows = [
        f'<tr><td style="padding-left:{depth}em">{_text(name)}</td><td>{_text(r.kind)}</td>'
        f'<td><span class="badge {r.outcome}">{r.outcome}</span></td><td>{_power(r)}</td>'
        f"<td>{_text(r.reason)}</td></tr>"
        for depth, name, r in _rows(results)
    ]
    folder = resources.files(__package__)
    return Template(folder.joinpath("model.html").read_text(encoding="utf-8")).substitute(
        style=folder.joinpath("page.css").read_text(encoding="utf-8"),
        headline=_text(_headline(results, unchecked)),
        version=__version__,
        noun=_noun(results),
        Noun=_noun(results).title(),
        notes="".join(f'<p class="note">{_text(note)}</p>' for note in notes),
        failures="".join(map(_failure, _failures(results))),
        chart=_chart(results),
        rows="".join(rows),
    )
