"""`Report`: the result of a comparison, with its verdict and a finding for each failure."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

from gradoracle._core.case import Part


class Verdict(StrEnum):
    """The outcome of a check, which equals its text.

    From best to worst: "pass", "unsupported", "inconclusive", "imprecise", "wrong" and "error".
    """

    PASS = "pass"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"
    IMPRECISE = "imprecise"
    WRONG = "wrong"
    ERROR = "error"


FAILURES = (Verdict.IMPRECISE, Verdict.WRONG, Verdict.ERROR)
NO_POWER = "each gradient is 0 or has a range of valid values, and any other would have been seen"
"""What a passing report says in place of its power, if it has none."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict, or `inconclusive` if there is none, since nothing was checked."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


class Cause(StrEnum):
    """What the errors of a failure look like. It equals its text, such as "missing-term"."""

    FORWARD = "forward"
    SIGN = "sign"
    SCALE = "scale"
    MISSING = "missing"
    SHAPE = "shape"
    NAN_AT_ZERO_COTANGENT = "nan-at-zero-cotangent"
    NON_FINITE = "non-finite"
    PRECISION = "precision"
    REGION = "region"
    LAYOUT = "layout"
    INVALID_SUBGRADIENT = "invalid-subgradient"
    MISSING_TERM = "missing-term"
    MISSING_SUM = "missing-sum"
    IGNORED_COTANGENT = "ignored-cotangent"
    TRANSPOSED = "transposed"
    SHIFTED = "shifted"
    SPECIAL_VALUE = "special-value"
    INPUT_RANGE = "input-range"
    FORMULA = "formula"
    GRAD_MODE = "grad-mode"
    FROZEN_INPUT = "frozen-input"
    UNUSED_OUTPUT = "unused-output"
    ALIASING = "aliasing"
    INTERLEAVING = "interleaving"
    ACCUMULATION = "accumulation"
    CHECKPOINT = "checkpoint"
    COTANGENT_SCALE = "cotangent-scale"
    MASKED_COTANGENT = "masked-cotangent"
    BATCHING = "batching"
    FORWARD_OVER_REVERSE = "forward-over-reverse"
    IN_PLACE = "in-place"
    NOT_REPEATABLE = "not-repeatable"
    UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class _PartResult:
    order: int
    mode: str
    kind: str
    """"value", "input" or "cotangent": what the array is a derivative with respect to."""
    wrt: int | None
    """The input's position, for kind "input"."""
    output: int | None
    """Which output, for values, cotangent gradients and forward mode."""
    verdict: Verdict
    name: str | None = None
    """The input's path, if the call had modules or pytrees. `wrt` then counts their arrays."""

    @property
    def _part(self) -> Part:
        return Part(self.order, self.mode, self.kind, self.wrt, self.output)

    def _title(self) -> str:
        title = self._part.describe()
        return title.replace(f"input {self.wrt}", self.name) if self.name else title


@dataclass(frozen=True, kw_only=True)
class Check(_PartResult):
    """The result for one output or gradient, whether or not it failed.

    It names its array with `order`, `mode`, `kind`, `wrt`, `output` and `name`, as a `Finding`
    does, and has its own `verdict`. Of its `size` elements, `checked` were checked.
    """

    size: int = 0
    checked: int = 0
    power: float | None = None
    """The smallest relative error, common to all elements, that would surely have been seen."""
    element_power: float | None = None
    """The same for an error in a single element, relative to the largest element."""
    _peak: float = field(default=0.0, compare=False, repr=False)
    """The largest error / σ, toward which a search steers."""


@dataclass(frozen=True, kw_only=True)
class Finding(_PartResult):
    """One output or gradient that failed, with its worst element.

    Attributes:
        order: 0 for an output's value, 1 for a gradient, and so on.
        mode: "reverse" or "forward".
        kind: "value", or what the array is a derivative for: "input" or "cotangent".
        wrt: The input's position, for the kind "input".
        output: Which output, for values, cotangents' gradients and forward mode.
        name: With modules or containers, the input's path, such as `input 0['w']` or
            `parameter fc.bias`. `wrt` then counts all their arrays in order.
        verdict: `wrong` or `imprecise`.
        cause: What the errors look like.
        detail: The cause in words.
        index: Where the worst element is.
        got: The kernel's result at `index`. For the cause "shape", its shape.
        expected: The reference at `index`, or on a kink the nearest valid answer. For the cause
            "shape", the right shape.
        allowed: The largest error that rounding could explain at `index`.
        failed: How many elements fail.
        size: How many elements the array has.
        where: Where the failing elements lie, in words.
        factor: For the cause "scale", got / expected.
        probe: The way of calling under which it failed, if the plain call passed.
        errors: (flat index, error, bound) for a sample of elements that includes the worst.
    """

    cause: Cause
    detail: str
    index: tuple[int, ...] | None = None
    got: Any = None
    expected: Any = None
    allowed: float | None = None
    failed: int = 0
    size: int = 0
    where: str = ""
    factor: float | None = None
    probe: str | None = None
    errors: tuple[tuple[int, float, float], ...] = field(default=(), repr=False)

    @classmethod
    def _wrong(cls, part: Part, cause: Cause, detail: str, **more: Any) -> "Finding":
        return cls(**part._asdict(), verdict=Verdict.WRONG, cause=cause, detail=detail, **more)

    @classmethod
    def _misshapen(cls, part: Part, got: Any, expected: Any, probe: str | None = None) -> "Finding":
        detail = f"got shape {got}, expected {expected}"
        return cls._wrong(part, Cause.SHAPE, detail, got=got, expected=expected, probe=probe)

    def __str__(self) -> str:
        under = f", under {self.probe}" if self.probe else ""
        lines = [
            f"{self._title()}{under}: {self.verdict}",
            f"  cause: {self.cause} ({self.detail})",
        ]
        if self.index is not None:
            digits = "" if abs(self.got - self.expected) <= 1e-6 * abs(self.expected) else ".9g"
            lines += [
                f"  worst element {list(self.index)}: got {self.got:{digits}}, "
                f"expected {self.expected:{digits}}, allowed ±{self.allowed:.2g}",
                f"  {self.failed:,} of {self.size:,} elements fail"
                + (self.where and f", {self.where}"),
            ]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of a check. It is true only if the verdict is `pass`. Print it to read it.

    It also records the call, in `op`, `framework`, `dtypes`, `shapes`, `params`, `order` and
    `seed`.

    Attributes:
        verdict: The worst verdict of any output or gradient.
        findings: A `Finding` for each array that failed, lowest order first.
        checks: A `Check` for every array.
        notes: Advice, such as what to change if too little could be checked.
        reproducer: Python that repeats the failing call. It is empty if there is none.
        device: Where the reference was computed.
    """

    verdict: Verdict
    op: str
    framework: str
    dtypes: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    order: int = 1
    seed: int = 0
    device: str = "cpu"
    findings: tuple[Finding, ...] = ()
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()
    reproducer: str = ""

    @property
    def ok(self) -> bool:
        """Whether the verdict is `pass`."""
        return self.verdict is Verdict.PASS

    @property
    def checked(self) -> int:
        """How many elements were checked, over all orders."""
        return sum(check.checked for check in self.checks)

    @property
    def unchecked(self) -> int:
        """How many elements had no reference, or a bound too wide to prove anything."""
        return sum(check.size - check.checked for check in self.checks)

    @property
    def power(self) -> float | None:
        """The relative error that would surely have been seen in any one gradient.

        It is None if every gradient is zero or on a kink.
        """
        powers = [c.power for c in self.checks if c.order and c.power is not None]
        return max(powers, default=None)

    @property
    def element_power(self) -> float | None:
        """The same for an error in one element, relative to the largest in its gradient."""
        powers = [c.element_power for c in self.checks if c.order and c.element_power is not None]
        return max(powers, default=None)

    def _with_parts(self, change: Callable[[Any], Any]) -> "Report":
        """The same report with `change` applied to every finding and check."""
        findings, checks = tuple(map(change, self.findings)), tuple(map(change, self.checks))
        return replace(self, findings=findings, checks=checks)

    def _with_names(self, names: Sequence[str]) -> "Report":
        """The same report, in which inputs go by these names instead of their positions."""
        by_position = {f"input {k}": name for k, name in enumerate(names)}

        def named(text: str) -> str:  # A kernel's own message may name any input.
            return re.sub(r"\binput \d+\b", lambda match: by_position.get(match[0], match[0]), text)

        findings = (replace(f, detail=named(f.detail), where=named(f.where)) for f in self.findings)
        report = replace(self, findings=tuple(findings), notes=tuple(map(named, self.notes)))
        return report._with_parts(
            lambda part: part if part.wrt is None else replace(part, name=names[part.wrt])
        )

    def _with_notes(self, *notes: str) -> "Report":
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data that strict JSON can hold: NaN and infinity become text."""
        totals = "ok", "checked", "unchecked", "power", "element_power"
        return _plain(self) | {name: _plain(getattr(self, name)) for name in totals}

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        lines = [self._headline(), *map(str, self.findings)]
        if self.checks:
            lines.append(self._coverage())
        lines += [f"note: {note}" for note in self.notes]
        if self.framework == "torch" and any("cotangent" in line for line in lines[1:]):
            lines.append("note: a cotangent is what PyTorch calls grad_output")
        if self.reproducer:
            lines += ["to reproduce:", *(f"  {line}" for line in self.reproducer.splitlines())]
        return printable("\n".join(lines))

    def _headline(self) -> str:
        arguments = [f"{dtype}{list(shape)}" for dtype, shape in zip(self.dtypes, self.shapes)]
        arguments += [f"{name}={value!r}" for name, value in self.params.items()]
        call = f"{self.op}({', '.join(arguments)})" if arguments else self.op
        return (
            f"{self.verdict}: {call} on {self.framework}, to order {self.order}, seed {self.seed}"
        )

    def _coverage(self) -> str:
        text = f"{self.checked:,} elements checked, {self.unchecked:,} unchecked"
        if self.device != "cpu":
            text += f"; the reference was computed on {self.device}"
        if not self.ok:
            return text
        if self.power is None:
            return f"{text}; {NO_POWER}"
        text += f"; a relative error of {amount(self.power)} in a whole gradient"
        if self.element_power:
            text += f", or of {amount(self.element_power)} in one element,"
        return text + " would have been seen"


class GradientError(AssertionError):
    """Raised by `gradcheck` and `assert_gradients`. The full result is in `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def printable(text: str) -> str:
    """Escape control characters, so that a name in a report cannot send commands to a terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def first_line(error: BaseException) -> str:
    """The first line of an exception's message. Frameworks often append a stack trace to it."""
    return str(error).strip().partition("\n")[0]


def amount(share: float) -> str:
    """A relative error, rounded up to two digits: as a percentage, unless it is tiny."""
    step = 10.0 ** (math.floor(math.log10(min(share, 1e99))) - 1)
    share = math.ceil(min(share, 1e99) / step) * step
    return f"{100 * share:g}%" if share >= 1e-4 else f"{share:.1e}".replace("e-0", "e-")


def _plain(value: Any) -> Any:
    if isinstance(value, Report | _PartResult):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.name[0] != "_"}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int) else str(value)
