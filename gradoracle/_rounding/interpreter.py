"""`ErrorInterpreter`: run a program one step at a time, with an error rule for each primitive."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np

from gradoracle._core.formats import BFLOAT16, FLOAT16, Format
from gradoracle._graph.evaluate import evaluate
from gradoracle._graph.host import PRIMITIVES
from gradoracle._graph.program import Program, Step
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.arithmetic import Arithmetic
from gradoracle._rounding.choices import BranchChoice
from gradoracle._rounding.tracked import Error, Tracked, is_inexact, magnitude, quadrature, total

Rule = Callable[..., Tracked | list[Tracked]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
ELEMENTWISE = {"and", "is_finite", "not", "or", "xor"}
"""The primitives known to be elementwise. A primitive that is not listed is assumed not to be."""
OTHER = "*"
"""The key in `RULES` of the fallback, for primitives without a rule of their own."""


CONTROL: dict[str, Callable[..., list[Tracked]]] = {}
"""Rules that make their results whole: those of loops, and of a program's inputs and outputs."""
_STEPWISE = ("ceil", "floor", "round")


def rule(*names: str, elementwise: bool = False) -> Callable[[R], R]:
    """Register a function `(ctx, *operands)` as the error rule of the named primitives."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if elementwise else ())
        return function

    return register


@dataclass
class ErrorInterpreter:
    """Runs a program once, and records the open branches that it meets (see `branches.py`)."""

    arithmetic: Arithmetic
    xp: Namespace = np
    """NumPy, or jax.numpy when the run is being compiled for a device."""
    track_error: bool = True
    """Whether σ is carried. Without it only values are computed."""
    track_zeros: bool = False
    """Whether `Tracked.zero` is computed, and infinite values count as exact."""
    branch_choice: BranchChoice | None = None
    margins: dict[Hashable, Any] = field(default_factory=dict)
    """How far rounding can move each branch's operand. A run without σ reuses these."""
    branches: dict[Hashable, Any] = field(default_factory=dict)
    """For each branch, where a kernel may take it the other way."""
    tie_sizes: list[Any] = field(default_factory=list)
    """For each maximum or sort, the size of its largest tie."""
    near_misses: Any = 0
    """How many branches are open through rounding. Only the sampled interpreter counts them."""
    dtype: type = np.float64
    """What real values are held in. float32 is exact enough for a 16-bit kernel, and faster."""
    depth: int = 0
    """The length of the longest chain of steps, if a kernel may rearrange it."""
    provisional: bool = False
    """Whether a failure would be checked again with more care, so that σ may be estimated."""

    def run(
        self, program: Program, inputs: Sequence[Tracked], path: Hashable = ()
    ) -> list[Tracked]:
        """Return the program's outputs. `path` tells the iterations of a loop apart."""
        numbers = {slot: self.constant(value) for slot, value in program.constants.items()}
        numbers.update(zip(program.inputs, inputs, strict=True))
        for step, dead in zip(program.steps, program.last_uses):
            operands = [numbers[slot] for slot in step.inputs]
            numbers.update(zip(step.outputs, self.step(step, operands, program, path), strict=True))
            for slot in dead:
                del numbers[slot]
        return [numbers[slot] for slot in program.outputs]

    def step(
        self, step: Step, operands: list[Tracked], program: Program, path: Hashable
    ) -> list[Tracked]:
        """Apply the rule of one step to its operands."""
        formats = [x.format for x in operands if x.format]
        usual = self.arithmetic.usual(formats)
        ctx = StepContext(self, step, usual, self.arithmetic.working(usual), program, path)
        if step.name in CONTROL:
            return CONTROL[step.name](ctx, *operands)
        floats = any(is_inexact(x.value) for x in operands)
        if floats or step.name == "convert_element_type":
            found = RULES.get(step.name, RULES[OTHER])(ctx, *operands)
            results = found if isinstance(found, list) else [found]
        else:
            results = [self.constant(y) for y in ctx.apply_all(*(x.value for x in operands))]
        # Rounding to an integer gives a value that small changes of the inputs leave as it is.
        active = step.name not in _STEPWISE and any(x.active for x in operands)
        derivative = any(x.derivative for x in operands)
        for result in results:
            result.active, result.derivative = active, derivative
            if formats and not result.format and is_inexact(result.value):
                result.format = usual
        return results

    def mark(self, key: Hashable, near: Array, margin: Array) -> None:
        """Record where a branch is open."""
        self.branches[key] = self.branches[key] | near if key in self.branches else near

    def fresh(self) -> Self:
        """Return an interpreter with the same settings, which has met no branch yet."""
        return replace(self, margins={}, branches={}, tie_sizes=[], near_misses=0)

    def openings(self) -> tuple[Any, Any]:
        """Count the open branches, and those among them that rounding has opened."""
        return sum((near.sum() for near in self.branches.values()), np.int64(0)), self.near_misses

    def add_openings(self, key: Hashable, count: Array, near_misses: Array) -> None:
        """Take over the `openings` of a compiled loop."""
        self.branches[key], self.near_misses = count, self.near_misses + near_misses

    def sampled(self, x: Tracked) -> Tracked:
        """Return `x` in the form that a loop carries."""
        return x

    def sigma_of(self, x: Tracked) -> Error:
        """Return the whole σ of an array."""
        return x.sigma

    def responses(
        self, ctx: "StepContext", operands: list[Tracked], exact: list[Array]
    ) -> list[Error]:
        """Return the σ that its operands' σ gives each result of a step without a rule."""
        raise NotImplementedError(f"{ctx.step.name} needs the sampled interpreter")

    def held(self, value: Array) -> Array:
        """Convert a floating-point array to the dtype that this interpreter computes in."""
        if value.dtype == self.dtype or not jnp.issubdtype(value.dtype, jnp.inexact):
            return value
        return value.astype(np.complex128 if value.dtype.kind == "c" else self.dtype, copy=False)

    def constant(self, value: Array) -> Tracked:
        """Wrap a constant of the definition, with the error of rounding it to a kernel's format."""
        if not isinstance(value, np.ndarray | np.generic):
            return self.converted(value) if is_inexact(value) else Tracked(value)
        value = np.asarray(self.held(np.asarray(value)))
        if not is_inexact(value):
            return Tracked(value)
        known = facts(value) if value.ndim else _facts_of_scalar(value.tobytes(), value.dtype)
        number = Tracked(value, zero=value == 0 if self.track_zeros else None, dyadic=known.dyadic)
        if self.track_error and not known.is_short:
            format = self.arithmetic.working()
            error = format.unit * known.size + self.xp.minimum(known.size, format.floor)
            rounded = (format.unit > known.unit) | (known.size < format.floor)
            if self.xp is not np or rounded.any():
                number.sigma = self.xp.where(rounded, error, 0.0)
        return number

    def converted(self, value: Array) -> Tracked:
        """Wrap integers that were cast to floating point. Only large ones are rounded."""
        error = magnitude(value) * self.arithmetic.working().unit
        sigma = self.xp.where(error > 1, error, 0.0) if self.track_error else None
        return Tracked(value, sigma, zero=value == 0 if self.track_zeros else None)


class Facts(NamedTuple):
    """What is known of a constant before any format is."""

    size: np.ndarray
    unit: np.ndarray
    """For each element, the largest unit roundoff of a format that has all its digits."""
    dyadic: bool
    is_short: bool
    """Whether every format in which kernels compute holds it exactly, as it does 0.5 or 3."""


def facts(value: np.ndarray) -> Facts:
    """Look at the digits of a floating-point constant."""
    finite = np.where(np.isfinite(value), value, 0)
    digits = (np.frexp(np.stack([finite.real, finite.imag]))[0] * 2.0**53).astype(np.int64)
    unit = np.min(np.where(digits == 0, 0.5, (digits & -digits) * 2.0**-53), 0)
    size, dyadic = abs(finite), value.dtype.kind == "f" and bool(np.all(unit == 0.5))
    is_short = (unit >= BFLOAT16.unit) & ((size == 0) | (size >= FLOAT16.floor))
    return Facts(size, unit, dyadic, bool(np.all(is_short)))


@lru_cache(maxsize=1024)
def _facts_of_scalar(bits: bytes, dtype: np.dtype) -> Facts:
    return facts(np.frombuffer(bits, dtype).reshape(()))


@dataclass(slots=True)
class StepContext:
    """What a rule gets besides its operands: the step, its format, and the interpreter."""

    interpreter: ErrorInterpreter
    step: Step
    usual: Format
    """The step's format if none is declared."""
    format: Format
    program: Program
    path: Hashable

    @property
    def xp(self) -> Namespace:
        return self.interpreter.xp

    @property
    def track_error(self) -> bool:
        return self.interpreter.track_error

    @property
    def track_zeros(self) -> bool:
        return self.interpreter.track_zeros

    @property
    def strict(self) -> bool:
        return self.interpreter.arithmetic.strict

    @property
    def branch_choice(self) -> BranchChoice | None:
        return self.interpreter.branch_choice

    @property
    def reads_only_inputs(self) -> bool:
        """Whether no operand of the step is computed."""
        loaded = [step.outputs[0] for step in self.program.steps if step.name == "load"]
        return set(self.step.inputs) <= {*loaded, *self.program.inputs}

    @property
    def accumulator(self) -> Format:
        """The format of the arithmetic inside library functions, and by default of sums."""
        return self.interpreter.arithmetic.accumulator(self.format)

    @property
    def sum_format(self) -> Format:
        """The format of the running sum of a reduction, a scatter or a product."""
        return self.interpreter.arithmetic.summing(self.format)

    def apply_all(self, *values: Array) -> list[Array]:
        """Evaluate the step on plain arrays, in float64 whatever dtype it was traced in."""
        if self.step.name in ELEMENTWISE and not (self.xp is np and self.step.name in PRIMITIVES):
            values = tuple(self.xp.broadcast_arrays(*values))  # JAX's primitives do not.
        return evaluate(self.xp, self.step, *values)

    def apply(self, *values: Array) -> Array:
        """`apply_all`, for a primitive with one result."""
        return self.apply_all(*values)[0]

    def rounded(
        self,
        value: Array,
        *errors: Error,
        unit: float | None = None,
        is_rounded: bool = True,
        zero: Array | None = None,
    ) -> Tracked:
        """Make a result whose σ combines `errors` with one rounding, of relative size `unit`.

        A result that is not rounded, such as a product with a power of two, can still underflow.
        """
        xp, sigma = self.xp, None
        if self.interpreter.track_error:
            size = magnitude(value)
            own = size * (self.format.unit if unit is None else unit) if is_rounded else None
            floor = self.format.floor
            limit = 16 * floor  # Above this, underflow would add too little to be worth the time.
            if xp is not np or not size.min(initial=np.inf) * self.format.unit > limit:
                own = total(own, xp.minimum(size, floor))
            exact = all(error is None for error in errors)
            sigma = own if exact else quadrature(xp, own, *errors)
        return self.settled(Tracked(value, sigma, zero=zero))

    def settled(self, number: Tracked) -> Tracked:
        """If zeros are tracked, set structural zeros to 0, and clear their error and that of ±∞."""
        if not self.interpreter.track_zeros:
            return number
        xp, exact = self.xp, self.xp.isinf(number.value)
        if number.zero is not None:
            number.value, exact = xp.where(number.zero, 0.0, number.value), exact | number.zero
        if number.sigma is not None:
            number.sigma = xp.where(exact, 0.0, number.sigma)
        return number
