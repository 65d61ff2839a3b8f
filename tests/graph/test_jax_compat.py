"""Each internal of JAX that gradoracle relies on. A failure here means that JAX has changed it."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from gradoracle._graph import jax_compat
from gradoracle._graph.program import flatten

X = np.array([0.25, 0.5], np.float32)


def equations(function, *arguments):
    return jax.make_jaxpr(function)(*arguments).jaxpr.eqns


def library_names(eqns):
    """The names of JAX's functions that are called, at any depth."""
    for eqn in eqns:
        if eqn.primitive.name in jax_compat.CALLS:
            yield jax_compat.library_name(eqn.primitive, eqn.params)
            yield from library_names(jax_compat.unpack(jax_compat.callee(eqn.params))[0].eqns)


def evaluate(jaxpr, *arguments):
    program = flatten(jaxpr)
    values = program.constants | dict(zip(program.inputs, arguments, strict=True))
    for step in program.steps:
        operands = [values[slot] for slot in step.inputs]
        values.update(zip(step.outputs, jax_compat.apply(step.primitive, step.params, *operands)))
    return [values[slot] for slot in program.outputs]


def test_equations_are_found_and_replaced_inside_loops_and_calls():
    def loop(x):
        return lax.scan(lambda y, _: (jax.jit(lambda y: lax.sin(y))(y), None), x, length=1)[0]

    def is_sine(eqn):
        return eqn.primitive is lax.sin_p

    jaxpr = jax.make_jaxpr(loop)(X)
    assert len(jax_compat.find_equations(jaxpr, is_sine)) == 1
    changed = jax_compat.map_equations(
        jaxpr, lambda eqn: eqn.replace(primitive=lax.cos_p) if is_sine(eqn) else None
    )
    assert not jax_compat.find_equations(changed, is_sine)
    assert jax_compat.map_equations(jaxpr, lambda eqn: None) is jaxpr


def test_a_setting_is_found_by_name():
    assert jax_compat.setting("debug_nans") is jax.debug_nans
    assert jax_compat.setting("no_such_setting") is None


def with_jvp(x):
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvps(lambda t, *_: t)
    return function(x)


def with_vjp(x):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (g,))
    return function(x)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (jax.jit(lambda x: jnp.sin(x)), jax_compat.PLAIN_CALLS),
        (jax.checkpoint(lambda x: jnp.sin(x)), jax_compat.PLAIN_CALLS),
        (with_jvp, jax_compat.CUSTOM_CALLS - {jax_compat.CUSTOM_VJP}),
        (with_vjp, {jax_compat.CUSTOM_VJP}),
    ],
)
def test_each_kind_of_call_has_a_known_name_and_a_body(function, names):
    (eqn,) = equations(function, X)
    assert eqn.primitive.name in names
    body, inputs = jax_compat.body_of(eqn, (7,))
    assert inputs == (7,)
    np.testing.assert_array_equal(evaluate(body, X), [jnp.sin(X)])
    np.testing.assert_array_equal(jax_compat.apply(eqn.primitive, eqn.params, X), [jnp.sin(X)])


def test_a_closed_jaxpr_holds_its_constants():
    jaxpr, constants = jax_compat.unpack(jax.make_jaxpr(lambda x: x * X)(X))
    assert len(jaxpr.constvars) == 1
    np.testing.assert_array_equal(constants, [X])


def test_only_jaxs_own_functions_have_a_library_name():
    def hypot(a, b):
        return a + b

    (own,) = equations(jax.jit(hypot), X, X)
    assert jax_compat.source(own.params).startswith(f"hypot at {__file__}:")
    assert jax_compat.library_name(own.primitive, own.params) is None
    assert "hypot" in library_names(equations(jnp.hypot, X, X))


@pytest.mark.parametrize(("name", "count"), [("hyp1f1", 3), ("hyp2f1", 4)])
def test_the_hypergeometric_functions_are_found_by_their_public_names(name, count):
    eqns = equations(getattr(special, name), *[X[0]] * count)
    assert name in [jax_compat.library_name(eqn.primitive, eqn.params) for eqn in eqns]


@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp])
@pytest.mark.parametrize("custom_jvp", [False, True])
def test_no_unknown_custom_rule_hides_the_softmax_family(function, custom_jvp):
    def is_unknown(eqn):
        name = jax_compat.library_name(eqn.primitive, eqn.params)
        return (
            eqn.primitive.name in jax_compat.CUSTOM_CALLS and name not in jax_compat.SOFTMAX_CALLS
        )

    with jax.softmax_custom_jvp(custom_jvp):
        names = flatten(jax.make_jaxpr(lambda x: function(x))(X), keep=is_unknown).names()
    assert {"exp", "reduce_sum"} <= names and not names & jax_compat.CUSTOM_CALLS


def test_an_equation_knows_its_callers_outermost_first():
    def outer(x):
        return special.ndtr(x)

    for eqn in equations(outer, X):
        callers = list(jax_compat.callers(eqn))
        assert callers.index(outer.__code__) < callers.index(special.ndtr.__code__)


def test_a_choice_of_platform_stands_for_its_default():
    *_, eqn = equations(lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin), X)
    body, inputs = jax_compat.body_of(eqn, (0, 1))
    assert inputs == (1,)
    np.testing.assert_array_equal(evaluate(body, X), [jnp.sin(X)])


def test_a_linear_solve_stands_for_its_solver():
    def solve(a, inverse, b):
        return lax.custom_linear_solve(
            lambda x: a * x, b, lambda _, y: inverse * y, lambda _, y: y / a
        )

    jaxpr = jax.make_jaxpr(solve)(X, X, X)
    assert flatten(jaxpr).names() == {"mul"}
    np.testing.assert_array_equal(evaluate(jaxpr, X, 1 / X, 3 * X), [[3, 3]])


def test_a_scan_counts_its_constants_and_its_carry():
    def loop(a, rows):
        return lax.scan(lambda c, row: ((c[1] * a, c[0] + row), None), (a, a), rows)

    *_, eqn = equations(loop, X[0], X)
    assert jax_compat.scan_counts(eqn.params) == {"consts": 1, "carry": 2}


def test_a_new_primitive_runs_eagerly_and_under_jit_and_vmap():
    def batch(operands, axes):
        return double.bind(*operands), axes[0]

    double = jax_compat.new_primitive("double", lambda x: 2 * x, lambda x: x, batch)
    for function in (double.bind, jax.jit(double.bind), jax.vmap(double.bind)):
        np.testing.assert_array_equal(function(X), 2 * X)


def test_the_caches_of_jaxs_own_functions_are_found_and_cleared():
    jnp.hypot(X, X)
    assert jnp.hypot._cache_size()
    jax_compat.clear_library_caches()
    assert not jnp.hypot._cache_size()


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="the table is known in JAX 0.10")
def test_the_table_of_shapes_is_found_and_cleared():
    jnp.hypot(np.ones(7411), 1.0)
    shapes = sys.modules["jax._src.pjit"]._seen_qdds[jnp.hypot.__wrapped__]
    assert shapes
    jax_compat.clear_library_caches()
    assert not shapes
