"""`ErrorInterpreter`: run a program one step at a time, with an error rule for each primitive."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import jax
import ml_dtypes
import numpy as np

from gradoracle._core.formats import FLOAT16, FLOAT32, Format, coarsest, finest, widen
from gradoracle._graph import host
from gradoracle._graph.program import Program, Step, bind
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.constants import UNDERFLOW_MARGIN
from gradoracle._rounding.tracked import Error, Tracked, is_inexact, magnitude, quadrature, total

Rule = Callable[..., Tracked | list[Tracked]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
ELEMENTWISE = {"and", "is_finite", "not", "or", "xor"}
"""The primitives known to be elementwise. A primitive that is not listed is assumed not to be."""
OTHER = "*"
"""The key in `RULES` of the fallback, for primitives without a rule of their own."""


def rule(*names: str, elementwise: bool = False) -> Callable[[R], R]:
    """Register a function `(ctx, *operands)` as the error rule of the named primitives."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if elementwise else ())
        return function

    return register


@dataclass(frozen=True)
class Arithmetic:
    """The precision in which a kernel is assumed to compute."""

    target: Format
    """The format of the result. No step is expected to be more precise than this."""
    claimed: Format | None = None
    """The format of every step, if the caller named one."""
    strict: bool = False

    def working(self, formats: Sequence[Format | None]) -> Format:
        """The format of a step whose operands have these formats."""
        if self.claimed:
            return self.claimed
        known = [format for format in formats if format and format is not self.target]
        if not known or any(format is self.target for format in formats):
            return self.target
        return coarsest([self.target, finest(known)])


class BranchChoice(Protocol):
    """Decides every open branch, in one of the runs that sample the valid answers."""

    index: int
    """The number of the sample. 0 and 1 are the two extremes, and later ones are random."""
    max_tie: int
    """The largest tie in which the random samples can be trusted to let every member win."""

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> Array | float:
        """Return ±1 for each element. The same key always gives the same signs."""

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> Array:
        """Return draws from (−1, 1). The same key always gives the same draws."""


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
    estimated: bool = False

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
        ctx = StepContext(self, step, self.arithmetic.working(formats), program, path)
        if step.name == "scan":
            return ctx.scan(operands, **step.params)
        floats = any(is_inexact(x.value) for x in operands)
        if floats or step.name in ("convert_element_type", "cond"):
            found = RULES.get(step.name, RULES[OTHER])(ctx, *operands)
            results = found if isinstance(found, list) else [found]
        else:
            results = [self.constant(y) for y in ctx.apply_all(*(x.value for x in operands))]
        active, derivative = any(x.active for x in operands), any(x.derivative for x in operands)
        for result in results:
            result.active, result.derivative = active, derivative
            if formats and not result.format and is_inexact(result.value):
                result.format = ctx.format
        return results

    def constant(self, value: Array) -> Tracked:
        """Wrap a constant of the definition, with the error of rounding it to a kernel's format."""
        if not isinstance(value, np.ndarray | np.generic):
            return self.converted(value) if is_inexact(value) else Tracked(value)
        value = widen(np.asarray(value))
        if not is_inexact(value):
            return Tracked(value)
        if value.ndim:
            return self._inexact_constant(value)
        settings = self.arithmetic, self.track_error, self.track_zeros
        known = _scalar(value.tobytes(), value.dtype, *settings)
        return Tracked(value, known.sigma, None, known.zero, known.dyadic)

    def _inexact_constant(self, value: np.ndarray) -> Tracked:
        number = Tracked(value, zero=value == 0 if self.track_zeros else None)
        finite = np.where(np.isfinite(value), value, 0)
        number.dyadic = value.dtype.kind == "f" and bool(np.all(np.frexp(finite)[0] % 0.5 == 0))
        if self.track_error and not np.all(fits := self.fits(finite)):
            format = self.arithmetic.working(())
            error = format.unit * abs(finite) + np.minimum(abs(finite), format.floor)
            number.sigma = np.where(fits, 0.0, error)
        return number

    def fits(self, value: np.ndarray) -> Array:
        """Find where a constant is exact in a kernel's format, as 0.5 is and 0.1 is not."""
        format = self.arithmetic.working(())
        narrow = np.float32 if format.unit <= FLOAT32.unit else ml_dtypes.bfloat16
        narrow = np.float16 if format is FLOAT16 else narrow
        return (value.real.astype(narrow) == value.real) & (value.imag.astype(narrow) == value.imag)

    def converted(self, value: Array) -> Tracked:
        """Wrap integers that were cast to floating point. Only large ones are rounded."""
        error = magnitude(value) * self.arithmetic.working(()).unit
        sigma = self.xp.where(error > 1, error, 0.0) if self.track_error else None
        return Tracked(value, sigma, zero=value == 0 if self.track_zeros else None)


@lru_cache(maxsize=1024)
def _scalar(
    bits: bytes, dtype: np.dtype, arithmetic: Arithmetic, track_error: bool, track_zeros: bool
) -> Tracked:
    value = np.frombuffer(bits, dtype).reshape(())
    return ErrorInterpreter(arithmetic, np, track_error, track_zeros)._inexact_constant(value)


@dataclass(slots=True)
class StepContext:
    """What a rule gets besides its operands: the step, its format, and the interpreter."""

    interpreter: ErrorInterpreter
    step: Step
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
    def accumulator(self) -> Format:
        """The format of running sums and of the arithmetic inside library functions."""
        return finest([self.format, FLOAT32])

    def apply_all(self, *values: Array) -> list[Array]:
        """Evaluate the step on plain arrays, in float64 whatever dtype it was traced in."""
        step = self.step
        if self.xp is np and step.name in host.PRIMITIVES:
            result = host.PRIMITIVES[step.name](*values, **step.params)
            return result if isinstance(result, list) else [result]
        if step.params.get("preferred_element_type") is not None and is_inexact(values[0]):
            step = step._replace(params={**step.params, "preferred_element_type": None})
        if step.name in ELEMENTWISE:  # An elementwise program has no broadcast steps.
            values = tuple(self.xp.broadcast_arrays(*values))
        results = bind(step, *values)
        if self.xp is not np:
            return results
        keys = jax.dtypes.extended
        return [y if jax.dtypes.issubdtype(y.dtype, keys) else np.asarray(y) for y in results]

    def apply(self, *values: Array) -> Array:
        """`apply_all`, for a primitive with one result."""
        return self.apply_all(*values)[0]

    def rounded(
        self,
        value: Array,
        *errors: Error,
        unit: float | None = None,
        shared_error: Array | None = None,
        zero: Array | None = None,
    ) -> Tracked:
        """Make a result whose σ combines `errors` with one rounding, of relative size `unit`."""
        xp, sigma = self.xp, None
        if self.interpreter.track_error:
            size = magnitude(value)
            own = None if unit == 0 else size * (unit or self.format.unit)
            floor = self.format.floor
            limit = UNDERFLOW_MARGIN * floor
            if xp is not np or not size.min(initial=np.inf) * self.format.unit > limit:
                own = total(own, xp.minimum(size, floor))
            exact = all(error is None for error in errors)
            sigma = own if exact else quadrature(xp, own, *errors)
        return self.settled(Tracked(value, sigma, shared_error, zero))

    def settled(self, number: Tracked) -> Tracked:
        """If zeros are tracked, set structural zeros to 0, and clear their error and that of ±∞."""
        if not self.interpreter.track_zeros:
            return number
        xp, exact = self.xp, self.xp.isinf(number.value)
        if number.zero is not None:
            number.value, exact = xp.where(number.zero, 0.0, number.value), exact | number.zero
        if number.sigma is not None:
            number.sigma = xp.where(exact, 0.0, number.sigma)
        if (shared := number.shared_error) is not None:
            number.shared_error = xp.where(exact | ~xp.isfinite(shared), 0.0, shared)
        return number

    def scan(
        self, operands: list[Tracked], body: Program, consts: int, carry: int, **options: Any
    ) -> list[Tracked]:
        """Run a `lax.scan` loop, one iteration at a time."""
        xp, length = self.xp, options["length"]
        state, rows = operands[consts : consts + carry], operands[consts + carry :]
        results_at: list[list[Tracked]] = [[] for _ in range(length)]
        for i in reversed(range(length)) if options["reverse"] else range(length):
            row = [_row(xp, x, i) for x in rows]
            path = (self.path, self.step.outputs[0], i)
            results = self.interpreter.run(body, [*operands[:consts], *state, *row], path)
            state, results_at[i] = results[:carry], results[carry:]
        if not length:
            types = self.step.types[carry:]
            return [*state, *(Tracked(widen(np.zeros(t.shape, t.dtype))) for t in types)]
        return [*state, *(_stack(xp, column) for column in zip(*results_at))]


def _row(xp: Namespace, x: Tracked, i: int) -> Tracked:
    def take(array: Array | None) -> Array | None:
        return None if array is None else xp.broadcast_to(array, x.value.shape)[i]

    sigma, shared, zero = take(x.sigma), take(x.shared_error), take(x.zero)
    return replace(x, value=x.value[i], sigma=sigma, shared_error=shared, zero=zero)


def _stack(xp: Namespace, rows: Sequence[Tracked]) -> Tracked:
    def join(name: str, absent: float | None) -> Array | None:
        arrays = [getattr(x, name) for x in rows]
        if all(array is None for array in arrays):
            return None
        shape = rows[0].value.shape
        return xp.stack([xp.broadcast_to(absent if a is None else a, shape) for a in arrays])

    return Tracked(
        join("value", None),
        join("sigma", 0.0),
        join("shared_error", 0.0),
        join("zero", False),
        dyadic=all(x.dyadic for x in rows),
        format=next((x.format for x in rows if x.format), None),
        active=any(x.active for x in rows),
        derivative=any(x.derivative for x in rows),
    )
