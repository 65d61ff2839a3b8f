"""What is known of each module once its calls have been judged."""

from dataclasses import dataclass, field, replace
from typing import Any

from gradoracle._core.report import FAILURES, Report, worst

OUTSIDE = "(outside)"
"""The path under which `watch` reports the loss and other code that belongs to no module."""


class Unchecked(ValueError):
    """A call cannot be judged. The message gives the reason."""


@dataclass
class ModuleResult:
    """The outcome for one module, over all its calls."""

    path: str
    kind: str
    """The name of the module's class."""
    report: Report | None = None
    reason: str = ""
    """Why some call went unchecked."""
    position: int | None = None
    """The module's depth in the model: how many calls ended before its first call did."""
    error: float | None = None
    """The largest relative error of a gradient, in the 2-norm."""
    picture: list[list[float]] = field(default_factory=list)
    """For the first finding, the largest error / bound in each block of rows and columns."""
    stored: Any = None
    """The case and the definition of the call that failed."""

    callers: tuple[str, ...] | None = None
    """For a JAX rule, the paths of those that use it, outermost first. A module's path tells."""

    @property
    def parent(self) -> str | None:
        """The path that it stands under in the tree, which need not have a result."""
        if self.callers is not None:
            return self.callers[-1] if self.callers else None
        return None if self.path in ("", OUTSIDE) else self.path.rpartition(".")[0]

    def is_below(self, path: str) -> bool:
        """Whether it is inside another module or rule."""
        if self.callers is not None:
            return path in self.callers
        return self.path.startswith(f"{path}.") if path else self.parent is not None

    @property
    def failed(self) -> bool:
        return self.report is not None and self.report.verdict in FAILURES

    @property
    def outcome(self) -> str:
        """A verdict, "unchecked", or "" for a module that computed no gradient of its own."""
        if self.reason and not self.failed:
            return "unchecked"
        return "" if self.report is None else self.report.verdict.value

    def add(self, new: Report) -> None:
        """Join a call's report with the earlier ones. The first failure describes them all."""
        old = self.report
        if old is not None:
            new = replace(
                old if self.failed or new.ok else new,
                verdict=worst([old.verdict, new.verdict]),
                findings=old.findings + new.findings,
                checks=old.checks + new.checks,
                notes=tuple(dict.fromkeys(old.notes + new.notes)),
            )
        self.report = new
