"""See each custom rule at the moment when JAX differentiates it, and record its calls.

JAX has no hook for that, so two of its methods are wrapped for the length of one backward pass.
They then see rules under every transformation, and those that another rule's backward pass uses.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import PurePath
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from gradoracle._derivatives.replay import CONCRETE
from gradoracle._graph import jax_compat, jax_tracers
from gradoracle._graph.types import type_of
from gradoracle._rules import taps

_WRAPPERS = ("/equinox/_ad.py", "/flax/", "/jax/_src/custom_derivatives.py")
"""Where libraries wrap a user's function before they give it a rule."""

_references = jax.make_user_context(None)
"""Set while recording. It is part of the key of JAX's caches, so that no other call gets a tap."""
_lock = threading.Lock()
_calls: list["RuleCall"] = []
_running: list["Site"] = []
"""The rules whose derivative JAX is now tracing or computing, outermost first."""


@dataclass(eq=False)
class Site:
    """One place where a rule is differentiated."""

    source: str
    """As in "squash at /path/model.py:12"."""
    kind: str
    callers: tuple[str, ...]
    """The paths of the rules whose derivatives use it."""
    jaxpr: Any
    """What it computes, from its closure's values and its arguments. None if that needs values."""
    firsts: tuple[int, ...]
    """For each input, the first that is the same array. That one stands for all of them."""
    wrt: tuple[int, ...]
    mesh: tuple[tuple[str, int], ...]
    """The axes of the `shard_map` that it is in, with their sizes."""
    tracks_variance: bool
    """Whether that has `check_vma`, so that types say along which axes a value varies."""
    tapped: tuple[int, ...] = ()
    """The outputs that have a tangent."""
    _arrived: Any = None

    def enter_backward(self, outputs: list[Any], cotangents: dict[int, Any]) -> None:
        if cotangents and self.wrt:
            self._arrived = outputs[: len(self.tapped)], list(map(cotangents.get, self.tapped))
            _running.append(self)

    def leave_backward(self, inputs: list[Any], gradients: dict[int, Any]) -> None:
        if self._arrived:
            device = [lax.axis_index(name) for name, _ in self.mesh]
            arrays = (inputs, list(map(gradients.get, self.wrt)), *self._arrived, device)
            taps.send(lambda found: _calls.append(RuleCall(self, *found)), arrays)
            self._arrived = None
            _running.remove(self)

    @property
    def name(self) -> str:
        return self.source.partition(" at ")[0]

    @property
    def path(self) -> str:
        return f"{self.name} at {PurePath(self.source.partition(' at ')[2]).name}"


class RuleCall(NamedTuple):
    """The arrays of one call on one device. None stands for zeros."""

    site: Site
    inputs: list[Any]
    gradients: list[Any]
    outputs: list[Any]
    cotangents: list[Any]
    device: list[Any]
    """Its index along each axis of the mesh."""


def _differentiate(primitive: Any, trace: Any, operands: Any, types: Any, params: Any) -> Any:
    """Bind a rule's primitive. If that differentiates it, put a tap on either side."""
    bind = partial(type(primitive).bind_with_trace, primitive, trace)
    values, tangents = jax_tracers.split_tangents(trace, operands)
    has_rule = "subfuns" in params or jax_compat.is_authors_primitive(params)
    if _references.value is None or not (tangents and has_rule):
        return bind(operands, types, params)
    source, jaxpr, closure = jax_tracers.forward_of(primitive, params, values)
    given = [*jax_tracers.split_tangents(trace, closure)[0], *operands]
    values, tangents = jax_tracers.split_tangents(trace, given)
    firsts = {k: next(j for j in tangents if given[j] is given[k]) for k in tangents}
    mesh = jax.sharding.get_abstract_mesh()
    site = Site(
        source=source,
        kind=primitive.name.removesuffix("_call").removeprefix("call_hi_"),
        callers=tuple(other.path for other in _running),
        jaxpr=jaxpr,
        firsts=tuple(firsts.get(k, k) for k in range(len(given))),
        wrt=tuple(k for k in tangents if firsts[k] == k and not _is_buffer(source, jaxpr, k)),
        mesh=tuple((name, mesh.shape[name]) for name in mesh.manual_axes),
        tracks_variance=jax_compat.setting("check_vma").value,
    )
    with jax_tracers.among_tangents(trace):
        passed, link = taps.tap({k: tangents[k] for k in site.wrt}, values, site.leave_backward)
    given = jax_tracers.with_tangents(trace, given, passed)
    _running.append(site)
    try:
        results = bind([given[k] for k in site.firsts[len(closure) :]], types, params)
    finally:
        _running.pop()
    values, tangents = jax_tracers.split_tangents(trace, results)
    with jax_tracers.among_tangents(trace):
        # JAX drops a tangent that a rule gives as plain zeros, but that may be the fault.
        for k, y in enumerate(() if params.get("symbolic_zeros") else values):
            if k not in tangents and jnp.issubdtype(jax.typeof(y).dtype, jnp.inexact):
                tangents[k] = jnp.zeros_like(y)
        site.tapped = tuple(tangents)
        passed, _ = taps.tap(tangents, [*(values[k] for k in tangents), link], site.enter_backward)
    return jax_tracers.with_tangents(trace, results, passed)


def _is_buffer(source: str, jaxpr: Any, position: int) -> bool:
    """Whether an input is a buffer of one of Equinox's loops.

    By their contract, the gradient of a buffer's first contents is not defined where it is written.
    """
    if not (jaxpr and "/equinox/internal/_loop/" in source.replace("\\", "/")):
        return False
    shape = type_of(jaxpr.invars[position]).shape
    writes = jax_compat.find_equations(jaxpr, lambda eqn: eqn.primitive.name == "maybe_set")
    return any(type_of(eqn.outvars[0]).shape == shape for eqn in writes)


def users_function(function: Any) -> Any:
    """The function that a user wrote, from the wrapper that JAX or a library has made of it."""
    code = getattr(function := inspect.unwrap(function), "__code__", None)
    if not code or not any(part in PurePath(code.co_filename).as_posix() for part in _WRAPPERS):
        return function
    closure = inspect.getclosurevars(function).nonlocals
    closure = getattr(closure.get("self"), "__dict__", {}) | dict(closure)
    inner = (closure[name] for name in ("fn", "fun", "func") if callable(closure.get(name)))
    return next(map(users_function, inner), function)


def path_of(function: Any) -> str:
    """The path of a rule's function, as in "squash at model.py:12", or else only its name."""
    name, code = getattr(function, "__name__", ""), getattr(function, "__code__", None)
    return f"{name} at {PurePath(code.co_filename).name}:{code.co_firstlineno}" if code else name


def reference_for(references: Mapping[str, Any], path: str, *, default: Any = None) -> Any:
    """The reference that a rule has been given, by its path or else by its name."""
    return references.get(path, references.get(path.partition(" at ")[0], default))


def _with_reference(kernel: Callable[..., Any], reference: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel, in a form whose trace also holds the reference, as its default platform."""
    run, plain = (partial(function, *args, **kwargs) for function in (kernel, reference))
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
        return run()
    try:
        like = jax.eval_shape(run)
    except CONCRETE:
        return plain()

    def default() -> Any:
        with _references(None):  # It may call the rule itself.
            return jax.tree.map(lambda y, own: jnp.asarray(y, own.dtype), plain(), like)

    platforms = dict.fromkeys(("cpu", "cuda", "rocm", "tpu"), run)
    return lax.platform_dependent(default=default, **platforms)


def _renaming(original: Callable[..., Any], attribute: str) -> Callable[..., Any]:
    """A `__call__` that runs a rule under its author's name, and with its reference."""

    def call(rule: Any, *args: Any, **kwargs: Any) -> Any:
        function = getattr(rule, attribute)
        if _references.value is not None:
            own = users_function(function)
            reference = reference_for(dict(_references.value), path_of(own))
            changed = partial(function)
            if reference and own is inspect.unwrap(function):
                changed = partial(_with_reference, function, reference)
            named = wraps(own)(lambda *args, **kwargs: changed(*args, **kwargs))
            named.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
            fields, rule = vars(rule), object.__new__(type(rule))
            vars(rule).update(fields | {attribute: named})
        return original(rule, *args, **kwargs)

    return call


@contextmanager
def recording(references: Mapping[str, Any]) -> Iterator[list[RuleCall]]:
    """Yield a list, which holds the calls of all backward passes once the block has ended."""
    classes = [(jax.custom_vjp, "fun"), (jax.custom_jvp, "fun")]
    if equinox := sys.modules.get("equinox"):
        classes.append((equinox.filter_custom_vjp, "fn"))
    with _lock, _references(tuple(references.items())), ExitStack() as stack:
        for primitive in jax_tracers.with_rules():
            hook = partial(_differentiate, primitive)
            stack.enter_context(mock.patch.object(primitive, "bind_with_trace", hook))
        for cls, attribute in classes:
            renaming = _renaming(cls.__call__, attribute)
            stack.enter_context(mock.patch.object(cls, "__call__", renaming))
        try:
            yield (calls := [])
        finally:
            jax.effects_barrier()
            calls += _calls
            del _calls[:], _running[:]
