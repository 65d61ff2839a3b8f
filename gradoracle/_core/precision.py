"""`Precision`: the arithmetic that a caller declares for a kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.formats import (
    FLOAT8_DTYPES,
    REAL_DTYPES,
    TF32,
    Format,
    canonical_name,
    format_of,
)

_CHOICES = {name: format_of(np.dtype(name)) for name in REAL_DTYPES + FLOAT8_DTYPES}
_CHOICES[TF32.name] = TF32


class Precision(NamedTuple):
    """A format for each kind of step. None leaves a kind to the arrays' dtypes."""

    compute: Format | None = None
    """The format of every step, except that sums run in float32 or better."""
    matmul: Format | None = None
    """The format to which the operands of matrix products and convolutions are rounded."""
    accumulate: Format | None = None
    """The format of running sums."""
    split: Format | None = None
    """The format in which a matrix product adds up the few parts of a long sum, as in split-K."""

    @property
    def entries(self) -> dict[str, str]:
        """The name of each format that is declared."""
        return {kind: format.name for kind, format in zip(self._fields, self) if format}

    @property
    def argument(self) -> str | dict[str, str] | None:
        """What a caller passes as `precision`."""
        return self.entries if any(self[1:]) else self.entries.get("compute")

    @property
    def name(self) -> str | None:
        """The text for `--precision` and for fixtures, such as "tf32" or "matmul=tf32"."""
        if isinstance(argument := self.argument, dict):
            return ",".join(f"{kind}={name}" for kind, name in argument.items())
        return argument

    def over(self, other: "Precision") -> "Precision":
        """Fill the kinds that this leaves open from another."""
        return Precision(*(mine or theirs for mine, theirs in zip(self, other)))


def parse_precision(given: Any) -> Precision:
    """Read the `precision` argument: None, one format, a mapping, or a mapping's text."""
    if given is None:
        return Precision()
    if isinstance(given, str) and "=" in given:
        pairs = [entry.partition("=")[::2] for entry in given.replace(" ", "").split(",")]
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"precision names a key twice: {given!r}")
        given = dict(pairs)
    formats = {}
    for kind, spelling in (given if isinstance(given, Mapping) else {"compute": given}).items():
        if kind not in Precision._fields:
            raise ValueError(
                f"precision has the keys compute, matmul, accumulate and split, not {kind!r}"
            )
        if (name := canonical_name(spelling)) not in _CHOICES:
            raise ValueError(f"unknown precision {spelling!r}; choose from {', '.join(_CHOICES)}")
        formats[kind] = _CHOICES[name]
    return Precision(**formats)
