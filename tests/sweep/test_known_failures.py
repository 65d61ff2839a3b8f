"""Known-failures files."""

import tomllib

import pytest

from gradoracle._sweep.known_failures import KnownFailures, read
from gradoracle._sweep.results import Sweep
from tests.sweep.harness import result

FILE = """\
# Ours.

[[failure]]
op = "arcsin"
dtypes = ["float16", "float32"]
orders = [2]
verdict = "wrong"
reason = "1"
right = 0.7698
"""
FOUND = [{"cause": "sign", "got": -1.0, "expected": 1.0}]


@pytest.fixture
def load(tmp_path):
    def load(data):
        path = tmp_path / "known.toml"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read(path)

    return load


def sweep(*cases, **more):
    results = [result(*case, findings=FOUND) for case in cases]
    return Sweep(framework="torch", results=results, **more)


def test_a_listed_failure_keeps_its_verdict_and_does_not_fail_the_run(load):
    applied = load(FILE).apply(sweep(("arcsin", "float32", 2, "wrong")))
    assert applied.status == 0
    assert applied.results[0].verdict == "wrong"
    assert applied.results[0].known == {"reason": "1", "right": "0.7698"}


@pytest.mark.parametrize(
    "case",
    [
        ("arccos", "float32", 2, "wrong"),
        ("arcsin", "float64", 2, "wrong"),
        ("arcsin", "float32", 1, "wrong"),
        ("arcsin", "float32", 2, "error"),
    ],
)
def test_any_other_or_worse_failure_fails_the_run(load, case):
    assert load(FILE).apply(sweep(case)).status == 1


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("", 0),
        ('sample = "Ragged"', 0),
        ('samples = ["scalar"]', 1),
        ('mode = "forward"', 1),
        ('verdict = "imprecise"', 1),
    ],
)
def test_an_absent_key_means_any(load, line, status):
    known = load(f'[[failure]]\nop = "sin"\n{line}')
    assert known.apply(sweep(("sin", "float32", 3, "wrong"))).status == status


def test_an_entry_is_stale_only_where_it_was_seen_to_pass(load):
    known, passing = load(FILE), ("arcsin", "float32", 2, "pass")
    applied = known.apply(sweep(passing, ("arcsin", "float16", 2, "wrong")))
    assert (applied.stale, applied.status) == (["arcsin at order 2 in float32"], 0)
    assert not known.apply(sweep(passing, ("arcsin", "float32", 2, "wrong"))).stale
    assert not known.apply(sweep(("arcsin", "float32", 1, "pass"))).stale
    assert not known.apply(sweep(("arcsin", "float32", 2, "unsupported"))).stale
    assert not known.apply(sweep(passing, stopped="interrupted")).stale


def test_rewriting_keeps_notes_adds_new_failures_and_drops_mended_ones(load):
    ran = sweep(("arcsin", "float32", 2, "pass"), ("abs", "float64", 1, "imprecise"))
    text = load(FILE).updated(ran).as_toml()
    new, old = tomllib.loads(text)["failure"]
    assert text.startswith("# Ours.\n")
    assert old == {**tomllib.loads(FILE)["failure"][0], "dtypes": ["float16"]}
    assert (new["op"], new["dtypes"], new["verdict"]) == ("abs", ["float64"], "imprecise")
    assert load(text).apply(ran).status == 0
    assert load(text).updated(ran).as_toml() == text
    emptied = load(FILE).updated(sweep(*(("arcsin", d, 2, "pass") for d in ("float16", "float32"))))
    assert load(emptied.as_toml()).entries == ()


def test_comments_move_with_their_entries(load):
    sin, cos = (f'# About {op}.\n[[failure]]\nop = "{op}"\n' for op in ("sin", "cos"))
    text = load(f"# Ours.\n\n{sin}\n{cos}").updated(sweep()).as_toml()
    assert text == f"# Ours.\n\n{cos}\n{sin}"


def test_a_narrow_sweep_does_not_remove_a_wide_entry(load):
    known = load('[[failure]]\nop = "sin"\nreason = "at order 3"')
    assert known.updated(sweep(("sin", "float32", 1, "pass"))).entries == known.entries


def test_a_failure_that_got_worse_keeps_its_notes(load):
    ran = sweep(("arcsin", "float32", 2, "error"))
    known = load(load(FILE).updated(ran).as_toml())
    assert known.apply(ran).status == 0
    assert known.entries[0].notes["reason"] == "1"


def test_any_note_survives_a_rewrite(load):
    known = load(
        '[[failure]]\nop = "sin"\nreason = """a "b"\n\\\\ ∂²\\u007f\\u001b 😀"""\n'
        "right = [[1e-170, -inf], {re = 1, 'i m' = 2}, true]"
    )
    assert load(known.as_toml()) == known


@pytest.mark.parametrize(
    "variant",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        FILE.upper(),
        FILE.replace("arcsin", "asin").replace("float16", "half").replace("float32", "torch.fp32"),
        FILE.replace("orders = [2]", "order = 2").replace("dtypes", "dtype"),
    ],
)
def test_other_spellings_read_the_same(load, variant):
    assert load(variant).entries == load(FILE).entries != KnownFailures().entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE.replace("dtypes", "dtpyes"), "entry 1: unknown key 'dtpyes'"),
        (FILE.replace("arcsin", "arcsn"), "did you mean 'arcsin'"),
        (FILE.replace("float16", "float15"), "unknown dtype 'float15'"),
        (FILE.replace("[2]", "[2.5]"), "an order is a whole number"),
        (FILE.replace("[2]", "[]"), "orders is empty"),
        (FILE.replace("wrong", "pass"), "unknown verdict 'pass'"),
        (FILE.replace('op = "arcsin"', ""), "needs one operator"),
        (FILE + "Order = 1", "orders is given twice"),
        (FILE.replace("[[failure]]", "[failure]"), r"starts with \[\[failure\]\]"),
        ("failure = [1]", "must be a table"),
        (FILE[:-14], "not valid TOML"),
        (b"\x80\x81", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, text, message):
    with pytest.raises(ValueError, match=f"known.toml.*{message}"):
        load(text)
