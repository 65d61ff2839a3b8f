"""`Candidate`: the code under test, from which an adapter gets outputs and derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradoracle._candidate.probes import Observed, Probe, zeros
from gradoracle._candidate.uses import OFFSET_LAYOUTS, Use, Way, laid_out
from gradoracle._core import arrays
from gradoracle._core.arrays import Array, to_data
from gradoracle._core.case import Arrays, Case, Part
from gradoracle.adapters._training import MIXED, Outcome, Step, Usage
from gradoracle.adapters.base import Adapter, Data, Job


class Candidate:
    """Runs a candidate, or a framework's built-in operator, with any cotangents or tangents."""

    def __init__(
        self,
        adapter: Adapter,
        case: Case,
        candidate: Any = None,
        devices: Sequence[str | None] = (),
    ) -> None:
        self.adapter, self.case, self.built_in = adapter, case, candidate is None
        self.bits = "bits" in adapter.usages
        if adapter.device or not devices:
            devices = [None] * len(case.inputs)
        self.job = Job(
            case.op if candidate is None else candidate,
            [
                to_data(x, None, devices[i], self.bits, case.strides_of(i))
                for i, x in enumerate(case.inputs)
            ],
            {**case.defaults, **case.params} if candidate is None else case.params,
            case.wrt,
            conjugate=case.conjugate,
            shared=(arrays.SMALL, case.device) if case.device else None,
        )
        self.outputs: list[tuple[str, str | None]] = []
        """The dtype and the device of each floating output."""
        self.integers: list[Array] = []
        """The integer and boolean outputs."""
        self.written: Sequence[tuple[str, int]] = ()
        """What the plain call changed, as in `Outcome.written`."""

    def values(self, uses: Sequence[Use] = ()) -> list[Array]:
        """Run the forward pass. Call this first, since cotangents take the outputs' dtypes."""
        (outcome,) = self.adapter.train(self._job(uses), Usage(watched=self.case.integers > 0))
        floating = [y for y in outcome.values if y.floating]
        if not uses:
            self.outputs = [(y.dtype, y.device) for y in floating]
            self.integers = [self._own(y) for y in outcome.values if not y.floating]
        return list(map(self._own, floating))

    def reverse(self, cotangents: Sequence[Arrays], uses: Sequence[Use] = ()) -> Observed:
        """Compute the gradients of order `len(cotangents)`."""
        return self.run(Probe("", tuple(cotangents), uses=tuple(uses)))[0]

    def run(self, probe: Probe, watched: bool = False) -> list[Observed]:
        """Run a probe's highest order from a fresh start. Each batch member gets a result."""
        if len(probe.cotangents) > 1:
            return [self._higher(probe)]
        earlier = []
        if probe.has(Way.SHARED):
            earlier.append(Probe("", self.case.cotangents[:1]))
        if probe.has(Way.ACCUMULATED):
            earlier.append(Probe("", (zeros(probe.cotangents[0], self.case.device),)))
        return self.together([*earlier, probe], watched)[len(earlier) :]

    def together(self, probes: Sequence[Probe], watched: bool = False) -> list[Observed]:
        """Run probes of order 1 in one request. The last one's uses decide the forward pass."""
        last = probes[-1]
        job, aliased = self._job(last.uses), last.has(Way.ALIASED)
        shifted = [u for u in last.uses if u.way is Way.INPUTS and u.how in OFFSET_LAYOUTS]
        usage = Usage(
            list(map(self._step, probes)),
            aliased.positions if aliased and not aliased.how else (),
            [i for use in shifted for i in use.positions],
            bool(last.has(Way.CHECKPOINTED)),
            watched and not self.built_in,
        )
        outcomes = self.adapter.train(job._replace(conjugate=self.adapter.conjugate), usage)
        if watched:
            self.written = outcomes[0].written
        return [self._observed(job, outcome) for outcome in outcomes]

    def forward(self, tangents: Sequence[Arrays]) -> Observed:
        """Compute the forward-mode derivatives of order `len(tangents)`."""
        vectors, order, observed = list(map(self._like_inputs, tangents)), len(tangents), {}
        for i in self.job.wrt:
            results = self.adapter.evaluate(self.job._replace(vectors=vectors, forward=i))
            parts = [Part(order, "forward", "input", i, k) for k in range(len(self.outputs))]
            observed.update(self._by_part(parts, results))
        return observed

    def _job(self, uses: Sequence[Use]) -> Job:
        inputs, wrt = list(self.job.inputs), self.job.wrt
        for use in uses:
            if use.way is Way.FROZEN:
                wrt = use.positions
            for i in use.positions if use.way in (Way.INPUTS, Way.ALIASED) else ():
                same = use.way is Way.ALIASED
                inputs[i] = inputs[use.positions[0]] if same else laid_out(inputs[i], use.how)
        return self.job._replace(inputs=inputs, wrt=wrt) if uses else self.job

    def _vectors(self, probe: Probe) -> list[list[Data]]:
        pairs = zip(probe.cotangents[0], self.outputs)
        first = [to_data(v, *like, self.bits) for v, like in pairs]
        vectors = [first, *map(self._like_inputs, probe.cotangents[1:])]
        if layout := probe.has(Way.COTANGENTS):
            return [[laid_out(v, layout.how) for v in entry] for entry in vectors]
        return vectors

    def _step(self, probe: Probe) -> Step:
        (vectors,), used, scale = self._vectors(probe), probe.has(Way.UNUSED), probe.has(Way.SCALED)
        vectors, shared = list(map(self._converted, vectors)), probe.has(Way.SHARED)
        return Step(
            [None if used and k not in used.positions else v for k, v in enumerate(vectors)],
            scale=2.0 ** int(scale.how) if scale else 1.0,
            values=probe.zeroed is None and not used and not (shared and self.built_in),
            offset=any(u.way is Way.COTANGENTS and u.how in OFFSET_LAYOUTS for u in probe.uses),
            fresh=not shared,
            interleaved=bool(probe.has(Way.INTERLEAVED)),
            accumulated=bool(probe.has(Way.ACCUMULATED)),
            batched=bool(probe.has(Way.BATCHED)),
        )

    def _higher(self, probe: Probe) -> Observed:
        order, mixed = len(probe.cotangents), bool(probe.has(Way.MIXED))
        job = self._job(probe.uses)._replace(
            vectors=self._vectors(probe), forward=MIXED if mixed else None
        )
        parts = [Part(order, "reverse", "input", wrt=i) for i in job.wrt]
        heads = range(0 if mixed else len(self.outputs))
        parts += [Part(order, "reverse", "cotangent", output=k) for k in heads]
        return self._by_part(parts, self.adapter.evaluate(job))

    def _observed(self, job: Job, outcome: Outcome) -> Observed:
        parts = [Part(1, "reverse", "input", wrt=i) for i in job.wrt]
        observed = self._by_part(parts, [g and self._converted(g) for g in outcome.gradients])
        for k, y in enumerate(outcome.values[: len(self.outputs)]):
            observed[Part(0, "reverse", "value", output=k)] = self._own(y)
        return observed

    def _converted(self, data: Data) -> Data:
        """Convert between the case's convention for complex gradients and the adapter's."""
        same = self.case.conjugate == self.adapter.conjugate or "complex" not in data.dtype
        return data if same else data._replace(values=np.asarray(data.values.conj()))

    def _like_inputs(self, entry: Arrays) -> list[Data]:
        inputs = [self.job.inputs[i] for i in self.job.wrt]
        return [to_data(v, x.dtype, x.device, self.bits) for v, x in zip(entry, inputs)]

    def _by_part(self, parts: list[Part], results: Sequence[Data | None]) -> Observed:
        if len(results) != len(parts):
            raise RuntimeError(f"the adapter returned {len(results)} arrays for {len(parts)} parts")
        trained = parts[0][:2] == (1, "reverse")
        return {p: None if y is None else self._own(y, trained) for p, y in zip(parts, results)}

    def _own(self, result: Data, trained: bool = True) -> Array:
        """Copy a result, which the kernel may overwrite, unless a native `train` already has."""
        if self.case.device and not isinstance(result.values, np.ndarray | np.generic):
            return arrays.from_shared(result, self.case.device)
        copy = None if trained and self.bits else True
        return np.array(arrays.numbers(result), order="C", copy=copy)
