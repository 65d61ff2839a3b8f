"""The known-failures file, a TOML list of failures that should not fail `gradoracle check`."""

import itertools
import json
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradoracle._catalogue import lookup
from gradoracle._core.formats import parse_dtype
from gradoracle._core.report import FAILURES, Verdict, worst
from gradoracle._sweep.results import Sweep, TaskResult
from gradoracle._sweep.tasks import OPINFO

_HEADER = (
    "# Failures that `gradoracle check --known` excuses. `reason` and `right` are yours to add."
)
_NOTES = ("reason", "right", "example")
_KEYS = ("op", "dtypes", "orders", "modes", "samples", "verdict", *_NOTES)


@dataclass(frozen=True)
class Entry:
    """One `[[failure]]` table: some failures of one operator. An empty tuple matches any value."""

    op: str
    dtypes: tuple[str, ...] = ()
    orders: tuple[int, ...] = ()
    modes: tuple[str, ...] = ()
    samples: tuple[str, ...] = ()
    verdict: Verdict | None = None
    """The worst verdict that the entry excuses."""
    notes: dict[str, Any] = field(default_factory=dict)
    comment: tuple[str, ...] = ()
    """The lines of comment right above the entry."""

    def covers(self, result: TaskResult) -> bool:
        """Whether the entry is about this case."""
        return (
            result.op == self.op
            and result.dtype in (self.dtypes or [result.dtype])
            and result.order in (self.orders or [result.order])
            and result.mode in (self.modes or [result.mode])
            and (not self.samples or result.sample.lower() in map(str.lower, self.samples))
        )

    def excuses(self, result: TaskResult) -> bool:
        """Whether the result is a failure that is no worse than the listed one."""
        mild = not self.verdict or worst([result.verdict, self.verdict]) is self.verdict
        return result.failed and mild and self.covers(result)

    def fixed_dtypes(self, results: Iterable[TaskResult]) -> list[str]:
        """The dtypes in which every order and mode that the entry lists now passes."""
        covered = list(filter(self.covers, results))
        failing = {r.dtype for r in covered if r.failed}
        if failing and not self.dtypes:
            return []
        passed = {(r.dtype, r.order, r.mode) for r in covered if r.verdict is Verdict.PASS}
        seen = {(r.order, r.mode) for r in covered}
        orders, modes = self.orders or {k for k, _ in seen}, self.modes or {m for _, m in seen}
        return [
            dtype
            for dtype in dict.fromkeys(r.dtype for r in covered)
            if dtype not in failing and passed >= set(itertools.product([dtype], orders, modes))
        ]

    def as_toml(self) -> str:
        values = {key: getattr(self, key) for key in _KEYS if key not in _NOTES}
        values = {key: value for key, value in values.items() if value} | self.notes
        lines = [f"{key} = {_toml(value)}" for key, value in values.items()]
        return "\n".join([*self.comment, "[[failure]]", *lines])


@dataclass(frozen=True)
class KnownFailures:
    entries: tuple[Entry, ...] = ()
    header: str = _HEADER
    """The comment at the top."""

    def apply(self, sweep: Sweep) -> Sweep:
        """The sweep with its listed failures marked, and the entries that no longer fail."""

        def mark(result: TaskResult) -> TaskResult:
            entry = next((entry for entry in self.entries if entry.excuses(result)), None)
            if entry is None:
                return result
            return replace(result, known={key: str(v) for key, v in entry.notes.items()})

        stale = []
        for entry in () if sweep.stopped else self.entries:
            if dtypes := entry.fixed_dtypes(sweep.results):
                orders = f" at order {', '.join(map(str, entry.orders))}" if entry.orders else ""
                stale.append(f"{entry.op}{orders} in {', '.join(dtypes)}")
        return replace(sweep, results=list(map(mark, sweep.results)), stale=stale)

    def updated(self, sweep: Sweep) -> "KnownFailures":
        """A copy that adds the sweep's new failures, and drops those that now pass."""
        kept = []
        for entry in self.entries:
            # An entry for any dtype or order may be about cases that this sweep did not run.
            if entry.dtypes and entry.orders and not sweep.stopped:
                fixed = entry.fixed_dtypes(sweep.results)
                entry = replace(entry, dtypes=tuple(d for d in entry.dtypes if d not in fixed))
                if not entry.dtypes:
                    continue
            kept.append(entry)
        new: dict[tuple[str, int, str, Verdict], list[TaskResult]] = {}
        for r in sweep.results:
            if r.failed and not any(entry.excuses(r) for entry in kept):
                new.setdefault((r.op, r.order, r.mode, r.verdict), []).append(r)
        for (op, order, mode, verdict), results in new.items():
            dtypes = tuple(dict.fromkeys(r.dtype for r in results))
            notes = {"example": _example(results[-1])}
            kept.append(Entry(op, dtypes, (order,), (mode,), (), verdict, notes))
        return replace(self, entries=tuple(sorted(kept, key=lambda entry: entry.op)))

    def as_toml(self) -> str:
        return "\n\n".join([self.header, *(entry.as_toml() for entry in self.entries)]) + "\n"


def _example(result: TaskResult) -> str:
    where = f"{result.dtype}, sample {result.sample}, seed {result.seed}"
    if not result.findings:
        return f"{where}: {result.notes[0].splitlines()[0]}"
    found = result.findings[0]
    return f"{where}: {found['cause']}; got {found['got']}, expected {found['expected']}"


def _toml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_toml(key)} = {_toml(v)}' for key, v in value.items())}}}"
    if isinstance(value, int | float):
        return str(value).lower()
    # TOML's strings are JSON's, except that DEL must be escaped.
    return json.dumps(str(value), ensure_ascii=False).replace("\x7f", "\\u007f")


def read(path: Path) -> KnownFailures:
    """Read a file, whatever its byte order mark, line ends and letter case."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        tables = []
        for key, value in tomllib.loads(text).items():
            if key.lower().removesuffix("s") != "failure" or not isinstance(value, list):
                raise ValueError(f"unexpected {key!r}; each entry starts with [[failure]]")
            tables += value
        entries = tuple(_entry(number, table) for number, table in enumerate(tables, 1))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return _with_comments(entries, text)


def _with_comments(entries: tuple[Entry, ...], text: str) -> KnownFailures:
    """Recover the comments at the top and above each entry, which the TOML parser drops."""
    lines = [line.strip() for line in text.split("\n")]
    top = list(itertools.takewhile(lambda line: line[:1] in ("", "#"), lines))
    starts = [k for k, line in enumerate(lines) if line.lower().startswith("[[failure")]
    if len(starts) == len(entries):
        commented = []
        for entry, start in zip(entries, starts):
            above = list(itertools.takewhile(lambda line: line[:1] == "#", lines[:start][::-1]))
            if len(above) < start:  # A comment that starts on the first line is the file's.
                entry, top = replace(entry, comment=tuple(above[::-1])), top[: start - len(above)]
            commented.append(entry)
        entries = tuple(commented)
    return KnownFailures(entries, "\n".join(top).strip() or _HEADER)


def _entry(number: int, table: Any) -> Entry:
    def several(key: str, read: Callable[[Any], Any]) -> tuple[Any, ...]:
        value = values.get(key, [])
        if key in values and value == []:
            raise ValueError(f"{key} is empty; leave it out to mean any")
        return tuple(map(read, value if isinstance(value, list) else [value]))

    try:
        values = _normalise_keys(table)
        if not isinstance(values.get("op"), str):
            raise ValueError('it needs one operator, as in op = "sin"')
        return Entry(
            op=values["op"] if values["op"].startswith(OPINFO) else lookup(values["op"]).name,
            dtypes=several("dtypes", lambda dtype: parse_dtype(dtype).name),
            orders=several("orders", _order),
            modes=several("modes", lambda mode: _choice("mode", mode, ("reverse", "forward"))),
            samples=several("samples", lambda sample: str(sample).strip()),
            verdict=max(several("verdict", _verdict), key=FAILURES.index, default=None),
            notes={key: values[key] for key in _NOTES if key in values},
        )
    except ValueError as error:
        raise ValueError(f"entry {number}: {error}") from None


def _normalise_keys(table: Any) -> dict[str, Any]:
    """Give keys their usual spelling. An unknown key is refused: ignoring it would match more."""
    if not isinstance(table, dict):
        raise ValueError("it must be a table that starts with [[failure]]")
    values = {}
    for key, value in table.items():
        name = next((k for k in _KEYS if key.lower() in (k, k.removesuffix("s"))), None)
        if name is None:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(_KEYS)}")
        if name in values:
            raise ValueError(f"{name} is given twice")
        values[name] = value
    return values


def _order(value: Any) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError(f"an order is a whole number from 1, not {value!r}")
    return int(value)


def _verdict(value: Any) -> Verdict:
    return Verdict(_choice("verdict", value, FAILURES))


def _choice(what: str, value: Any, choices: tuple[str, ...]) -> str:
    if (name := str(value).strip().lower()) not in choices:
        raise ValueError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
    return name
