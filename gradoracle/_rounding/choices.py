"""`BranchChoice`: one way to decide all the branches that a tie or rounding leaves open."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from gradoracle._core.bits import uniform
from gradoracle._graph.types import Array, Namespace


@dataclass
class BranchChoice:
    """The decisions of one run, among several that sample the valid answers."""

    index: int
    """The number of the sample. 0 and 1 are the two extremes. Later ones are random, and come in
    pairs that decide every branch in opposite ways."""
    max_tie: int = 0
    """The largest tie in which the random samples can be trusted to let every member win."""
    balanced: bool = False
    """Whether samples 0 and 1 also take comparisons at random, as rounding does."""
    signs: Array | None = None
    """For an elementwise program, the side to take at each branch, in the order they are met."""
    xp: Namespace = np
    _met: dict[Hashable, int] = field(default_factory=dict)

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> Array:
        """Return draws from (−1, 1). The same key always gives the same draws."""
        seed = np.uint32(zlib.crc32(repr((key, self.index // 2)).encode()))
        draws = uniform(self.xp, shape, seed)
        return -draws if self.index % 2 else draws

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> Array | float:
        """Return ±1 for each element. The same key always gives the same signs."""
        if self.signs is not None:
            return self.signs[self._met.setdefault(key, len(self._met))]
        if self.index < 2 and not self.balanced:
            return -1.0 if self.index else 1.0
        return self.xp.sign(self.uniform(key, shape))
