"""The walk itself: one pass over a program, with a rule for each kind of primitive."""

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
from gradoracle._rounding.tracked import Tracked, is_inexact, quadrature, total

Rule = Callable[..., Tracked | list[Tracked]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
ELEMENTWISE = {"and", "is_finite", "not", "or", "xor"}
"""The primitives known to treat each element alone. No other is ever taken to."""
OTHER = "*"
"""The name of the rule for primitives that have none."""


def rule(*names: str, elementwise: bool = False) -> Callable[[R], R]:
    """Register `rule(site, *operands)` for some primitives."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if elementwise else ())
        return function

    return register


@dataclass(frozen=True)
class Arithmetic:
    """How a kernel is taken to compute."""

    target: Format
    """The format of the result. No step need be finer."""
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
    """One way to take every branch that rounding or a tie leaves open."""

    index: int
    """Samples 0 and 1 are the two extremes, and later ones are random."""
    crowd: int
    """The largest tie in which the random samples can be trusted to let every member win."""

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> Any:
        """±1, the same whenever a key is asked for again."""

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> Any:
        """Draws from (−1, 1), likewise."""


@dataclass
class ErrorInterpreter:
    """One run of a program, and what it met on the way."""

    arithmetic: Arithmetic
    xp: Any = np
    """NumPy on the host, or jax.numpy to compile the walk for a device."""
    track_error: bool = True
    """Whether σ is carried. Without it only values are computed."""
    track_zeros: bool = False
    """Whether structural zeros are carried, and infinite values count as exact."""
    branch_choice: BranchChoice | None = None
    reaches: dict[Hashable, Any] = field(default_factory=dict)
    """How far rounding can move each branch's operand. A walk without σ reuses these."""
    branches: dict[Hashable, Any] = field(default_factory=dict)
    """For each branch, where a kernel may take it the other way."""
    tie_sizes: list[Any] = field(default_factory=list)
    """For each maximum or sort, the size of its largest tie."""
    estimated: bool = False

    def run(
        self, program: Program, inputs: Sequence[Tracked], path: Hashable = ()
    ) -> list[Tracked]:
        """The program's outputs. `path` tells the turns of a loop apart."""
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
        """One step's results."""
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

    def constant(self, value: Any) -> Tracked:
        """A number that the definition supplies. A kernel has to round it."""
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

    def fits(self, value: np.ndarray) -> Any:
        """Where a constant is so simple that every kernel holds it exactly."""
        format = self.arithmetic.working(())
        narrow = np.float32 if format.unit <= FLOAT32.unit else ml_dtypes.bfloat16
        narrow = np.float16 if format is FLOAT16 else narrow
        return (value.real.astype(narrow) == value.real) & (value.imag.astype(narrow) == value.imag)

    def converted(self, value: Any) -> Tracked:
        """Whole numbers that have become floating point."""
        unit = self.arithmetic.working(()).unit
        sigma = (
            self.xp.where(abs(value) * unit > 1, abs(value) * unit, 0.0)
            if self.track_error
            else None
        )
        return Tracked(value, sigma, zero=value == 0 if self.track_zeros else None)


@lru_cache(maxsize=1024)
def _scalar(
    bits: bytes, dtype: Any, arithmetic: Arithmetic, track_error: bool, track_zeros: bool
) -> Tracked:
    value = np.frombuffer(bits, dtype).reshape(())
    return ErrorInterpreter(
        arithmetic, track_error=track_error, track_zeros=track_zeros
    )._inexact_constant(value)


@dataclass(slots=True)
class StepContext:
    """One step of a walk, with what its rule needs."""

    interpreter: ErrorInterpreter
    step: Step
    format: Format
    program: Program
    path: Hashable

    @property
    def xp(self) -> Any:
        """The array library of the walk."""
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
        """The format of running sums and of the inside of library functions."""
        return finest([self.format, FLOAT32])

    def apply_all(self, *values: Any) -> list[Any]:
        """The step's primitive on plain arrays, in float64 whatever it was traced in."""
        step = self.step
        if self.xp is np and step.name in host.PRIMITIVES:
            result = host.PRIMITIVES[step.name](*values, **step.params)
            return result if isinstance(result, list) else [result]
        if step.params.get("preferred_element_type") is not None and is_inexact(values[0]):
            step = step._replace(params={**step.params, "preferred_element_type": None})
        if step.name in ELEMENTWISE:  # A flat program has dropped its broadcasts.
            values = tuple(self.xp.broadcast_arrays(*values))
        results = bind(step, *values)
        if self.xp is not np:
            return results
        keys = jax.dtypes.extended
        return [y if jax.dtypes.issubdtype(y.dtype, keys) else np.asarray(y) for y in results]

    def apply(self, *values: Any) -> Any:
        """`apply_all`, for a primitive with one result."""
        return self.apply_all(*values)[0]

    def rounded(
        self,
        value: Any,
        *errors: Any,
        unit: float | None = None,
        shared_error: Any = None,
        zero: Any = None,
    ) -> Tracked:
        """A result that inherits `errors` and is then rounded, by default to the step's format."""
        xp, sigma = self.xp, None
        if self.interpreter.track_error:
            size = abs(value)
            own = None if unit == 0 else size * (unit or self.format.unit)
            floor = self.format.floor
            if xp is not np or not size.min(initial=np.inf) * self.format.unit > 16 * floor:
                own = total(own, xp.minimum(size, floor))
            exact = all(error is None for error in errors)
            sigma = own if exact else quadrature(xp, own, *errors)
        return self.settled(Tracked(value, sigma, shared_error, zero))

    def settled(self, number: Tracked) -> Tracked:
        """In a careful walk: a structural zero is 0, and it and infinities have no error."""
        if not self.interpreter.track_zeros:
            return number
        xp, exact = self.xp, self.xp.isinf(number.value)
        if number.zero is not None:
            number.value, exact = xp.where(number.zero, 0.0, number.value), exact | number.zero
        if number.sigma is not None:
            number.sigma = xp.where(exact, 0.0, number.sigma)
        if number.shared_error is not None:
            number.shared_error = xp.where(
                exact | ~xp.isfinite(number.shared_error), 0.0, number.shared_error
            )
        return number

    def scan(
        self, operands: list[Tracked], body: Program, consts: int, carry: int, **options: Any
    ) -> list[Tracked]:
        """A loop, one turn at a time."""
        xp, length = self.xp, options["length"]
        state, rows = operands[consts : consts + carry], operands[consts + carry :]
        turns: list[list[Tracked]] = [[] for _ in range(length)]
        for turn in reversed(range(length)) if options["reverse"] else range(length):
            row = [_row(xp, x, turn) for x in rows]
            path = (self.path, self.step.outputs[0], turn)
            results = self.interpreter.run(body, [*operands[:consts], *state, *row], path)
            state, turns[turn] = results[:carry], results[carry:]
        if not length:
            types = self.step.types[carry:]
            return [*state, *(Tracked(widen(np.zeros(t.shape, t.dtype))) for t in types)]
        return [*state, *(_stack(xp, column) for column in zip(*turns))]


def _row(xp: Any, x: Tracked, turn: int) -> Tracked:
    def take(array: Any) -> Any:
        return None if array is None else xp.broadcast_to(array, x.value.shape)[turn]

    return replace(
        x,
        value=x.value[turn],
        sigma=take(x.sigma),
        shared_error=take(x.shared_error),
        zero=take(x.zero),
    )


def _stack(xp: Any, rows: Sequence[Tracked]) -> Tracked:
    def join(name: str, absent: Any) -> Any:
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
