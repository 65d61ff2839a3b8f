"""Get outputs and derivatives from a framework's adapter, as NumPy arrays."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from gradoracle._candidate.probes import Observed
from gradoracle._core.arrays import to_data
from gradoracle._core.case import Arrays, Case, Part
from gradoracle.adapters.base import Adapter, Data, Job


class Observer:
    """Runs a candidate, or a framework's built-in operator, with any cotangents or tangents."""

    def __init__(
        self,
        adapter: Adapter,
        case: Case,
        candidate: Any = None,
        devices: Sequence[str | None] = (),
    ) -> None:
        self.adapter, self.strided = adapter, adapter.strided
        self.devices = list(devices) or [None] * len(case.inputs)
        if adapter.device:
            self.devices = [None] * len(case.inputs)
        self.job = Job(
            case.op if candidate is None else candidate,
            [to_data(x, device=device) for x, device in zip(case.inputs, self.devices)],
            {**case.defaults, **case.params} if candidate is None else case.params,
            case.wrt,
            conjugate=case.conjugate,
        )
        self.outputs: list[tuple[str, str | None]] = []
        """The dtype and the device of each floating output."""

    def values(self) -> list[np.ndarray]:
        """Run the forward pass. Call this first, since cotangents take the outputs' dtypes."""
        outputs = [y for y in self.adapter.evaluate(self.job) if y is not None]
        self.outputs = [(y.dtype, y.device) for y in outputs]
        return [np.asarray(y.values) for y in outputs]

    def reverse(self, cotangents: Sequence[Arrays], strided: bool = False) -> Observed:
        """Compute the gradients of order `len(cotangents)`, which `strided` lays out with gaps."""
        order, wrt = len(cotangents), self.job.wrt
        first = [to_data(v, *like) for v, like in zip(cotangents[0], self.outputs)]
        vectors = [first, *map(self._like_inputs, cotangents[1:])]
        if strided:
            vectors = [list(map(_with_gaps, entry)) for entry in vectors]
        results = self.adapter.evaluate(self.job._replace(vectors=vectors))
        parts = [Part(order, "reverse", "input", wrt=i) for i in wrt]
        parts += [Part(order, "reverse", "cotangent", output=k) for k in range(len(first))]
        return _by_part(parts if order > 1 else parts[: len(wrt)], results)

    def forward(self, tangents: Sequence[Arrays]) -> Observed:
        """Compute the forward-mode derivatives of order `len(tangents)`."""
        vectors, order, observed = list(map(self._like_inputs, tangents)), len(tangents), {}
        for i in self.job.wrt:
            results = self.adapter.evaluate(self.job._replace(vectors=vectors, forward=i))
            parts = [Part(order, "forward", "input", i, k) for k in range(len(self.outputs))]
            observed.update(_by_part(parts, results))
        return observed

    def _like_inputs(self, entry: Arrays) -> list[Data]:
        inputs = [self.job.inputs[i] for i in self.job.wrt]
        return [to_data(v, x.dtype, x.device) for v, x in zip(entry, inputs)]


def _with_gaps(v: Data) -> Data:
    """Lay the same values out column-major, with a gap after each element."""
    if v.values.size < 2:
        return v
    return v._replace(strides=tuple(accumulate(v.values.shape[:-1], mul, initial=2)))


def _by_part(parts: list[Part], results: list[Data | None]) -> Observed:
    if len(results) != len(parts):
        raise RuntimeError(f"the adapter returned {len(results)} arrays for {len(parts)} parts")
    return {part: None if y is None else np.asarray(y.values) for part, y in zip(parts, results)}
