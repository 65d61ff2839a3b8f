"""`gradoracle ops` and `gradoracle check`, from the outside."""

import json
import socket
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from gradoracle._catalogue import catalogue
from gradoracle.cli import main
from tests.sweep.harness import Site
from tests.sweep.planted import MARKUP


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    return lambda line: CliRunner().invoke(main, line.split())


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gradoracle", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded and not loaded & {"numpy", "jax", "rich", "scipy"}
    assert "check" in done.stdout


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_listed_command_loads(invoke, name):
    assert invoke(f"{name} --help").exit_code == 0


def test_ops_lists_the_catalogue(invoke):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    rows = json.loads(invoke("ops --json").stdout, parse_constant=refuse)
    assert [row["name"] for row in rows] == sorted(catalogue())
    assert "asin" in next(row for row in rows if row["name"] == "arcsin")["aliases"]
    assert "\nsoftmax(x, axis=-1)" in invoke("ops").stdout


def test_check_passes_sound_operators(invoke, tmp_path):
    done = invoke("check JAX --ops Sin,asin --ops sin --dtypes fp32 --seed 7 --seeds 2 --json a")
    assert done.exit_code == 0, done.output
    data = json.loads((tmp_path / "a").read_text())
    assert data["format"] == 1
    assert {
        (r["op"], r["dtype"], r["order"], r["seed"], r["verdict"]) for r in data["results"]
    } == {(op, "float32", 1, seed, "pass") for op in ("sin", "arcsin") for seed in (7, 8)}
    assert f"{len(data['results'])} pass, 0 unsupported, 0 inconclusive" in done.stdout


@pytest.mark.slow
def test_check_runs_a_framework_in_another_interpreter(invoke, tmp_path):
    pytest.importorskip("torch")
    line = f"check torch --ops power --dtypes f64 --order 2 --python {sys.executable} --json a"
    assert invoke(line).exit_code == 1  # The mixed derivative at y = 0 is 1/x, and it gives 0.
    failures = [r for r in json.loads((tmp_path / "a").read_text())["results"] if r["findings"]]
    assert {r["order"] for r in failures} == {2}
    code = next(r["reproducer"] for r in failures if r["reproducer"])
    assert f"gradoracle.adapter('torch', python={sys.executable!r})" in code
    reports = []
    exec(code, {"print": reports.append})
    assert reports[0].verdict == "wrong"


@pytest.mark.slow
def test_failures_are_reported_everywhere_and_can_be_listed_as_known(tmp_path):
    site, options = Site(tmp_path), "--ops sinh,negative,sin --dtypes float32,float16"
    status, printed, data = site.check(f"{options} --write-known k --junit x --html h")
    assert status == 1
    assert "cause: sign" in printed and "gradoracle.compare('sinh'" in printed
    assert "6 pass, 9 unsupported" in printed
    assert any(MARKUP in note for r in data["results"] for note in r["notes"])
    assert "[bold]</script>" in printed and "\x1b" not in printed
    assert ElementTree.parse(tmp_path / "x").getroot().get("failures") == "3"
    assert "<img" not in (tmp_path / "h").read_text()

    file = tmp_path / "k"
    file.write_text(
        file.read_text()
        + 'reason = "a flipped sign"\n'
        + '[[failure]]\nop = "sin"\ndtypes = "float32"\norders = 1\n'
    )
    status, printed, _ = site.check(f"{options} --known k --write-known k")
    assert status == 0
    assert "4 known" in printed and "no longer fails: sin at order 1 in float32" in printed
    entries = tomllib.loads(file.read_text())["failure"]
    assert [(e["op"], e.get("reason")) for e in entries] == [
        ("negative", None),
        ("sinh", "a flipped sign"),
    ]


def test_checking_nothing_is_no_success(tmp_path):
    status, printed, _ = Site(tmp_path).check("--ops tan --dtypes float32")
    assert status == 2
    assert "No case was checked" in printed and "planted has no operator for tan" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torhc --ops sin", "did you mean 'torch'?"),
        ("jax --ops sin --python nowhere", "nowhere"),
        ("jax --ops sin --device cuda:99", "cuda:99"),
        ("jax --ops arcsn", "did you mean 'arcsin'"),
        ("jax --ops ,", "the list is empty"),
        ("jax --dtypes int8", "unknown dtype 'int8'"),
        ("jax --order 0", "order must be a whole number from 1"),
        ("jax --order two", "not a valid integer"),
        ("jax --mode up", "'reverse', 'forward', 'both'"),
        ("jax --seed -1", "seed must be a whole number from 0"),
        ("jax --seeds 0", "--seeds"),
        ("jax --jobs 0", "--jobs"),
        ("jax --timeout nan", "seconds above 0"),
        ("jax --jobs 2 --scheduler x", "leave it out with --scheduler"),
        ("jax --known absent.toml", "cannot read absent.toml"),
        ("jax --json absent/a", "the folder 'absent' does not exist"),
        ("jax --html .", "is a folder"),
        ("jax --json a --junit ./a", "two options name the file"),
        ("jax --json a --known a", "two options name the file"),
    ],
)
def test_bad_input_gets_a_short_error(invoke, tmp_path, line, message):
    done = invoke(f"check {line}")
    assert done.exit_code == 2
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_scheduler_that_does_not_answer_gets_a_short_error(invoke):
    pytest.importorskip("distributed")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        done = invoke(f"check jax --ops sin --scheduler {address} --timeout 1")
    assert done.exit_code == 2 and f"no Dask scheduler answers at {address!r}" in done.stderr


def test_write_known_does_not_overwrite_another_kind_of_file(invoke, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project]\n")
    done = invoke("check jax --write-known pyproject.toml")
    assert done.exit_code == 2 and "unexpected 'project'" in done.stderr
    assert (tmp_path / "pyproject.toml").read_text() == "[project]\n"
