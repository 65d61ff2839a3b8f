"""A sweep as one web page that needs no other file."""

import base64
import hashlib
import json
from collections import Counter
from html import escape
from importlib import resources
from string import Template
from typing import Any

from gradoracle import __version__
from gradoracle._core.report import amount, printable
from gradoracle._render import summary
from gradoracle._sweep.results import Sweep, TaskResult


def as_html(sweep: Sweep) -> str:
    """The page. Results are embedded as JSON, which the script shows as text, never as HTML."""
    by_cell = summary.grouped(sweep.results, lambda r: (r.op, r.dtype, r.order, r.mode))
    data = {
        "counts": sweep.counts,
        "dtypes": summary.dtypes(sweep),
        "warnings": summary.warnings(sweep),
        "cells": list(map(_cell, by_cell.values())),
    }
    folder = resources.files(__package__)
    page, style, script = (
        folder.joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(page).substitute(
        title=escape(printable(sweep.title)),
        headline=summary.headline(sweep),
        version=__version__,
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _cell(results: list[TaskResult]) -> dict[str, Any]:
    first, cell = results[0], summary.cell(results)
    passed = [r for r in results if r.outcome == "pass"]
    powers = [r.power for r in passed if r.power is not None and r.power < 1]
    notes = (note for r in results if not r.failed for note in r.notes)
    return {
        "op": printable(first.op),
        "dtype": first.dtype,
        "order": first.order,
        "mode": first.mode,
        "outcome": cell.outcome,
        "partial": cell.partial,
        "counts": Counter(r.outcome for r in results),
        "checked": sum(r.checked for r in results),
        "unchecked": sum(r.unchecked for r in results),
        "power": amount(min(powers)) if powers else None,
        "notes": list(dict.fromkeys(map(printable, notes))),
        "failures": [_failure(r) for r in results if r.failed],
    }


def _failure(result: TaskResult) -> dict[str, Any]:
    keys = ("sample", "seed", "verdict", "notes", "reproducer", "command", "known")
    findings = [{k: found[k] for k in ("text", "cause", "errors")} for found in result.findings]
    return {**{key: getattr(result, key) for key in keys}, "findings": findings}
