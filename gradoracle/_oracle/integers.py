"""The integer and boolean outputs of a definition, with the answers that ties leave open."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gradoracle._core.answers import Model, Target
from gradoracle._core.case import Case
from gradoracle._core.formats import is_floating
from gradoracle._core.op import Op
from gradoracle._derivatives.definition import Definition, is_exact, trace
from gradoracle._oracle.answer import oracle


def targets(definition: Definition, case: Case) -> list[Target]:
    """Treat these outputs as the floating ones of another definition, checked at order 0."""

    def as_floats(*inputs: Any) -> list[Any]:
        leaves = jax.tree.leaves(definition.op.function(*inputs, **definition.params))
        return [y.astype(float) for y in map(jnp.asarray, leaves) if is_exact(y)]

    derived = trace(Op(case.op, as_floats, _pure=False), case.inputs, {})
    # An exact tie is open only between inputs that are differentiated.
    wrt = tuple(i for i, x in enumerate(case.inputs) if is_floating(x.dtype))
    plain = replace(case, order=0, cotangents=(), tangents=(), wrt=wrt, outputs=case.integers)
    answers = oracle(derived, replace(plain, elementwise=derived.elementwise)).ask(
        Model.USUAL, True
    )
    assert answers
    return [answers.main.targets[part] for part in plain.parts()]
