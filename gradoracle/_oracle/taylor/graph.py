"""A function and its slopes as one graph. It has cycles: the slope of exp is exp itself."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from gradoracle._core.formats import is_floating
from gradoracle._derivatives.rules.registry import is_our_rule
from gradoracle._graph.jax_compat import CUSTOM_CALLS
from gradoracle._graph.program import Step
from gradoracle._graph.types import Type
from gradoracle._oracle.taylor.formula import Formula, quotient_key
from gradoracle._oracle.taylor.tape import Declined, SeriesTape, step_of

_ARITHMETIC = {"add", "add_any", "div", "mul", "select_n", "sub"}
_NOT_HOLOMORPHIC = {"abs", "complex", "conj", "imag", "real", "sign"}


@dataclass(frozen=True, eq=False)
class SeriesNode:
    """One value, and how its derivatives follow from its operands'."""

    slot: int
    kind: str = "fixed"
    """Either "fixed", "variable", an arithmetic primitive's name, or "rule" if it has `slopes`."""
    sources: frozenset[int] = frozenset()
    """The variables that it depends on, by number."""
    operands: tuple["SeriesNode", ...] = ()
    step: Step | None = None
    slopes: Formula | None = None
    """The step's first partial derivatives, from `Formula.slopes`."""
    output: int = 0


class Graph:
    """The nodes for a tape's values. Equal nodes are merged, so slopes of slopes can repeat."""

    def __init__(self) -> None:
        self.tape = SeriesTape()
        self.nodes: dict[Hashable, SeriesNode] = {}
        self._slopes: dict[Hashable, Formula] = {}
        self._rules: dict[Hashable, Formula] = {}

    def fixed(self, slot: int) -> SeriesNode:
        """A value that is not differentiated."""
        return self.nodes.setdefault(slot, SeriesNode(slot))

    def apply(self, formula: Formula, inputs: Sequence[SeriesNode]) -> list[SeriesNode]:
        """A formula's outputs."""
        program = formula.program
        nodes = {s: self.fixed(self.tape.constant(c)) for s, c in program.constants.items()}
        nodes.update(zip(program.inputs, inputs, strict=True))
        for k, step in enumerate(program.steps):
            results = self._step(formula, k, tuple(nodes[slot] for slot in step.inputs))
            nodes.update(zip(step.outputs, results, strict=True))
        return [nodes[slot] for slot in program.outputs]

    def _step(self, formula: Formula, k: int, operands: tuple[SeriesNode, ...]) -> list[SeriesNode]:
        step = formula.program.steps[k]
        active = tuple(bool(x.sources) for x in operands)
        floating = [is_floating(np.dtype(t.dtype)) for t in step.types]
        if step.name == "neg" and floating[0]:
            return [self._product(self.fixed(self.tape.constant(-1.0)), operands[0])]
        if step.name == "mul" and floating[0]:
            return [self._product(*operands)]
        if k in formula.bodies:
            values = self.apply(formula.bodies[k], [self.fixed(x.slot) for x in operands])
            slots = tuple(y.slot for y in values)
        else:
            slots = self.tape.write(step, *(x.slot for x in operands))
        if not any(active) or step.name == "stop_gradient" or not any(floating):
            return list(map(self.fixed, slots))
        _check_holomorphic(step, [t for t, on in zip(formula.operands[k], active) if on])
        if step.name in _ARITHMETIC:
            return [self._node(slots[0], step.name, operands, step)]
        slopes = self._rule(formula, k, active)
        if len(active) == 2 and (formula.key_of(k), slopes.key) == quotient_key(active):
            return [self._node(slots[0], "div", operands, step)]
        return [
            self._node(slot, "rule", operands, step, slopes, place)
            if floating[place]
            else self.fixed(slot)
            for place, slot in enumerate(slots)
        ]

    def _rule(self, formula: Formula, k: int, active: tuple[bool, ...]) -> Formula:
        """A step's slopes: one object for all steps with the same value and the same slopes."""
        # JAX hides which custom rule a call belongs to, so each call's slopes have to be traced.
        call = (formula, k, active) if k in formula.bodies else (formula.key_of(k), active)
        if call not in self._slopes:
            slopes = formula.slopes(k, active)
            key = (formula.key_of(k), active, slopes.key)
            self._slopes[call] = self._rules.setdefault(key, slopes)
        return self._slopes[call]

    def _node(
        self,
        slot: int,
        kind: str,
        operands: tuple[SeriesNode, ...],
        step: Step,
        slopes: Formula | None = None,
        output: int = 0,
    ) -> SeriesNode:
        sources = frozenset[int]().union(*(x.sources for x in operands))
        if not sources:
            return self.fixed(slot)
        node = SeriesNode(slot, kind, sources, operands, step, slopes, output)
        return self.nodes.setdefault((slot, kind, operands, slopes, output), node)

    def _product(self, a: SeriesNode, b: SeriesNode) -> SeriesNode:
        """a · b. Powers of two are merged, so that tanh(0.5 · (2x)) is the same node as tanh(x)."""
        if b.slot in self.tape.constants:
            a, b = b, a
        if self._is_power_of_two(a) and b.kind == "mul" and self._is_power_of_two(b.operands[0]):
            factor = self.tape.constants[a.slot] * self.tape.constants[b.operands[0].slot]
            a, b = self.fixed(self.tape.constant(factor)), b.operands[1]
        if (one := self.fixed(self.tape.one)) in (a, b):
            return b if a is one else a
        step = step_of("mul")
        return self._node(self.tape.write(step, a.slot, b.slot)[0], "mul", (a, b), step)

    def _is_power_of_two(self, node: SeriesNode) -> bool:
        term = None if node.sources else self.tape.term(node.slot)
        return bool(term and term.slot == self.tape.one and abs(np.frexp(term.weight)[0]) == 0.5)


def _check_holomorphic(step: Step, varied: Sequence[Type]) -> None:
    """A complex step has a slope only if it is holomorphic, which a custom rule need not be."""
    complex = {np.dtype(t.dtype).kind == "c" for t in (*varied, *step.types)}
    custom = step.name in CUSTOM_CALLS and not is_our_rule(step.params)
    doubtful = len(complex) > 1 or step.name in _NOT_HOLOMORPHIC or custom
    if True in complex and doubtful:
        raise Declined(f"it uses {step.name} on complex numbers, which may not be holomorphic")
