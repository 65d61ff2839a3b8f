"""The terminal, JSON and JUnit."""

import json
from dataclasses import replace
from xml.etree import ElementTree

from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
from gradoracle._render import terminal
from gradoracle._render.data import as_json, as_junit
from gradoracle._sweep.results import Sweep
from tests.sweep.harness import result
from tests.sweep.planted import MARKUP

SPELLED_OUT = r"[bold]</script><img src=x onerror=alert(1)>]]>&\x1b[2J\x00"


def shown(sweep, capsys):
    terminal.show(sweep)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_terminal_has_a_table_diagnoses_and_counts(sweep, capsys):
    lines = shown(sweep, capsys)
    assert lines[0] == "operator order float32 float64"
    assert lines[2:4] == ["sin 1 pass pass 1/2", "2 unsupported"]
    assert "wrong: sinh, float32, order 1 (sample three)" in lines
    assert any(line.startswith("cause: sign") for line in lines)
    assert not any(line.startswith("wrong: abs") for line in lines)
    assert lines[-1] == (
        f"{SPELLED_OUT} 1, 8 cases of 4 operators: "
        "3 pass, 1 unsupported, 1 inconclusive, 1 wrong, 1 error, 1 known"
    )
    assert all(line.isprintable() for line in lines)


def test_a_long_table_shows_only_what_needs_attention(capsys):
    results = [result(f"op{k}") for k in range(50)]
    results += [result("vague", order=k, verdict="inconclusive") for k in (1, 2)]
    results += [result("absent", verdict="unsupported")]
    lines = shown(Sweep(framework="jax", results=results), capsys)
    assert lines[2:4] == [
        "vague 1-2 inconclusive",
        "Operators not shown: 50 pass wherever supported, 1 unsupported.",
    ]


def test_a_narrow_terminal_gets_short_words(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    results = [result("det", d, verdict="unsupported") for d in REAL_DTYPES + COMPLEX_DTYPES]
    lines = shown(Sweep(framework="jax", results=results), capsys)
    assert "c128" in lines[0] and lines[2].count("unsup.") == 6


def test_the_progress_bar_counts_failures(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with terminal.progress(3) as advance:
        advance("[red]sin", [result(verdict="wrong"), result()])
    printed = capsys.readouterr()
    assert "1/3" in printed.err and "1 failing, at [red]sin" in printed.err
    assert not printed.out


def test_json_is_strict_and_keeps_text_as_it_is(sweep):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    data = json.loads(as_json(sweep), parse_constant=refuse)
    assert (data["format"], data["framework"], len(data["results"])) == (1, MARKUP, 8)
    assert data["results"][6]["findings"][0]["got"] == "nan"
    assert json.loads(as_json(replace(sweep, results=[])))["results"] == []


def test_junit_has_one_case_for_each_result(sweep):
    (suite,) = ElementTree.fromstring(as_junit(sweep).encode())
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["8", "1", "1", "3"]
    assert len({(case.get("classname"), case.get("name")) for case in suite.iter("testcase")}) == 8
    failure = suite.find("testcase/failure")
    assert failure.get("message").startswith("wrong: sign")
    assert "gradoracle.compare('sinh'" in failure.text
    assert suite.find("testcase/error").get("message") == f"error: {SPELLED_OUT}"
    assert suite.find("testcase/skipped[@type='known']").get("message").startswith("known: why")
