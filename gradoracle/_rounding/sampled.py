"""`SampledInterpreter`: measure σ from several runs of a program, each rounded differently.

This is Monte Carlo arithmetic (D. Stott Parker, 1997). A step's rule gives only the error that
the step itself adds. Each run draws such an error and computes on with it. How errors then grow,
cancel or add up needs no rule, because the runs show it.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from gradoracle._core import thresholds
from gradoracle._core.answers import TYPICAL_ERROR, run_groups
from gradoracle._core.formats import FLOAT16, has_format
from gradoracle._graph.evaluate import evaluate_stacked
from gradoracle._graph.lapack import aligned
from gradoracle._graph.program import Program, Step
from gradoracle._graph.types import Array
from gradoracle._rounding.arithmetic import Arithmetic, either
from gradoracle._rounding.boundary import smoothed
from gradoracle._rounding.branches import BRANCHES
from gradoracle._rounding.choices import BranchChoice
from gradoracle._rounding.corrections import ADDITIONS, is_correction
from gradoracle._rounding.estimate import is_normwise
from gradoracle._rounding.interpreter import (
    CONTROL,
    ELEMENTWISE,
    ErrorInterpreter,
    StepContext,
)
from gradoracle._rounding.small_terms import lost_in_product, lost_in_sum
from gradoracle._rounding.sums import PRODUCTS
from gradoracle._rounding.tracked import (
    Error,
    Tracked,
    is_inexact,
    known_error,
    magnitude,
    quadrature,
    scaled,
)

_REORDERINGS = ("copy", "neg", "reshape", "rev", "squeeze", "stop_gradient", "transpose")
"""Steps that neither copy nor combine elements, so that an error need not be drawn for them."""
_SEEDS = np.random.default_rng(0).integers(2**32, size=thresholds.MAX_RUNS, dtype=np.uint32) | 1


def _is_constant(x: Tracked) -> bool:
    """Whether an array is one real number that no floating-point input changes, as a count is."""
    return x.format is None and x.value.size == 1 and x.value.dtype.kind == "f"


def _is_total(step: Step, y: Tracked, operands: list[Tracked]) -> bool:
    """Whether a result is a sum over each row, or is computed from such sums alone."""
    others = (x.is_total and x.value.size == y.value.size for x in operands if x.active)
    return y.active and (step.name == "reduce_sum" or all(others))


def _is_shared(x: Tracked, arithmetic: Arithmetic) -> bool:
    """Whether an array is one real number, made of constants and cotangents alone."""
    is_fixed = x.format is None or (x.derivative and not x.active)
    return (
        is_fixed and x.value.size == 1 and x.value.dtype.kind == "f" and not arithmetic.is_float64
    )


@dataclass
class SampledInterpreter(ErrorInterpreter):
    """Runs a program exactly and `count` more times with rounding errors, all in step.

    A step's own error stays in `Tracked.sigma` until another step reads the array. Then it is
    drawn into `Tracked.runs`. The last step's error is therefore known, and not estimated.
    """

    count: int = thresholds.MAX_RUNS
    flip: bool = False
    """Whether the runs take open branches both ways. Otherwise all follow the exact run."""

    @property
    def seeds(self) -> Array:
        """One odd number for each run."""
        return _SEEDS[: self.count]

    @cached_property
    def _gain(self) -> float:
        """How large an error is drawn, for a σ of 1."""
        # An error of float64's own size would be lost in the very addition that applies it.
        return thresholds.FLOAT64_GAIN if self.arithmetic.is_float64 else TYPICAL_ERROR

    @cached_property
    def _plain(self) -> ErrorInterpreter:
        return ErrorInterpreter(self.arithmetic, self.xp, track_error=False, dtype=self.dtype)

    @cached_property
    def _choices(self) -> list[BranchChoice]:
        most = max(self.count // 8, 2)
        return [BranchChoice(k, most, balanced=True, xp=self.xp) for k in range(self.count)]

    def step(
        self, step: Step, operands: list[Tracked], program: Program, path: Hashable
    ) -> list[Tracked]:
        if step.name in CONTROL:
            return super().step(step, operands, program, path)
        if self._is_branch(step, operands):
            return self._branch(step, operands, program, path)
        if step.name not in _REORDERINGS or step.outputs not in program.last_readers:
            for slot, x in zip(step.inputs or [0] * len(operands), operands):
                self._draw(x, slot)
        if step.name == "div" and _is_constant(operands[1]):
            operands = [operands[0], self._with_rounded_reciprocal(operands[1])]
        results = super().step(step, operands, program, path)
        noisy = step.name != "exact" and any(x.runs is not None for x in operands)
        noisy &= not (is_normwise(step.name) and any(is_inexact(x.value) for x in operands))
        noisy &= self.flip or any(is_inexact(y.value) for y in results)
        stacks = self._repeat(step, operands, program) if noisy else [None] * len(results)
        for y, runs in zip(results, stacks):
            y.value, y.runs = self.held(y.value), None if runs is None else self.held(runs)
            if y.zero is not None and runs is not None:
                y.runs = self.xp.where(y.zero, 0.0, y.runs)
            y.is_total = not y.derivative and _is_total(step, y, operands)
            if y.sigma is not None and y.value.dtype.kind == "f" and not self.arithmetic.is_float64:
                self._add_repeated_rounding(step, y, operands)
            if step.name in ("dot_general", "reduce_sum") and (y.active or y.derivative):
                self._lose_small_terms(step, y, operands)
            is_free = y.active and y.derivative and not self.arithmetic.strict
            if is_free and is_correction(step, operands[0].value.size, program):
                y.sigma = self.sigma_of(y)
        return results

    def _add_repeated_rounding(self, step: Step, y: Tracked, operands: list[Tracked]) -> None:
        """Add those errors of an eager kernel that do not average out."""
        xp, slot = self.xp, ~step.outputs[0]
        if step.name in ADDITIONS and y.active:
            # The steps of an ODE add nearly the same term each time, or one so small that it is
            # lost. So the mean of the runs is really rounded. Adding 0 is exact.
            y.sigma = reduce(xp.minimum, (abs(x.value) for x in operands), y.sigma)
            mean = y.value if y.runs is None else self._total(y.runs) * (1 / self.count)
            error = self._rounded(mean, y) - mean
            y.runs = self._runs_of(y) + xp.where(xp.isfinite(error), error, 0.0)
        if step.name == "stored":  # The rows of a wide logsumexp all round to the same number.
            saved = self._rounded(y.value + operands[1].value, y)
            y.runs, y.sigma = self._runs_of(y) + self._errors(y, saved, slot), None
        elif y.is_total and step.name in ELEMENTWISE:  # So do those of a wide norm.
            y.runs = self._runs_of(y) + self._errors(y, self._rounded(y.value, y), slot) / 2

    def _rounded(self, value: Array, like: Tracked) -> Array:
        """Keep only the digits of an array's working format, by Veltkamp's splitting."""
        unit = self.arithmetic.working(like.format).unit
        large = value * self.held(self.xp.asarray(1 + 2 * unit / np.finfo(self.dtype).eps))
        return large - (large - value)

    def _total(self, runs: Array) -> Array:
        # XLA reduces a short axis slowly.
        return runs.sum(0) if self.xp is np else reduce(self.xp.add, runs)

    def _lose_small_terms(self, step: Step, y: Tracked, operands: list[Tracked]) -> None:
        """Take from the runs what a long sum or a long matrix product may drop."""
        if self.arithmetic.is_float64 or not is_inexact(y.value):
            return
        unit = self.arithmetic.accumulator(self.arithmetic.working(y.format)).unit
        values, lost = [x.value.astype(y.value.dtype, copy=False) for x in operands], None
        if step.name == "reduce_sum" and not y.derivative:
            lost = lost_in_sum(self.xp, step, y.value, values[0], unit)
        elif step.name == "dot_general" and self.dtype is not np.float32:  # Unless in 16 bits.
            lost = lost_in_product(self.xp, step, values[0], values[1], unit)
        if lost is not None:
            # The order of the additions decides how much is lost, so the runs must not agree on it.
            shares = np.resize([0.5, 1.5], self.count).reshape(-1, *[1] * y.value.ndim)
            y.runs = self._runs_of(y) - self.held(lost * shares.astype(self.dtype))

    def _runs_of(self, x: Tracked) -> Array:
        return (
            self.xp.broadcast_to(x.value, (self.count, *x.value.shape))
            if x.runs is None
            else x.runs
        )

    def _with_rounded_reciprocal(self, x: Tracked) -> Tracked:
        """A constant divisor. A kernel may round 1/n instead, which is often the larger error."""
        if x.dyadic or self.arithmetic.is_float64:
            return x
        xp, size = self.xp, abs(x.value)
        own = xp.max(abs(self._runs_of(x) - x.value)) / size
        error = xp.fmax(own, self._known_error(1 / size, 0.0) * size)
        return replace(x, runs=self._moved(x.value, x.value * (1 - error)))

    def _moved(self, value: Array, moved: Array) -> Array:
        """The runs of one number that rounding has moved. A second group moves the other way."""
        xp, groups = self.xp, run_groups(self.count)
        # By the same factor, so that a tiny epsilon keeps its sign.
        opposite = xp.where(moved == value, value, value * (value / moved))
        return xp.repeat(xp.stack([moved, opposite][:groups]), self.count // groups, 0)

    def _known_error(self, value: Array, before: Array | float) -> Array:
        unit = self.arithmetic.working().unit
        error = known_error(self.xp, value, before, unit)
        return self.held(self.xp.where(self.xp.isfinite(error), error, 0.0))

    def _shared_error(self, x: Tracked) -> Array:
        """The largest error of a factor that all elements share, such as a loss's cotangent / n.

        In 16 bits the error of its rounding is computed, since a slope shows it in full.
        """
        xp, unit = self.xp, self.arithmetic.working().unit
        before = xp.max(abs(self._runs_of(x) - x.value))
        unrounded = before + xp.maximum(x.sigma - unit * abs(x.value), 0.0)
        # PyTorch's mse_loss rounds 2 / n, and never its product with the cotangent.
        known = xp.maximum(self._known_error(x.value, unrounded), before)
        error = either(unit >= FLOAT16.unit, known, before + x.sigma)
        return self.held(xp.where(xp.isinf(x.value), 0.0, error))

    def mark(self, key: Hashable, near: Array, margin: Array) -> None:
        super().mark(key, near, margin)
        self.near_misses = self.near_misses + near.sum() * self.xp.any(margin > 0)

    def sampled(self, x: Tracked) -> Tracked:
        self._draw(x, 0)
        return x

    def sigma_of(self, x: Tracked) -> Error:
        if x.runs is None or not is_inexact(x.value):
            return x.sigma
        return quadrature(self.xp, x.sigma, self._spread(x.runs, x.value))

    def responses(
        self, ctx: StepContext, operands: list[Tracked], exact: list[Array]
    ) -> list[Error]:
        # These errors are drawn at their true size, since a routine may be far from linear in them.
        disturbed = [Tracked(x.value, scaled(1 / self._gain, x.sigma)) for x in operands]
        for slot, (x, given) in enumerate(zip(disturbed, operands), ctx.step.outputs[0]):
            if x.sigma is not None:  # By position, since a routine mixes equal elements unequally.
                places = self.xp.arange(1.0, x.value.size + 1, dtype=self.dtype)
                errors = self._errors(x, places.reshape(x.value.shape), slot)
                x.runs = x.value + (errors + (self._runs_of(given) - x.value) / self._gain)
        stacks = self._repeat(ctx.step, disturbed, ctx.program)
        stacks = aligned(self.xp, ctx.step.name, stacks, exact)
        return [
            self._spread(runs, y) * self._gain if is_inexact(y) else None
            for runs, y in zip(stacks, exact)
        ]

    def _spread(self, runs: Array, value: Array) -> Array:
        """The mean distance of the runs from the exact value, as a σ. Squares could underflow."""
        xp = self.xp
        spread = self._total(xp.abs(runs - value)) * (1 / (self.count * self._gain))
        return xp.where(xp.isinf(value), 0.0, spread)

    def _draw(self, x: Tracked, slot: int) -> None:
        """Move an array's σ into its runs, once, so that all its readers see the same errors."""
        if x.sigma is None:
            return
        xp = self.xp
        if _is_shared(x, self.arithmetic):
            # All runs of a group get this error, so that it moves their mean and not their spread.
            # It has the factor's sign, so that those of several factors add up.
            error = xp.sign(x.value) * self._shared_error(x)
            x.runs, x.sigma = self._moved(x.value, x.value + error), None
            return
        error = self._errors(x, x.value, slot)
        error += x.value if x.runs is None else x.runs
        x.runs, x.sigma = error, None

    def _errors(self, x: Tracked, key: Array, slot: int) -> Array:
        """For each run, errors of the size of σ, which are alike where the keys are equal."""
        xp = self.xp
        size = xp.where(xp.isinf(x.value), 0.0, self.held(xp.asarray(x.sigma)) * (self._gain / 1.5))
        if x.value.dtype.kind != "c":
            return self._noise(key, slot) * size
        real, imag = key.real + math.pi * key.imag, key.imag - math.e * key.real
        return (self._noise(real, slot) + 1j * self._noise(imag, ~slot)) * (size / 2**0.5)

    def _noise(self, value: Array, slot: int) -> Array:
        """For each run and element, a number from ±[1, 2) that depends on the element's bits.

        Equal values thus err alike, as they really do, and no random array has to be stored.
        """
        xp = self.xp
        bits = xp.asarray(value).view(f"uint{8 * value.dtype.itemsize}")
        if bits.dtype == np.uint64:
            # Digits that the kernel lacks are left out, since they differ between machines.
            bits = (bits + (bits >> 32) if self._gain > 1 else bits >> 24).astype(np.uint32)
        bits = (bits + np.uint32(slot * 0x9E3779B9 % 2**32)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 15)) * self.seeds.reshape(-1, *[1] * bits.ndim)
        bits &= np.uint32(0x807FFFFF)  # Keep a float32's sign and fraction,
        bits |= np.uint32(0x3F800000)  # and give it the exponent of 1.
        noise = bits.view(np.float32)
        # Without a mean of its own, it leaves that of the runs on the path of `_round`.
        return (
            noise if self.provisional else noise - self._total(noise) * np.float32(1 / self.count)
        )

    def _repeat(self, step: Step, operands: list[Tracked], program: Program) -> list[Array]:
        """Compute a step in every run."""
        xp, stacked = self.xp, [x.runs is not None for x in operands]
        values = [x.value if x.runs is None else x.runs for x in operands]
        if step.name in ELEMENTWISE:
            rank = max(np.ndim(x.value) for x in operands)
            padded = [
                Tracked(xp.expand_dims(v, tuple(range(1, 2 + rank - v.ndim))) if flag else v)
                for v, flag in zip(values, stacked)
            ]
            shape = (self.count, *np.broadcast_shapes(*(np.shape(x.value) for x in operands)))
            return [
                y.value if y.value.shape == shape else xp.broadcast_to(y.value, shape)
                for y in self._plain.step(step, padded, program, ())
            ]
        if step.name in PRODUCTS:
            dtype = np.result_type(*(v.dtype for v in values))
            values = [v.astype(dtype, copy=False) for v in values]
            if self.track_zeros:  # An infinity that counts has made the exact result infinite.
                values = [xp.where(xp.isfinite(x.value), v, 0.0) for x, v in zip(operands, values)]
        return evaluate_stacked(xp, step, values, stacked)

    def _is_branch(self, step: Step, operands: list[Tracked]) -> bool:
        to_integer = step.name == "convert_element_type" and not has_format(
            np.dtype(step.params["new_dtype"])
        )
        return (step.name in BRANCHES or to_integer) and any(is_inexact(x.value) for x in operands)

    def _branch(
        self, step: Step, operands: list[Tracked], program: Program, path: Hashable
    ) -> list[Tracked]:
        """Apply the rule of a branch, which takes its operands' σ."""
        xp, measured, jumps = self.xp, {}, {}  # By identity, since x > x is no open branch.
        follows_runs = self.flip and step.name in ELEMENTWISE
        for x in operands:
            rest = x
            if follows_runs and x.runs is not None and is_inexact(x.value):
                # A run that has crossed a jump, as of floor, must branch on the number it got.
                jumps[id(x)] = xp.nan_to_num(xp.round(x.runs - x.value), posinf=0.0, neginf=0.0)
                rest = replace(x, runs=x.runs - jumps[id(x)])
            sigma = self.sigma_of(rest)
            if x.runs is not None and self.count < thresholds.MAX_RUNS and is_inexact(x.value):
                floor = smoothed(xp, xp.asarray(sigma), magnitude(x.value), xp.isfinite(x.value))
                sigma = xp.fmax(sigma, floor)
            measured[id(x)] = replace(x, sigma=sigma, runs=None)

        def in_run(k: int) -> list[Tracked]:
            own = dict(measured)
            for key, jump in jumps.items():
                own[key] = replace(own[key], value=own[key].value + jump[k])
            return [own[id(x)] for x in operands]

        results = super().step(step, [measured[id(x)] for x in operands], program, path)
        if self.flip:
            chosen = [
                ErrorInterpreter(
                    self.arithmetic,
                    xp,
                    track_zeros=self.track_zeros,
                    branch_choice=choice,
                    dtype=self.dtype,
                ).step(step, in_run(k), program, path)
                for k, choice in enumerate(self._choices)
            ]
            for y, *each in zip(results, *chosen):
                y.runs = self.held(
                    xp.stack([xp.broadcast_to(z.value, y.value.shape) for z in each])
                )
                y.zero = None if y.zero is None else y.zero & xp.all(y.runs == 0, 0)
        for y in results:
            y.value = self.held(y.value)
        return results
