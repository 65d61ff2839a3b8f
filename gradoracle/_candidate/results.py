"""What a candidate gave: each array that is to be judged, and what was seen on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradoracle._candidate.probes import Observed, Probe
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array, Shape
from gradoracle._core.case import Case, Part
from gradoracle._core.report import Finding


class Slack(NamedTuple):
    """What a probe may cost a correct kernel: its σ becomes `factor` · σ + `absolute`."""

    factor: float = 1.0
    absolute: float = 0.0


@dataclass(eq=False)
class Result:
    """One array that the candidate gave. None is an absent gradient, which is judged as zero."""

    part: Part
    got: Array | None
    probe: Probe | None = None
    """None for the plain call."""
    run: Observed = field(default_factory=dict)
    """All arrays of the same call, for judging tied gradients together."""
    slack: Slack = field(default_factory=Slack)
    targets: Callable[[Target], Target] | None = None
    """If the candidate's other calls say what to expect, makes that of the plain call's target."""

    @property
    def is_second_set(self) -> bool:
        return self.probe is not None and self.probe.is_second_set(self.part)


@dataclass(eq=False)
class Results:
    """All that a candidate gave for a case."""

    case: Case
    shapes: Sequence[Shape]
    """Those of the definition's floating outputs."""
    framework: str
    narrowings: Callable[[], list[tuple[str, str]]]
    """Gives the narrower arithmetic that the framework's settings allow. See `Adapter`."""
    arrays: list[Result] = field(default_factory=list)
    """In the order of the calls. A probe's result is left out if it repeats one or is rightly 0."""
    main: Observed = field(default_factory=dict)
    """The results of the plain call."""
    faults: list[Finding] = field(default_factory=list)
    """The failures that take no reference to see."""
    declined: list[Part] = field(default_factory=list)
    """The parts that the framework does not support."""
    notes: list[str] = field(default_factory=list)

    def shape(self, part: Part) -> Shape:
        """The shape that a part should have."""
        if part.output is None:
            return self.case.inputs[part.wrt or 0].shape
        return self.shapes[part.output]

    def decline(self, parts: list[Part], reason: str) -> None:
        """Record that some parts could not be checked."""
        self.declined += parts
        self.notes.append(reason)

    def add(self, result: Result) -> bool:
        """Record an array, and return whether it has the right shape."""
        part, got, probe = result.part, result.got, result.probe
        if probe is None:
            self.main[part] = got
        if got is None or got.shape == (wanted := self.shape(part)):
            self.arrays.append(result)
            return True
        title = probe.title if probe else None
        self.faults.append(Finding._misshapen(part, got.shape, wanted, title))
        return False
