"""While loops, solvers, long scans, Pallas kernels and other libraries' primitives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import gradoracle
from tests.jax_programs.rules import assert_names, assert_tells_apart, check, normal, sine


def with_rule(function, slope):
    """Makes an elementwise function whose rule is `factor * slope(x, y)`."""

    def make(factor):
        @jax.custom_jvp
        def solve(x):
            return function(x)

        solve.defjvp(lambda x, t: (y := solve(*x), (factor * slope(*x, y) * t[0]).astype(y.dtype)))
        return solve

    return make


def newton(a):
    tolerance = 3 * jnp.finfo(a.dtype).eps
    going = lambda y: jnp.abs(y * y / a - 1).max() > tolerance  # noqa: E731
    return lax.while_loop(going, lambda y: (y + a / y) / 2, (a + 1) / 2)


ROOT = with_rule(newton, lambda a, y: 0.5 / y)


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [("bfloat16", 1.2), ("float16", 1.05), ("float32", 1.001), ("float64", 1 + 1e-7)],
)
def test_newtons_method_in_each_dtype(dtype, fault):
    with jax.enable_x64(dtype == "float64"):
        assert_tells_apart(ROOT, jnp.linspace(0.5, 9, 256, dtype=dtype), fault=fault, mode="both")


def test_a_loop_turns_as_often_as_it_did_in_its_own_dtype():
    """In float32 the clock stops at 2²⁴, after 4 turns. In float64 it would take 8."""

    def sines(x):
        def going(state):
            return (state[0] + 1 > state[0]) & (state[0] < 2**24 + 4)

        start = jnp.float32(2**24 - 4), x
        return lax.while_loop(going, lambda s: (s[0] + 1, jnp.sin(s[1])), start)[1]

    four = lambda x: jnp.sin(jnp.sin(jnp.sin(jnp.sin(x))))  # noqa: E731
    make = with_rule(sines, lambda x, _: jax.grad(lambda x: four(x).sum())(x))
    assert_tells_apart(make, normal(8))
    assert check(four, normal(8), reference=sines).ok


@pytest.mark.parametrize("how", [jax.vmap, lambda f: partial(lax.map, f)], ids=["vmap", "scan"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_loops_of_different_lengths(how, dtype):
    assert_tells_apart(lambda f: how(ROOT(f)), jnp.array([1.3, 3, 200], dtype), fault=1.05)


def test_order_2_through_a_while_loop():
    assert_tells_apart(ROOT, jnp.array([0.5, 1.2, 2.0]), order=2)


def test_a_fixed_point_is_right_to_its_tolerance():
    def fixed_point(a):
        step = lambda y: jnp.cos(y) / 2 + a  # noqa: E731
        return lax.while_loop(lambda y: jnp.abs(step(y) - y).max() > 1e-7, step, a)

    make = with_rule(fixed_point, lambda _, y: 1 / (1 + jnp.sin(y) / 2))
    with jax.enable_x64(True):
        assert_tells_apart(make, jnp.array([0.2, 0.5, 1.0]), fault=1 + 2e-4)


def test_a_bisection_and_a_guess_that_is_already_right():
    def bisect(a):
        def halve(ends):
            middle = (ends[0] + ends[1]) / 2
            return lax.cond(middle**2 < a, lambda: (middle, ends[1]), lambda: (ends[0], middle))

        return lax.while_loop(lambda ends: ends[1] - ends[0] > 1e-11, halve, (0 * a, 0 * a + 4))[0]

    def from_one(a):
        going = lambda y: abs(y * y - a) > 1e-12  # noqa: E731
        return lax.while_loop(going, lambda y: (y + a / y) / 2, jnp.ones_like(a))

    with jax.enable_x64(True):
        assert_tells_apart(with_rule(bisect, lambda _, y: 0.5 / y), jnp.array(1.7))
        assert_tells_apart(with_rule(from_one, lambda _, y: 0.5 / y), jnp.array(1.0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_conjugate_gradients(dtype):
    def make(factor):
        def solve(m, b):
            cg = lambda matrix, b: jax.scipy.sparse.linalg.cg(matrix, b, tol=1e-6)[0]  # noqa: E731
            matrix = m @ m.T + jnp.eye(5, dtype=dtype)
            return lax.custom_linear_solve(
                lambda x: matrix @ x, b, cg, lambda matrix, b: factor * cg(matrix, b)
            )

        return solve

    with jax.enable_x64(dtype == "float64"):
        assert_tells_apart(make, normal(5, 5, dtype=dtype), normal(5, dtype=dtype))


def test_frozen_step_sizes_excuse_only_the_solvers_own_error():
    def decay(tolerance, rates):
        def step(state):
            t, y, h = state
            h = lax.stop_gradient(jnp.minimum(h, 1 - t))
            z = h * rates
            error = jnp.max(z**2 * y)
            return t + h, y * (1 - z + z**2 / 2), h * (tolerance / error) ** 0.5

        return lax.while_loop(lambda s: s[0] < 1 - 1e-12, step, (0.0, jnp.ones(3), 1e-4))[1]

    def solver(tolerance, factor):
        solve = jax.custom_vjp(own := partial(decay, tolerance))
        solve.defvjp(lambda k: (own(k), k), lambda k, g: (factor * g @ jax.jacfwd(own)(k),))
        return solve

    with jax.enable_x64(True):
        rates = jnp.array([0.5, 1.0, 2.0])
        assert_tells_apart(partial(solver, 1e-4), rates)
        assert_tells_apart(partial(solver, 1e-8), rates, fault=1 + 2e-4)


def test_a_long_scan_is_not_unrolled_at_order_2():
    def grow(x):
        return lax.scan(lambda y, _: (y + x * y / 1000, None), x, None, 1000)[0]

    # This is x(1 + x/n)ⁿ. Unrolled, its derivatives would take minutes to trace.
    x, n = np.array([0.5, -1.0]), 1000
    wanted = 2 * (1 + x / n) ** (n - 1) + x * (1 - 1 / n) * (1 + x / n) ** (n - 2)
    np.testing.assert_allclose(gradoracle.reference(grow, [x], order=2).grad(2), wanted, 1e-10)


def test_our_rules_hold_inside_a_scan_at_order_3():
    def twice_tanh(x):
        def step(state, row):
            return (state[0] + 1, state[1] + jnp.tanh(row)), state[1]

        return lax.scan(step, (0, 0 * x), jnp.stack([x, x]))[0][1]

    # The third derivative of tanh is 16 exp(−2x) here, and 1 − y² has none of its digits.
    found = gradoracle.reference(twice_tanh, [[20.0, 25.0]], order=3).grad(3)
    np.testing.assert_allclose(found, 32 * np.exp([-40.0, -50.0]), rtol=1e-12)


def row_norm(factor):
    """A Pallas kernel with a grid, a loop and a padded last block."""

    def kernel(x, out):
        add = lambda k, total: total + x[:, pallas.ds(8 * k, 8)].astype("float32") ** 2  # noqa: E731
        total = lax.fori_loop(0, 2, add, jnp.zeros((4, 8), "float32")).sum(1, keepdims=True)
        out[...] = (x[...] * lax.rsqrt(total)).astype(out.dtype)

    @jax.custom_vjp
    def normalize(x):
        block = pallas.BlockSpec((4, 16), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        options = {"grid": (3,), "in_specs": [block], "out_specs": block, "interpret": True}
        return pallas.pallas_call(kernel, like, **options)(x)

    def backward(x, g):
        plain = lambda x: x / jnp.linalg.norm(x.astype("f4"), axis=1, keepdims=True)  # noqa: E731
        return jax.vjp(plain, x)[1](factor * g.astype("f4"))

    normalize.defvjp(lambda x: (normalize(x), x), backward)
    return normalize


@pytest.mark.parametrize(("dtype", "fault"), [("bfloat16", 1.1), ("float32", 1.001)])
def test_a_pallas_forward_is_its_own_definition(dtype, fault):
    assert_tells_apart(row_norm, normal(10, 16, dtype=dtype), fault=fault)


def test_check_rules_names_a_pallas_kernel_and_a_solver():
    def loss(make):
        return lambda factor: lambda x: jnp.sin(3 * make(factor)(abs(x) + 1)).sum()

    assert_names("normalize", loss(row_norm), normal(10, 16))
    assert_names("solve", loss(ROOT), normal(8))


def primitive(factor, *, is_traceable):
    def implementation(x):
        return x.at[..., 0].multiply(2)

    double_first = Primitive("double_first")
    by_numpy = lambda x: jnp.asarray(np.asarray(implementation(x)))  # noqa: E731
    double_first.def_impl(implementation if is_traceable else by_numpy)
    double_first.def_abstract_eval(lambda x: x)
    ad.deflinear2(double_first, lambda g, _: [factor * double_first.bind(g)])
    batching.defvectorized(double_first)
    mlir.register_lowering(double_first, mlir.lower_fun(implementation, multiple_results=False))
    return lambda x: jnp.sin(double_first.bind(x))


@pytest.mark.parametrize("is_traceable", [True, False])
def test_the_rule_of_another_librarys_primitive_is_checked(is_traceable):
    make = partial(primitive, is_traceable=is_traceable)
    assert_tells_apart(make, normal(3))
    assert check(lambda x: jnp.sin(x * jnp.array([2, 1, 1])), normal(3), reference=make(1)).ok


def test_a_replay_draws_the_real_random_numbers_and_may_call_jaxs_functions():
    def make(factor):
        def function(x):
            noise = jax.random.normal(jax.random.key(0), (3, 3), x.dtype)
            root = ROOT(1)(jax.nn.softplus(x).at[0].add(1))
            return jnp.linalg.solve(noise + 4 * jnp.eye(3), sine(factor)(root))

        return function

    assert_tells_apart(make, normal(3), fault=1.01)
