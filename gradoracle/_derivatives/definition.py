"""Trace a definition once, and its derivatives to any order, into flat programs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.formats import is_floating
from gradoracle._core.op import Op
from gradoracle._derivatives.rewrite import Rewriter, read
from gradoracle._graph import jax_compat
from gradoracle._graph.program import Program, flatten
from gradoracle._rounding import ELEMENTWISE

Type = jax.ShapeDtypeStruct


@dataclass(frozen=True, eq=False)
class Derivatives:
    """One program that gives every part of a case under every accepted formula.

    It takes the inputs, the cotangents and the tangents. It returns the parts under the stable
    formula, and then the parts again under each other formula.
    """

    program: Program
    parts: tuple[Part, ...]
    elementwise: bool
    """Whether it is elementwise, and so runs on arrays of any one shape."""
    compiled: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def stable(self) -> Program:
        """The program without the other formulas."""
        return self.program.only(self.program.outputs[: len(self.parts)])


class Definition:
    """An operator at fixed shapes and parameters."""

    def __init__(self, op: Op, types: tuple[Type, ...], params: Mapping[str, Any]) -> None:
        jax_compat.meet(object())
        self.op, self.types, self.params = op, types, params
        jaxpr = self._trace(op.function)
        self.outputs: list[Type] = [_wide(t) for t in jaxpr.out_avals]
        shapes = {t.shape for t in (*types, *self.outputs)}
        self._program = read(jaxpr)
        # Some of JAX's elementwise functions hide loops and bit casts, which our rules replace.
        self.elementwise = len(shapes) == 1 and (
            _is_elementwise(flatten(jaxpr)) or _is_elementwise(flatten(self._rewritten()))
        )
        if op.elementwise and shapes == {()} and not self.elementwise:
            raise ValueError(f"{op.name} is declared elementwise, but uses primitives that are not")
        self._derivatives: dict[Hashable, Derivatives] = {}

    def _trace(self, function: Callable[..., Any]) -> Any:
        # A new closure each time: JAX would otherwise reuse a trace of the same function object.
        def floating_outputs(*inputs: Any) -> list[Any]:
            leaves = map(jnp.asarray, jax.tree.leaves(function(*inputs, **self.params)))
            return [y for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact)]

        with jax.enable_x64(True):
            return jax.make_jaxpr(floating_outputs)(*self.types)

    def _rewritten(self) -> Any:
        with jax.enable_x64(True):
            return jax.make_jaxpr(Rewriter(self._program, unroll=False))(*self.types)

    def stable_function(self) -> Callable[..., list[Any]]:
        """The operator under the stable rules, as a function for JAX to transform."""
        return Rewriter(self._program)

    def derivatives(self, case: Case) -> Derivatives:
        """The program for a case's order, modes and `wrt`."""
        key = (case.wrt, len(case.cotangents), len(case.tangents), case.conjugate, case.strict)
        if key not in self._derivatives:
            with jax.enable_x64(True):
                self._derivatives[key] = self._differentiate(case)
        return self._derivatives[key]

    def _differentiate(self, case: Case) -> Derivatives:
        rewriter, parts = partial(Rewriter, unroll=case.order > 1), tuple(case.parts())
        formulas = [rewriter(self._program)]
        if not case.strict:
            textbook = rewriter(self._program, textbook=True)
            jax.eval_shape(textbook, *self.types)
            formulas += [textbook] * textbook.differs
            formulas += [rewriter(read(self._trace(f)), textbook=True) for f in self.op.formulas]

        def everything(inputs: Any, cotangents: Any, tangents: Any) -> list[Any]:
            found = [_all_parts(f, case, inputs, cotangents, tangents) for f in formulas]
            return [arrays[part] for arrays in found for part in parts]

        varied = [self.types[i] for i in case.wrt]
        cotangents = [varied if k else self.outputs for k in range(len(case.cotangents))]
        jaxpr = jax.make_jaxpr(everything)(self.types, cotangents, [varied] * len(case.tangents))
        program = flatten(jaxpr)
        elementwise = self.elementwise and _is_elementwise(program)
        if not elementwise and self.types and self.types[0].shape != case.inputs[0].shape:
            raise ValueError(f"{self.op.name} is declared elementwise, but its derivative is not")
        return Derivatives(
            program.without_broadcasts() if elementwise else program, parts, elementwise
        )


def trace(op: Op, inputs: Arrays, params: Mapping[str, Any]) -> Definition:
    """The definition for these inputs. An `Op` is traced once; a bare function at every call."""
    jax_compat.meet(tuple((x.shape, x.dtype) for x in inputs))
    scalar = op.elementwise and len({x.shape for x in inputs}) == 1
    types = tuple(_type(() if scalar else x.shape, x.dtype) for x in inputs)
    if op._pure and all(map(_is_plain, params.values())):
        return _cached(op, types, _Params(params))
    return Definition(op, types, params)


class _Params(dict[str, Any]):
    """Parameters as a cache key. Their text tells 1 from 1.0 and from True."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | complex | str)


@lru_cache(maxsize=256)
def _cached(op: Op, types: tuple[Type, ...], params: _Params) -> Definition:
    return Definition(op, types, params)


def _wide(array: Any) -> Type:
    return _type(array.shape, np.dtype(array.dtype))


@lru_cache(maxsize=256)
def _type(shape: tuple[int, ...], dtype: np.dtype) -> Type:
    if is_floating(dtype):
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return Type(shape, dtype)


def _is_elementwise(program: Program) -> bool:
    scalars = {slot for slot, value in program.constants.items() if np.ndim(value) == 0}
    if len(scalars) < len(program.constants):
        return False
    for step in program.steps:
        spreads_scalar = step.name == "broadcast_in_dim" and step.inputs[0] in scalars
        if step.name not in ELEMENTWISE and not spreads_scalar:
            return False
        if scalars.issuperset(step.inputs):
            scalars.update(step.outputs)
    return True


def _all_parts(
    formula: Rewriter, case: Case, inputs: Sequence[Any], cotangents: Any, tangents: Any
) -> dict[Part, Any]:
    def function(varied: list[Any]) -> list[Any]:
        given = dict(zip(case.wrt, varied))
        outputs = formula(*(given.get(i, x) for i, x in enumerate(inputs)))
        return [jnp.asarray(y, _wide(y).dtype) for y in outputs]

    varied = [inputs[i] for i in case.wrt]
    if cotangents:
        parts = _reverse(function, case, cotangents, varied, cotangents[0])[1]
    else:
        parts = _values(function(varied))
    for place, i in enumerate(case.wrt if tangents else ()):
        parts.update(_forward(function, place, i, tangents, varied)[1])
    return parts


def _values(outputs: list[Any]) -> dict[Part, Any]:
    return {Part(0, "reverse", "value", output=k): y for k, y in enumerate(outputs)}


def _reverse(function: Any, case: Case, cotangents: Any, varied: Any, head: Any) -> Any:
    """The gradients of order `len(cotangents)`, and all parts up to that order."""
    order = len(cotangents)
    convention = partial(jax.tree.map, jnp.conj) if case.conjugate else lambda tree: tree
    if order == 1:
        outputs, pull = jax.vjp(function, varied)
        (gradients,) = convention(pull(convention(head)))
        parts = _values(outputs)
    else:
        lower = partial(_reverse, function, case, cotangents[:-1])
        _, pull, parts = jax.vjp(lower, varied, head, has_aux=True)
        gradients, heads = convention(pull(convention(cotangents[-1])))
        parts.update(
            {Part(order, "reverse", "cotangent", output=k): g for k, g in enumerate(heads)}
        )
    parts.update({Part(order, "reverse", "input", i): g for i, g in zip(case.wrt, gradients)})
    return gradients, _Parts(parts)


def _forward(function: Any, place: int, wrt: int, tangents: Any, varied: Any) -> Any:
    """Nested JVPs, of which the first moves one input alone, and all parts up to that order."""
    order, parts = len(tangents), {}
    if order == 1:

        def along(x: Any) -> Any:
            return function([*varied[:place], x, *varied[place + 1 :]])

        slopes = jax.jvp(along, (varied[place],), (tangents[0][place],))[1]
    else:
        lower = partial(_forward, function, place, wrt, tangents[:-1])
        _, slopes, parts = jax.jvp(lower, (varied,), (tangents[-1],), has_aux=True)
    parts.update({Part(order, "forward", "input", wrt, k): y for k, y in enumerate(slopes)})
    return slopes, _Parts(parts)


@jax.tree_util.register_pytree_node_class
class _Parts(dict[Part, Any]):
    """A dict that JAX does not sort: a `Part` that holds None has no order."""

    def tree_flatten(self) -> tuple[list[Any], tuple[Part, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Part, ...], values: list[Any]) -> "_Parts":
        return cls(zip(keys, values))
