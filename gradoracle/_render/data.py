"""A sweep for other programs: JSON and JUnit XML."""

import json
import math
from xml.etree import ElementTree

from gradoracle import __version__
from gradoracle._core.report import Verdict, printable
from gradoracle._render import summary
from gradoracle._sweep.results import Sweep, TaskResult


def as_json(sweep: Sweep) -> str:
    """The JSON report. NaN and infinity are written as strings, so that any parser accepts it."""
    results = [
        {**vars(r), "power": r.power if r.power is None or math.isfinite(r.power) else str(r.power)}
        for r in sweep.results
    ]
    head = {
        "format": 1,
        "gradoracle": __version__,
        "framework": sweep.framework,
        "version": sweep.version,
        "stopped": sweep.stopped,
        "counts": sweep.counts,
        "stale": sweep.stale,
    }
    # One result a line keeps the file small, and lets diff and grep work on it.
    lines = ",\n".join(json.dumps(result, allow_nan=False) for result in results)
    return f'{json.dumps(head)[:-1]}, "results": [\n{lines}\n]}}\n'


def as_junit(sweep: Sweep) -> str:
    """One test case for each result. Known, unsupported and inconclusive ones are skipped."""
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=f"gradoracle check {sweep.framework}")
    for r in sweep.results:
        name = f"{r.dtype}, {r.derivative}, {r.sample}, seed {r.seed}"
        case = _add(suite, "testcase", classname=f"{sweep.framework}.{r.op}", name=name)
        if r.verdict is not Verdict.PASS:
            tag = {"error": "error", "wrong": "failure", "imprecise": "failure"}
            text = "\n\n".join(filter(None, [r.diagnosis(), r.reproducer, r.command]))
            _add(case, tag.get(r.outcome, "skipped"), text, message=_message(r), type=r.outcome)
    if sweep.status == 2:  # Or a CI system would show an unfinished sweep as green.
        case = _add(suite, "testcase", classname=sweep.framework, name="the sweep")
        _add(case, "error", message=summary.warnings(sweep)[-1])
    if sweep.stale:
        _add(suite, "system-out", "\n".join(summary.warnings(sweep)))
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, suite):
        element.attrib |= {key: str(len(list(suite.iter(tag)))) for key, tag in tags.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _message(result: TaskResult) -> str:
    reasons = [(result.known or {}).get("reason", "")]
    reasons += [f"{found['cause']} ({found['detail']})" for found in result.findings]
    reason = next(filter(None, reasons + result.notes), "").partition("\n")[0]
    return f"{result.outcome}: {reason}" if reason else result.outcome


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
) -> ElementTree.Element:
    """Add a child element. Control characters are replaced, since XML cannot hold them."""
    child = ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
    child.text = printable(text) or None
    return child
