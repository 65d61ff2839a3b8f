"""`Candidate`: the code under test, from which an adapter gets outputs and derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradoracle._candidate.probes import Observed, Probe, zeros
from gradoracle._candidate.uses import OFFSET_LAYOUTS, Use, Way, laid_out
from gradoracle._core import arrays
from gradoracle._core.arrays import Array, to_data
from gradoracle._core.case import Arrays, Case, Part
from gradoracle.adapters._jobs import JOINT, MIXED, MIXED_COTANGENT, Data, Job, Unsupported
from gradoracle.adapters._training import StepOutcome, TrainingStep, Usage
from gradoracle.adapters.base import Adapter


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
        self.bits = "bits" in adapter.served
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
        """What the last plain call changed, as in `StepOutcome.written`."""

    def values(self, uses: Sequence[Use] = ()) -> list[Array]:
        """Run the forward pass. Call this first, since cotangents take the outputs' dtypes."""
        (outcome,) = self.adapter.train(self._job(uses), Usage(watched=self.case.integers > 0))
        floating = [y for y in outcome.values if y.floating]
        if not self.outputs:
            self.outputs = [(y.dtype, y.device) for y in floating]
            self.integers = [self._own(y) for y in outcome.values if not y.floating]
        return list(map(self._own, floating))

    def reverse(self, cotangents: Sequence[Arrays], uses: Sequence[Use] = ()) -> Observed:
        """Compute the gradients of order `len(cotangents)`."""
        return self.run(Probe(tuple(cotangents), uses=tuple(uses)))

    def run(self, probe: Probe) -> Observed:
        """Run a probe from a fresh start, after the backward passes that its uses call for."""
        for use in probe.uses:
            if use.asked and use.way.name.lower() not in {*self.adapter.served, "cotangents"}:
                raise Unsupported(f"the {self.adapter.name} adapter cannot make such a call")
        if probe.mode == "forward" or probe.has(Way.MIXED):
            return self._pushed(probe)
        *lower, last = probe.cotangents
        earlier = []
        if probe.has(Way.SHARED) or probe.has(Way.HELD):
            earlier.append(Probe((*lower, self.case.cotangents[len(lower)])))
        if probe.has(Way.ACCUMULATED) or probe.has(Way.HELD):
            earlier.append(Probe((*lower, zeros(last, self.case.device))))
        return self.together([*earlier, probe])[-1]

    def together(self, probes: Sequence[Probe], *, watched: bool = False) -> list[Observed]:
        """Run several backward passes in one request. The last one decides the forward pass."""
        last = probes[-1]
        job, aliased = self._job(last.uses), last.has(Way.ALIASED)
        shifted = [u for u in last.uses if u.way is Way.INPUTS and u.how in OFFSET_LAYOUTS]
        usage = Usage(
            [self._step(probe, job) for probe in probes],
            aliased=aliased.positions if aliased and not aliased.how else (),
            offset=[i for use in shifted for i in use.positions],
            checkpointed=bool(last.has(Way.CHECKPOINTED)),
            watched=watched and not self.built_in,
            frozen_cotangents=bool(last.has(Way.FROZEN)),
        )
        *lower, _ = self._vectors(probes[0], job)
        outcomes = self.adapter.train(job._replace(vectors=lower), usage)
        if watched:
            self.written = outcomes[0].written
        return [self._observed(job, last, outcome) for outcome in outcomes]

    def forward(self, tangents: Sequence[Arrays]) -> Observed:
        """Compute the forward-mode derivatives of order `len(tangents)`."""
        job = self.job._replace(vectors=[self._like_inputs(v, self.job) for v in tangents])
        order, outputs, observed = len(tangents), range(len(self.outputs)), Observed()
        for i in job.wrt:
            parts = [Part(order, "forward", "input", i, k) for k in outputs]
            observed |= self._by_part(parts, self.adapter.evaluate(job._replace(forward=i)))
        return observed

    def _pushed(self, probe: Probe) -> Observed:
        """Run forward mode along all inputs at once, or over the backward pass."""
        job = self._job(probe.uses)._replace(batched=bool(probe.has(Way.BATCHED_FORWARD)))
        order, outputs = len(probe.cotangents), range(len(self.outputs))
        if probe.mode == "forward":
            job = job._replace(vectors=[self._like_inputs(probe.cotangents[0], job)], forward=JOINT)
            parts = [Part(1, "forward", "input", job.wrt[0], k) for k in outputs]
        else:
            # The gradient is linear in the cotangent, so its derivative along that is itself. And
            # a Hessian is symmetric, so its product with a tangent is the gradient of order 2.
            vectors, along = self._vectors(probe, job), MIXED if order > 1 else MIXED_COTANGENT
            job = job._replace(vectors=[vectors[0], vectors[-1]], forward=along)
            parts = [Part(order, "reverse", "input", i) for i in job.wrt]
        return self._by_part(parts, self.adapter.evaluate(job))

    def _job(self, uses: Sequence[Use]) -> Job:
        inputs, wrt = list(self.job.inputs), self.job.wrt
        for use in uses:
            if use.way is Way.FROZEN:
                wrt = use.positions
            for i in use.positions if use.way in (Way.INPUTS, Way.ALIASED) else ():
                same = use.way is Way.ALIASED
                inputs[i] = inputs[use.positions[0]] if same else laid_out(inputs[i], use.how)
        return self.job._replace(inputs=inputs, wrt=wrt)

    def _vectors(self, probe: Probe, job: Job) -> list[list[Data]]:
        pairs = zip(probe.cotangents[0], self.outputs)
        first = [to_data(v, *like, self.bits) for v, like in pairs]
        vectors = [first, *(self._like_inputs(entry, job) for entry in probe.cotangents[1:])]
        if (layout := probe.has(Way.COTANGENTS)) or probe.name:
            how = layout.how if layout else "contiguous"
            return [[laid_out(v, how) for v in entry] for entry in vectors]
        return vectors

    def _like_inputs(self, entry: Arrays, job: Job) -> list[Data]:
        given, inputs = dict(zip(self.case.wrt, entry)), job.inputs
        return [to_data(given[i], inputs[i].dtype, inputs[i].device, self.bits) for i in job.wrt]

    def _step(self, probe: Probe, job: Job) -> TrainingStep:
        vectors = self._vectors(probe, job)[-1]
        used = probe.has(Way.UNUSED) or probe.has(Way.UNDEFINED)
        shared, batched = probe.has(Way.SHARED), probe.has(Way.BATCHED)
        # A framework's own operators keep no state, and may take other formulas at a higher order.
        is_spared = self.built_in and (shared or len(probe.cotangents) > 1)
        is_masked = probe.has(Way.MASKED)
        return TrainingStep(
            [None if used and k not in used.positions else v for k, v in enumerate(vectors)],
            scale=probe.scale,
            values=probe.zeroed is None and not (used or batched or is_spared or is_masked),
            offset=any(u.way is Way.COTANGENTS and u.how in OFFSET_LAYOUTS for u in probe.uses),
            fresh=not shared,
            interleaved=bool(probe.has(Way.INTERLEAVED)),
            accumulated=bool(probe.has(Way.ACCUMULATED)),
            batched=bool(batched),
            as_gradcheck=bool(batched and batched.asked),
            held=bool(probe.has(Way.HELD)),
        )

    def _observed(self, job: Job, probe: Probe, outcome: StepOutcome) -> Observed:
        """Name a step's gradients, and its values, which are the results of the order below."""
        order, outputs = len(probe.cotangents), range(len(self.outputs))
        parts = [Part(order, "reverse", "input", i) for i in job.wrt]
        lower = [Part(0, "reverse", "value", output=k) for k in outputs]
        if order > 1:
            lower = [] if probe.name else [part._replace(order=order - 1) for part in parts]
            heads = () if probe.has(Way.FROZEN) else outputs
            parts += [Part(order, "reverse", "cotangent", output=k) for k in heads]
        is_copy = self.bits and "native" in self.adapter.served
        observed = self._by_part(parts, outcome.gradients, is_copy=is_copy)
        return observed | {p: self._own(y, is_copy=is_copy) for p, y in zip(lower, outcome.values)}

    def _by_part(
        self, parts: list[Part], results: Sequence[Data | None], *, is_copy: bool = False
    ) -> Observed:
        if len(results) != len(parts):
            raise RuntimeError(f"the adapter returned {len(results)} arrays for {len(parts)} parts")
        return {p: y and self._own(y, is_copy=is_copy) for p, y in zip(parts, results)}

    def _own(self, result: Data, *, is_copy: bool = False) -> Array:
        """Copy a result, which the kernel may overwrite, unless the adapter already has."""
        if self.case.device and not isinstance(result.values, np.ndarray | np.generic):
            return arrays.from_shared(result, self.case.device)
        return np.array(arrays.numbers(result), order="C", copy=None if is_copy else True)
