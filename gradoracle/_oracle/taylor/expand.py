"""The program for an elementwise definition's values and nested vector-Jacobian products."""

import math
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from gradoracle._core.case import Case, Part
from gradoracle._derivatives.definition import Definition, Derivatives
from gradoracle._graph.settings import own_settings
from gradoracle._oracle.taylor.formula import Formula
from gradoracle._oracle.taylor.graph import Graph
from gradoracle._oracle.taylor.series import Index, Series, raised, variable
from gradoracle._oracle.taylor.tape import Declined, Term

_MAX_PARTIALS = 1000
"""Enough for three inputs at order 16."""

_expanded: WeakKeyDictionary[Definition, dict[Hashable, Derivatives]] = WeakKeyDictionary()


def expand(definition: Definition, case: Case) -> Derivatives:
    """A program for a case's values and input gradients.

    A case without cotangents gets the program in which they are all ones.
    """
    known = _expanded.setdefault(definition, {})
    key = (case.wrt, case.order, bool(case.cotangents))
    if key not in known:
        with own_settings():
            derivatives = _expand(definition, *key)
        if len(known) >= 8:
            known.clear()
        known[key] = derivatives
    return known[key]


def _expand(
    definition: Definition, wrt: tuple[int, ...], order: int, weighted: bool
) -> Derivatives:
    if (count := math.comb(order + len(wrt), order)) > _MAX_PARTIALS:
        raise Declined(f"its {len(wrt)} inputs have {count:,} partial derivatives; narrow wrt")
    graph = Graph()
    tape, series = graph.tape, Series(graph)
    arguments = [tape.fresh() for _ in definition.types]
    inputs = [
        variable(slot, wrt.index(i)) if i in wrt else graph.fixed(slot)
        for i, slot in enumerate(arguments)
    ]
    outputs = graph.apply(Formula.trace(definition.stable_function(), definition.types), inputs)
    nodes = list(graph.nodes.values())

    def cotangent(size: int) -> list[Term]:
        if not weighted:
            return [Term(1.0, tape.one)] * size
        arguments.extend(slots := [tape.fresh() for _ in range(size)])
        return [Term(1.0, slot) for slot in slots]

    parts = {Part(0, "reverse", "value", output=k): y.slot for k, y in enumerate(outputs)}
    head, places = cotangent(len(outputs)), range(len(wrt))
    # The cotangents v₁, v₂, … of orders 2 and up apply Πⱼ Σᵢ vⱼᵢ ∂ᵢ. These are its coefficients.
    weights: dict[Index, Term | None] = {(0,) * len(wrt): Term(1.0, tape.one)}
    for k in range(1, order + 1):
        indices = dict.fromkeys(raised(index, i) for index in weights for i in places)
        for node in nodes:  # Operands first, so that a long chain needs no deep recursion.
            for index in indices:
                series.derivative(node, index)
        for i in places:
            gradients = [
                tape.total(
                    tape.product(series.derivative(y, raised(index, i)), weight)
                    for index, weight in weights.items()
                )
                for y in outputs
            ]
            gradient = tape.total(map(tape.product, gradients, head))
            parts[Part(k, "reverse", "input", wrt[i])] = tape.slot(gradient)
        if k < order:
            vector = cotangent(len(wrt))
            weights = {
                index: tape.total(
                    tape.product(weights.get(raised(index, i, -1)), vector[i]) for i in places
                )
                for index in indices
            }
    return Derivatives(
        tape.program(arguments, list(parts.values())), tuple(parts), elementwise=True
    )
