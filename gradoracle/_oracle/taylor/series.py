"""Every partial derivative of a node, each from lower ones by Leibniz's rule.

No function's higher derivatives are listed anywhere. For y = f(u) they follow from
y′ = slope(u, y) · u′, where the slope is the first-order rule that nested mode uses too.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from gradoracle._oracle.taylor.graph import Graph, SeriesNode
from gradoracle._oracle.taylor.tape import Term

Index = tuple[int, ...]
"""How often each variable is differentiated."""


def raised(index: Index, variable: int, by: int = 1) -> Index:
    """An index with one variable differentiated once more."""
    return (*index[:variable], index[variable] + by, *index[variable + 1 :])


@lru_cache(maxsize=1024)
def _splits(index: Index) -> list[tuple[Index, Index, float]]:
    """The ways to share an index between two factors, each with its binomial coefficient."""
    return [
        (
            part,
            tuple(n - k for n, k in zip(index, part)),
            float(math.prod(map(math.comb, index, part))),
        )
        for part in itertools.product(*(range(n + 1) for n in index))
    ]


def variable(slot: int, number: int) -> SeriesNode:
    """A value with respect to which a series differentiates."""
    return SeriesNode(slot, "variable", frozenset([number]))


class Series:
    """The derivatives of nodes with respect to some variables, written on demand."""

    def __init__(self, graph: Graph, *, inner: bool = False) -> None:
        self.graph, self.tape, self._inner = graph, graph.tape, inner
        self._derivatives: dict[tuple[SeriesNode, Index], Term | None] = {}
        self._slopes: dict[SeriesNode, list[SeriesNode | None]] = {}
        self._partials: dict[SeriesNode, tuple[_Partials, Index]] = {}

    def derivative(self, node: SeriesNode, index: Index) -> Term | None:
        """One partial derivative."""
        if (node, index) not in self._derivatives:
            self._derivatives[node, index] = self._derive(node, index)
        return self._derivatives[node, index]

    def _derive(self, node: SeriesNode, index: Index) -> Term | None:
        tape, operands = self.tape, node.operands
        if any(n and k not in node.sources for k, n in enumerate(index)):
            return None
        if node.kind == "mul" and (any(index) or operands[0].slot in tape.constants):
            return tape.total(self._leibniz(operands[0], operands[1], index))
        if not any(index):
            return tape.term(node.slot)
        if node.kind == "variable":
            return Term(1.0, tape.one) if sum(index) == 1 else None
        if node.kind == "rule":
            return self._chain(node, index)
        if node.kind == "div":
            return self._quotient(node, index)
        a, b, *others = (self.derivative(x, index) for x in operands)
        if node.kind != "select_n":
            return tape.total([a, b and Term(-b.weight, b.slot) if node.kind == "sub" else b])
        if len({b, *others}) == 1:
            return b
        assert node.step
        return Term(1.0, tape.write(node.step, operands[0].slot, *map(tape.slot, (b, *others)))[0])

    def _leibniz(
        self, a: SeriesNode, b: SeriesNode, index: Index, along: int | None = None
    ) -> Iterator[Term | None]:
        """The terms of a derivative of a · b, or of a · ∂b `along` one variable."""
        for first, second, weight in _splits(index):
            if factor := self.derivative(b, second if along is None else raised(second, along)):
                yield self.tape.product(self.derivative(a, first), factor, weight)

    def _quotient(self, node: SeriesNode, index: Index) -> Term | None:
        """From a = y · b. Each derivative of b is divided by b first, to avoid overflow."""
        tape, (a, b) = self.tape, node.operands
        terms = [tape.quotient(self.derivative(a, index), b.slot)]
        for first, second, weight in _splits(index)[:-1]:
            if ratio := tape.quotient(self.derivative(b, second), b.slot):
                terms.append(tape.product(self.derivative(node, first), ratio, -weight))
        return tape.total(terms)

    def _chain(self, node: SeriesNode, index: Index) -> Term | None:
        along = next(k for k, n in enumerate(index) if n)
        lower = raised(index, along, -1)
        varied = [x for x in node.operands if x.sources]
        return self.tape.total(
            term
            for slope, x in zip(self._slopes_of(node), varied, strict=True)
            if slope
            for term in self._leibniz(slope, x, lower, along)
        )

    def _slopes_of(self, node: SeriesNode) -> list[SeriesNode | None]:
        """A rule's slope for each operand that varies."""
        if node in self._slopes:
            return self._slopes[node]
        sources = [x.sources for x in node.operands if x.sources]
        share_variables = sum(map(len, sources)) > len(node.sources)
        if share_variables and not self._inner and node not in self._partials:
            self._partials[node] = _Partials(self.graph, node), (0,) * len(sources)
        slopes: list[SeriesNode | None] = []
        if node in self._partials:
            partials, index = self._partials[node]
            for higher in (raised(index, k) for k in range(len(index))):
                slopes.append(slope := partials.node(higher))
                self._partials.update({slope: (partials, higher)} if slope else {})
        else:
            assert node.slopes and node.step
            found = self.graph.apply(node.slopes, node.operands)
            slopes += found[node.output :: len(node.step.outputs)]
        self._slopes[node] = slopes
        return slopes


class _Partials:
    """A rule's partial derivatives, with its operands taken as independent.

    In x**x the slopes of the slopes never repeat, and their number doubles with each order.
    Going through the partial derivatives, which commute, keeps that number polynomial.
    """

    def __init__(self, graph: Graph, node: SeriesNode) -> None:
        numbers = itertools.count()
        operands = [variable(x.slot, next(numbers)) if x.sources else x for x in node.operands]
        sources = frozenset(range(next(numbers)))
        self.series, self.outer = Series(graph, inner=True), node
        self.root = SeriesNode(
            node.slot, "rule", sources, tuple(operands), node.step, node.slopes, node.output
        )
        self.nodes: dict[Index, SeriesNode | None] = {}

    def node(self, index: Index) -> SeriesNode | None:
        """One partial derivative, as a function of the original operands."""
        if index not in self.nodes:
            term, outer = self.series.derivative(self.root, index), self.outer
            slot = self.series.tape.slot(term)
            self.nodes[index] = term and SeriesNode(slot, "rule", outer.sources, outer.operands)
        return self.nodes[index]
