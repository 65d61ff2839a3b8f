"""Real solvers, losses and models: sound as they are, and with 2% planted in one gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import gradoracle
from tests.jax_programs.rules import (
    assert_names,
    assert_tells_apart,
    check,
    names,
    normal,
    scaled_gradient,
    sine,
)
from tests.marks import one_in

diffrax, eqx = pytest.importorskip("diffrax"), pytest.importorskip("equinox")
linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
libraries = pytest.importorskip("benchmarks.jax_libraries")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    # Callbacks run in other threads, which `jax.enable_x64` does not reach.
    jax.config.update("jax_enable_x64", request.param == "float64")
    yield request.param
    jax.config.update("jax_enable_x64", False)
    jax.clear_caches()


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
@pytest.mark.parametrize("name", libraries.PROBLEMS)
def test_it_passes(name, dtype):
    function, inputs = libraries.PROBLEMS[name]
    assert gradoracle.check_grads(function, [jnp.asarray(x, dtype) for x in inputs], 1, ["rev"])


@pytest.mark.parametrize("dtype", one_in(2, ["float32", "float64"]), indirect=True)
@pytest.mark.parametrize("name", libraries.PROBLEMS)
def test_it_passes_and_a_planted_fault_is_found_and_named(name, dtype):
    function, inputs = libraries.PROBLEMS[name]
    inputs = [jnp.asarray(x, dtype) for x in inputs]

    def planted(*inputs):
        return function(*inputs[:-1], scaled_gradient(1.02)(inputs[-1]))

    assert gradoracle.check_grads(function, inputs, 1, ["rev"])
    with pytest.raises(gradoracle.GradientError, match="wrong"):
        gradoracle.check_grads(planted, inputs, 1, ["rev"])
    run = gradoracle.check_rules(lambda *inputs: jnp.sin(planted(*inputs)).sum(), inputs)
    assert names(run.failures) == ["planted"] and not run.unchecked, run


def with_a_faulty_field(adjoint):
    def field(t, y, rates):
        return sine(1.02)(y[::-1]) - rates * y

    solve = partial(libraries.ode, adjoint, field=field)
    return gradoracle.check_rules(lambda *xs: solve(*xs).sum(), (normal(3), jnp.ones(3)))


def test_a_rule_in_the_vector_field_is_blamed_and_not_the_solver():
    assert names(with_a_faulty_field(diffrax.RecursiveCheckpointAdjoint()).failures) == ["sine"]


def test_a_rule_whose_cotangent_is_only_a_tangent_is_unchecked_below_its_caller():
    # This adjoint differentiates the field's backward pass in forward mode, at a cotangent of 0.
    run = with_a_faulty_field(diffrax.BacksolveAdjoint())
    assert names(run.failures) == ["_loop_backsolve"] and names(run.unchecked) == ["sine"], run


def test_a_stop_may_be_declared_beside_a_solver():
    function, inputs = libraries.PROBLEMS["lineax-lu"]
    report = check(function, *map(jnp.asarray, inputs), reference=function)
    assert report.ok, report


X = normal(16, 8)


def test_an_equinox_model_with_a_filtered_rule():
    def make(factor):
        @eqx.filter_custom_vjp
        def project(pair):
            return jax.vmap(pair[0])(pair[1])

        project.def_fwd(lambda perturbed, pair: (project.fn(pair), None))

        @project.def_bwd
        def _(saved, g, perturbed, pair):
            return eqx.filter_vjp(project.fn, pair)[1](factor * g)[0]

        return eqx.filter_jit(lambda model, x: jnp.square(project((model, sine()(x)))).mean())

    model = eqx.nn.MLP(8, 4, 16, 2, jnp.tanh, key=jax.random.key(0))
    assert_names("project", make, model, X)
    assert_names("project", make, model, X, reference={"project": lambda p: jax.vmap(p[0])(p[1])})
    assert_tells_apart(make, model, X)


def test_a_flax_linen_model():
    class Block(linen.Module):
        factor: float

        @linen.compact
        def __call__(self, x, _):
            x = linen.Dropout(0.1, deterministic=False)(linen.Dense(8)(linen.LayerNorm()(x)))
            return sine(self.factor)(linen.relu(x)), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
    stack, key = linen.scan(linen.remat(Block), length=3, **axes), jax.random.key(0)

    def make(factor):
        return jax.jit(lambda p, x: stack(factor).apply(p, x, None, rngs={"dropout": key})[0].sum())

    assert_names("sine", make, stack(1).init({"params": key, "dropout": key}, X, None), X)


def test_a_flax_nnx_model():
    def make(factor):
        return lambda model, x: jnp.square(sine(factor)(model(x))).mean()

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    assert_names("sine", make, nnx.Sequential(*layers), X)
