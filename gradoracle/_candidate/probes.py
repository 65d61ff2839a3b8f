"""Probes: more runs of a candidate, with other cotangents or called in other ways.

They find faults that a plain call misses, such as a division by the cotangent. `plan` chooses them.
"""

from dataclasses import dataclass, replace

from gradoracle._candidate.uses import Use, Way
from gradoracle._core import arrays
from gradoracle._core.arrays import Array
from gradoracle._core.case import Arrays, Part

Observed = dict[Part, "Array | None"]
"""The candidate's result for some parts. None is an absent gradient, which is judged as zero."""

ZERO, CONSTANT = "a zero cotangent", "a constant cotangent"
VARIED, JOINT = "cotangents that are not all alike", "tangents for all inputs at once"


@dataclass(frozen=True, eq=False)
class Probe:
    """Cotangents for one more run, and how to call the candidate."""

    cotangents: tuple[Arrays, ...]
    """One entry for each order. In forward mode these are the tangents."""
    name: str = ""
    """What the cotangents are. Empty for the case's own."""
    zeroed: int | None = None
    """The index in `cotangents` of the tuple that is all zeros, if there is one."""
    uses: tuple[Use, ...] = ()

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, *map(str, self.uses)])) or str(Use(Way.REPEATED))

    @property
    def mode(self) -> str:
        return "forward" if self.name == JOINT else "reverse"

    @property
    def scale(self) -> float:
        """The factor of the last cotangents."""
        use = self.has(Way.SCALED)
        return 2.0 ** int(use.how) if use else 1.0

    def is_second_set(self, part: Part) -> bool:
        """Whether a part's target is among `Answers.broadcast` rather than `Answers.main`."""
        return self.name in (CONSTANT, VARIED) and part.order > 0

    def has(self, way: Way) -> Use | None:
        """Return the first use of this kind, if there is one."""
        return next((use for use in self.uses if use.way is way), None)

    def using(self, *uses: Use) -> "Probe":
        return replace(self, uses=self.uses + uses)

    def apart(self) -> list["Probe"]:
        """The probe's own cotangents with no use, if it has some, and then with each use alone."""
        singles = [replace(self, uses=(use,)) for use in self.uses]
        return [replace(self, uses=()), *singles] if self.name else singles

    def without(self, way: Way) -> "Probe":
        return replace(self, uses=tuple(use for use in self.uses if use.way is not way))

    def zeroes(self, part: Part) -> bool:
        """Whether a part must be 0. The gradient for a cotangent does not depend on that one."""
        free = part.kind == "value" or (part.kind == "cotangent" and self.zeroed == 0)
        return self.zeroed is not None and not free


def zeros(entry: Arrays, device: str | None = None) -> Arrays:
    """Zeros in place of some cotangents."""
    homes = [arrays.device_of(v) or (device if v.size > arrays.SMALL else None) for v in entry]
    return tuple(arrays.full(v.shape, 0, v.dtype, home) for v, home in zip(entry, homes))
