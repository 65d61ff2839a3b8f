"""Evaluate one step on plain arrays: once, or for a whole stack of operands."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import jax
import numpy as np
from jax import lax

from gradoracle._graph import convolution, host
from gradoracle._graph.jax_compat import is_foreign
from gradoracle._graph.program import Program, Step, bind, flatten
from gradoracle._graph.types import Array, Jaxpr, Namespace, Type


def evaluate(xp: Namespace, step: Step, *values: Array) -> list[Array]:
    """Apply a step in the precision of `values`, whatever precision the definition asked for."""
    if xp is np and step.name in host.PRIMITIVES:
        result = host.PRIMITIVES[step.name](*values, **step.params)
        return result if isinstance(result, list) else [result]
    if step.name == "conv_general_dilated" and convolution.suits(xp, step, *values):
        with jax.default_matmul_precision("highest"):
            return [convolution.convolve(xp, step, *values)]
    if "precision" in step.params and np.dtype(values[0].dtype).kind in "fc":
        exact = {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": None}
        step = step._replace(params=step.params | exact)
    if step.name == "dot_general" and _is_backward(step, *values):
        return [_swapped(step, *values)]
    if step.name in ("scatter-add", "scatter_add"):
        layout, mode = step.params["dimension_numbers"], step.params["mode"]
        return [xp.asarray(lax.scatter_add(values[0], values[1], values[2], layout, mode=mode))]
    if any(isinstance(entry, Jaxpr) for entry in step.params.values()):
        # The function inside the step takes only the dtype that it was traced in.
        is_single = any(t.dtype == np.float32 for t in step.types)
        old, new = (np.float64, np.float32) if is_single else (np.float32, np.float64)
        values = tuple(x.astype(new) if x.dtype == old else x for x in values)
    if xp is np and is_foreign(step.primitive):
        values = tuple(map(jax.numpy.asarray, values))
    results = bind(step, *values)
    if xp is not np:
        return results
    keys = jax.dtypes.extended
    return [y if jax.dtypes.issubdtype(y.dtype, keys) else np.asarray(y) for y in results]


def _is_backward(step: Step, left: Array, right: Array) -> bool:
    """Whether XLA would transpose the larger operand, since it wants (m, k) times (k, n)."""
    (summed, _), (batch, _) = step.params["dimension_numbers"]
    wanted = left.size > right.size and summed and left.ndim - 1 not in summed
    return bool(wanted and left.ndim > len(summed) + len(batch))


def _swapped(step: Step, left: Array, right: Array) -> Array:
    """The same product, computed as the transpose of right times left."""
    (summed, batch) = numbers = step.params["dimension_numbers"]
    swapped = tuple(axes[::-1] for axes in numbers)
    (y,) = bind(step._replace(params=step.params | {"dimension_numbers": swapped}), right, left)
    first, middle = len(batch[0]), right.ndim - len(summed[1])
    return y.transpose([*range(first), *range(middle, y.ndim), *range(first, middle)])


def evaluate_stacked(
    xp: Namespace, step: Step, values: Sequence[Array], stacked: Sequence[bool]
) -> list[Array]:
    """Apply a step for each index of a first axis, which only the `stacked` operands have."""
    axes = tuple(0 if flag else None for flag in stacked)
    if xp is not np and step.name == "dot_general" and not all(stacked):
        k = stacked.index(False)  # A copy of the small operand spares reordering the large one.
        if values[k].size * len(values[1 - k]) < values[1 - k].size:
            spread = xp.broadcast_to(values[k], (len(values[1 - k]), *values[k].shape))
            values, axes = [spread if j == k else x for j, x in enumerate(values)], (0, 0)
    if xp is not np:
        return jax.vmap(lambda *each: evaluate(xp, step, *each), axes)(*values)
    if step.name not in host.PRIMITIVES:
        count = len(values[stacked.index(True)])
        rows = [[x[k] if flag else x for x, flag in zip(values, stacked)] for k in range(count)]
        return list(map(np.stack, zip(*(evaluate(np, step, *row) for row in rows))))
    types = tuple((x.shape, x.dtype) for x in values)
    return run(_vectorised(step.primitive, tuple(step.params.items()), types, axes), values)


def run(program: Program, values: Sequence[Array]) -> list[Array]:
    """The outputs of a program without loops, in NumPy."""
    slots = program.constants | dict(zip(program.inputs, values))
    for step in program.steps:
        slots.update(zip(step.outputs, evaluate(np, step, *(slots[slot] for slot in step.inputs))))
    return [slots[slot] for slot in program.outputs]


@lru_cache(maxsize=2048)
def _vectorised(
    primitive: jax.extend.core.Primitive,
    params: tuple[tuple[str, Hashable], ...],
    types: tuple[tuple[tuple[int, ...], np.dtype], ...],
    axes: tuple[int | None, ...],
) -> Program:
    """The steps that `jax.vmap` makes of one step. NumPy then runs them without compiling."""
    step = Step(primitive.name, primitive, dict(params), (), (), ())
    function = jax.vmap(lambda *each: evaluate(jax.numpy, step, *each), axes)
    return flatten(jax.make_jaxpr(function)(*(Type(*each) for each in types)))
