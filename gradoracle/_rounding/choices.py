"""`BranchChoice`: one way to decide all the branches that a tie or rounding leaves open."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np

from gradoracle._graph.types import Array, Namespace


@dataclass
class BranchChoice:
    """The decisions of one run, among several that sample the valid answers."""

    index: int
    """The number of the sample. 0 and 1 are the two extremes, and later ones are random."""
    max_tie: int
    """The largest tie in which the random samples can be trusted to let every member win."""
    enumerated: list[Hashable] = field(default_factory=list)
    """Branches that the bits of `index` decide, so that every combination occurs."""
    xp: Namespace = np
    _drawn: dict[Hashable, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.index)

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> Array:
        """Return draws from (−1, 1). The same key always gives the same draws."""
        if key not in self._drawn and self.xp is np:
            self._drawn[key] = self._random.uniform(-1, 1, shape)
        elif key not in self._drawn:
            seed = jax.random.key(self._random.integers(2**31))
            self._drawn[key] = jax.random.uniform(seed, shape, np.float32, -1, 1)
        return self._drawn[key]

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> Array | float:
        """Return ±1 for each element. The same key always gives the same signs."""
        if key in self.enumerated:
            return -1.0 if self.index >> self.enumerated.index(key) & 1 else 1.0
        if self.index < 2:
            return -1.0 if self.index else 1.0
        return self.xp.where(self.uniform(key, shape) < 0, -1.0, 1.0)
