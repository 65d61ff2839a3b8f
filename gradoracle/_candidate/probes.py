"""Probes: more runs of a candidate, with other cotangents or called in other ways.

They find faults that a plain call misses, such as a division by the cotangent. `plan` chooses them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradoracle._candidate.uses import Use, Way
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array
from gradoracle._core.case import Arrays, Part

Observed = dict[Part, "Array | None"]
"""The candidate's result for some parts. None is an absent gradient, which is judged as zero."""

ZERO, BROADCAST = "a zero cotangent", "a broadcast cotangent"
VARIED = "cotangents that are not all alike"


@dataclass(frozen=True, eq=False)
class Probe:
    """Cotangents for one more run in reverse mode, and how to call the candidate."""

    name: str
    """What the cotangents are. Empty for the case's own."""
    cotangents: tuple[Arrays, ...]
    first: int = 1
    """The lowest order to run. Lower ones would repeat the main run."""
    zeroed: int | None = None
    """The index in `cotangents` of the tuple that is all zeros, if there is one."""
    own_targets: bool = False
    """Whether its targets are `Answers.broadcast` rather than `Answers.main`."""
    uses: tuple[Use, ...] = ()

    @property
    def title(self) -> str:
        """Describe the probe for a report."""
        return ", ".join(filter(None, [self.name, *map(str, self.uses)])) or str(Use(Way.REPEATED))

    def has(self, way: Way) -> Use | None:
        """Return the first use of this kind, if there is one."""
        for use in self.uses:
            if use.way is way:
                return use
        return None

    def using(self, *uses: Use) -> "Probe":
        """The same probe with more uses."""
        fields = self.name, self.cotangents, self.first, self.zeroed, self.own_targets
        return Probe(*fields, self.uses + uses)

    def without(self, way: Way) -> "Probe":
        """The same probe without one kind of use."""
        return replace(self, uses=tuple(use for use in self.uses if use.way is not way))

    def zeroes(self, part: Part) -> bool:
        """Whether a part must be 0. The gradient for a cotangent does not depend on that one."""
        free = part.kind == "value" or (part.kind == "cotangent" and self.zeroed == 0)
        return self.zeroed is not None and not free


def zeros(entry: Arrays, device: str | None = None) -> Arrays:
    """Zeros in place of some cotangents."""
    return tuple(_filled(v, 0, device) for v in entry)


def dense(cotangents: Sequence[Arrays], device: str | None) -> list[Arrays]:
    """Return the cotangents in contiguous memory."""

    def contiguous(v: Array) -> Array:
        if arrays.is_jax(v) or (device and v.size and arrays.distinct(v).size == 1):
            return v if arrays.is_jax(v) else _filled(v, bits.first(v), device)
        return v.copy(order="C")

    return [tuple(map(contiguous, entry)) for entry in cotangents]


def _filled(like: Array, value: complex, device: str | None) -> Array:
    device = arrays.device_of(like) or (device if like.size > arrays.SMALL else None)
    return arrays.full(like.shape, value, like.dtype, device)
