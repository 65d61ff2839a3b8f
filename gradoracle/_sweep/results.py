"""The results of a sweep: one for each input, order and mode. This needs no JAX."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradoracle._core.report import FAILURES, Check, Finding, Report, Verdict, worst


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """The outcome for one input, order and mode. Order 1 includes the forward value."""

    op: str
    dtype: str
    order: int
    mode: str
    sample: str
    seed: int
    verdict: Verdict
    checked: int = 0
    unchecked: int = 0
    power: float | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    """Each `Finding` as plain data, with its `str` under "text"."""
    notes: list[str] = field(default_factory=list)
    reproducer: str = ""
    """Python that shows the failure, if the inputs are few enough to print."""
    command: str = ""
    """A command line that shows the failure."""
    known: dict[str, str] | None = None
    """For a failure that a known-failures file lists, the notes of its entry."""

    @property
    def failed(self) -> bool:
        """Whether this is a failure, known or not."""
        return self.verdict in FAILURES

    @property
    def outcome(self) -> str:
        """The verdict, or "known" for a listed failure."""
        return str(self.verdict) if self.known is None else "known"

    @property
    def derivative(self) -> str:
        """The order and, unless it is the usual one, the mode."""
        return f"order {self.order}" + (" forward" if self.mode == "forward" else "")

    def diagnosis(self) -> str:
        """The findings and notes, as text."""
        lines = [finding["text"] for finding in self.findings]
        lines += self.notes if self.verdict is Verdict.ERROR else [f"note: {n}" for n in self.notes]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The results of a whole sweep, from which every kind of report is made."""

    framework: str
    results: list[TaskResult]
    version: str | None = None
    """The framework's version."""
    stopped: str | None = None
    """Why the sweep ended early, if it did."""
    stale: list[str] = field(default_factory=list)
    """Known failures that no longer fail."""

    @property
    def title(self) -> str:
        return f"{self.framework} {self.version or ''}".strip()

    @property
    def counts(self) -> dict[str, int]:
        """How many cases had each outcome."""
        counted = Counter(result.outcome for result in self.results)
        return {name: counted[name] for name in (*map(str, Verdict), "known")}

    @property
    def checked_nothing(self) -> bool:
        """Whether every case was unsupported or inconclusive."""
        return not any(r.failed or r.verdict is Verdict.PASS for r in self.results)

    @property
    def status(self) -> int:
        """The exit status of the command."""
        if self.stopped or self.checked_nothing:
            return 2
        return int(any(r.failed and r.known is None for r in self.results))


def derivatives(order: int, mode: str) -> list[tuple[int, str]]:
    """The orders and modes that get a result each."""
    modes = ("reverse", "forward") if mode == "both" else (mode,)
    return [(k, each) for each in modes for k in range(1, order + 1)]


def belongs(part: Check | Finding, order: int, mode: str) -> bool:
    """Whether a check or a finding counts toward the result of this order and mode."""
    return (part.order, part.mode) == (order, mode) or (part.order, order) == (0, 1)


def split(report: Report, *, dtype: str, sample: str, mode: str = "reverse") -> list[TaskResult]:
    """Split a report into one result per order and mode, so that each has its own verdict."""
    plain, results = report.to_dict()["findings"], []
    for order, each in derivatives(report.order, mode):
        checks = [check for check in report.checks if belongs(check, order, each)]
        gradients = [check for check in checks if check.order]
        verdict, notes = worst(check.verdict for check in checks), list(report.notes)
        if not gradients and verdict not in FAILURES:
            # The forward pass is unsupported, or a lower order had the wrong shape.
            declined = any(c.verdict is Verdict.UNSUPPORTED and not c.order for c in report.checks)
            verdict = Verdict.UNSUPPORTED if declined else Verdict.INCONCLUSIVE
            notes += [] if declined else ["not reached: a lower order has the wrong shape"]
        results.append(
            TaskResult(
                op=report.op,
                dtype=dtype,
                order=order,
                mode=each,
                sample=sample,
                seed=report.seed,
                verdict=verdict,
                checked=sum(check.checked for check in gradients),
                unchecked=sum(check.size - check.checked for check in gradients),
                power=max((c.power for c in gradients if c.power is not None), default=None),
                findings=[
                    {**data, "text": str(finding)}
                    for finding, data in zip(report.findings, plain)
                    if belongs(finding, order, each)
                ],
                notes=_notes_for(order, notes),
            )
        )
    return results


def _notes_for(order: int, notes: Sequence[str]) -> list[str]:
    """Drop the notes about other orders, except one that says a lower order is unsupported."""

    def applies(note: str) -> bool:
        first, second, *_ = [*note.split(maxsplit=2), "", ""]
        if first != "order" or not second.isdecimal():
            return True
        return int(second) == order or (int(second) < order and "unsupported" in note)

    return list(filter(applies, notes))
