"""`check_rules`: each kind of rule, under each transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import gradoracle
from gradoracle import fixtures
from tests.jax_programs.rules import assert_names, names, normal, scaled_gradient, sine, squash

X = normal(4, 6)


def scanned(f):
    return lambda x: lax.scan(lambda state, row: (f(state + row), None), x[0], x)[0]


TRANSFORMATIONS = {
    "none": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0, 0] < 9, f, jnp.exp, x),
    "all": lambda f: jax.jit(jax.vmap(lambda x: scanned(jax.checkpoint(f))(x.reshape(2, 3)))),
}


@pytest.mark.parametrize("how", TRANSFORMATIONS)
@pytest.mark.parametrize("faulty", ["sine", "squash"])
def test_the_faulty_one_of_two_rules_is_named(how, faulty):
    def make(factor):
        first, second = (sine(factor), squash()) if faulty == "sine" else (sine(), squash(factor))
        return lambda x: jnp.square(TRANSFORMATIONS[how](lambda x: second(first(x)))(x)).sum()

    assert names(assert_names(faulty, make, X).reports) == ["sine", "squash"]


def test_a_path_holds_the_name_and_the_line():
    run = gradoracle.check_rules(lambda x: sine()(x).sum(), X)
    assert list(run.reports) == [f"sine at rules.py:{sine().fun.__code__.co_firstlineno}"]


def test_a_rule_has_the_depth_of_its_first_call():
    first, second = sine(), squash()
    run = gradoracle.check_rules(lambda x: first(second(first(x))).sum(), X)
    by_depth = sorted(run._results.values(), key=lambda result: result.position)
    assert [result.path.split()[0] for result in by_depth] == ["sine", "squash"]


def test_a_function_that_has_been_differentiated_before_and_after_is_unchanged():
    loss = jax.jit(lambda x: scanned(sine(2))(x).sum())
    before = jax.grad(loss)(X)
    for _ in range(2):
        assert names(gradoracle.check_rules(loss, X).failures) == ["sine"]
    assert np.array_equal(jax.grad(loss)(X), before)
    assert "callback" not in str(jax.make_jaxpr(jax.grad(loss))(X))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64"])
def test_each_dtype(dtype):
    with jax.enable_x64(dtype == "float64"):
        x, fault = normal(32, 32, dtype=dtype), {"float64": 1 + 1e-9, "bfloat16": 1.05}
        loss = lambda f: jax.jit(lambda x: abs(sine(f)(x) + 2).sum())  # noqa: E731
        assert_names("sine", loss, x, fault=fault.get(dtype, 1.02))


@pytest.mark.parametrize("constant", [1.0039, 0.5019, 0.1443])
def test_a_constant_that_only_the_forward_rounds_is_not_blamed(constant):
    @jax.custom_vjp
    def scale(x):
        return constant * x

    scale.defvjp(
        lambda x: (scale(x), None), lambda _, g: ((constant * g.astype("f4")).astype(g.dtype),)
    )
    x = normal(128, 128, dtype="bfloat16")
    run = gradoracle.check_rules(lambda x: jnp.sin(scale(x)).sum(), x)
    assert run.ok, run


@pytest.mark.parametrize("how", ["none", "jit"])
def test_static_integer_key_and_pytree_arguments(how):
    def make(factor):
        @partial(jax.custom_vjp, nondiff_argnums=(0,))
        def dropped(rate, tree, rows, key):
            kept = jax.random.bernoulli(key, 1 - rate, (3, 6))
            return {"y": kept * tree["x"][rows] * tree["w"], "kept": kept}

        def forward(rate, tree, rows, key):
            return (out := dropped(rate, tree, rows, key)), (tree, rows, out["kept"])

        def backward(_, saved, g):
            tree, rows, g = *saved[:2], g["y"] * saved[2]
            x = jnp.zeros_like(tree["x"]).at[rows].add(g * tree["w"])
            return {"x": x, "w": factor * (g * tree["x"][rows]).sum(0)}, None, None

        dropped.defvjp(forward, backward)
        return TRANSFORMATIONS[how](lambda *inputs: jnp.sin(dropped(0.3, *inputs)["y"]).sum())

    inputs = {"x": X, "w": X[0]}, jnp.array([0, 2, 2]), jax.random.key(0)
    assert_names("dropped", make, *inputs)


def test_a_rule_that_closes_over_the_batch():
    def make(factor):
        def loss(w, batch):
            @jax.custom_vjp
            def weighted(w):
                return w * batch

            weighted.defvjp(lambda w: (w * batch, None), lambda _, g: (factor * g * batch,))
            return jnp.sin(weighted(w)).sum()

        return loss

    assert_names("weighted", make, X, X + 1)


def test_python_may_branch_on_values_outside_the_rules():
    assert_names("sine", lambda f: lambda x: sine(f)(x).sum() if x[0, 0] < 9 else x.sum(), X)


def test_symbolic_zeros_reach_the_rule_as_they_would_without_the_check():
    def make(factor):
        @jax.custom_vjp
        def pair(x, fixed):
            return x * fixed, jnp.exp(x)

        def forward(x, fixed):
            assert not fixed.perturbed
            return pair(x.value, fixed.value), fixed.value

        def backward(fixed, g):
            assert isinstance(g[1], SymbolicZero)
            return factor * g[0] * fixed, None

        pair.defvjp(forward, backward, symbolic_zeros=True)
        return lambda x: jnp.sin(pair(x, X + 1)[0]).sum()

    assert_names("pair", make, X)


def test_a_missing_gradient_and_a_forward_that_differs_from_the_function():
    missing, other = jax.custom_jvp(lambda x: 2 * x), jax.custom_vjp(lambda x: 2 * x)
    missing.defjvps(lambda t, y, x: jnp.zeros_like(t))
    other.defvjp(lambda x: (2 * x + 1, None), lambda _, g: (2 * g,))
    for rule, order in (missing, 1), (other, 0):
        (report,) = gradoracle.check_rules(lambda x, f=rule: f(x).sum(), X).reports.values()
        assert [found.order for found in report.findings] == [order]


def test_a_rule_inside_another_rule_takes_the_blame():
    def make(factor):
        @jax.custom_vjp
        def outer(x):
            return jnp.exp(sine(factor)(x))

        outer.defvjp(lambda x: (outer(x), x), lambda x, g: jax.vjp(outer.fun, x)[1](g))
        return jax.jit(lambda x: outer(x).sum())

    run = assert_names("sine", make, X)
    assert [report.ok for report in run.reports.values()] == [False, False]
    assert "\n  sine at" in repr(run)


def test_one_wrong_call_among_thousands():
    def make(factor):
        @jax.custom_vjp
        def damp(x, turn):
            return 0.999 * x

        damp.defvjp(
            lambda x, turn: (0.999 * x, turn),
            lambda turn, g: (jnp.where(turn == 700, factor, 1) * 0.999 * g, None),
        )
        return lambda x: lax.fori_loop(0, 2000, lambda turn, x: damp(x, turn), x).sum()

    assert_names("damp", make, X[0])


def test_a_rule_outside_the_backward_pass_is_left_out():
    def loss(x):
        unused = lax.stop_gradient(squash(2)(x)) + squash(2)(X)
        return (sine()(x) * unused + lax.cond(x[0, 0] < 9, jnp.cos, squash(2), x)).sum()

    run = gradoracle.check_rules(loss, X)
    assert run.ok and names(run.reports) == ["sine"]


def test_nothing_passes_unchecked():
    run = gradoracle.check_rules(lambda x: (0 * sine(2)(x) + squash()(x)).sum(), X)
    assert not run.ok and not run.failures and names(run.unchecked) == ["sine"]
    run = gradoracle.check_rules(lambda x: jnp.sin(x).sum(), X)
    assert not run.ok and "no custom_vjp or custom_jvp" in repr(run)


def test_jaxs_own_rules_pass():
    activations = jax.nn.relu, jax.nn.softplus, jax.nn.relu6
    for dtype in "float32", "bfloat16":
        x = normal(16, 16, dtype=dtype).at[0, 0].set(0)
        run = gradoracle.check_rules(lambda x: sum(f(3 * x).sum() for f in activations), x)
        assert run.ok and len(run.reports) == 3, run


def test_custom_gradient_and_custom_root():
    def doubling(factor):
        @jax.custom_gradient
        def double(x):
            return 2 * x, lambda g: factor * 2 * g

        return lambda x: jnp.sin(double(x)).sum()

    def rooting(factor):
        def root(a):
            divide = lambda linear, y: factor * y / linear(1.0)  # noqa: E731
            return lax.custom_root(lambda y: y * y - a, 1.0, lambda _, y: jnp.sqrt(a), divide)

        return root

    assert_names("double", doubling, X)
    assert_names(
        "_custom_root" if jax.__version_info__ < (0, 12) else "CustomRoot", rooting, jnp.float32(2)
    )
    for make, x in (doubling, X), (rooting, jnp.float32(2)):
        assert not gradoracle.gradcheck(make(1.02), x, raise_exception=False).ok


def test_a_rule_that_is_meant_to_differ_is_declared():
    def make(factor):
        @jax.custom_vjp
        def quantize(x):
            return jnp.round(x)

        quantize.defvjp(lambda x: (quantize(x), None), lambda _, g: (factor * g,))
        return jax.jit(lambda x: jax.vmap(lambda x: sine()(quantize(x)))(x).sum())

    run = gradoracle.check_rules(make(1), X)
    assert names(run.failures) == ["quantize"] and "reference={'quantize'" in repr(run)
    reference = {"quantize": lambda x: x + lax.stop_gradient(jnp.round(x) - x)}
    assert_names("quantize", make, X, reference=reference)


def test_gradient_clipping_passes_until_it_clips_and_can_be_left_out():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def loss(x, scale):
        return scale * sine()(clipped(x)).sum()

    assert gradoracle.check_rules(loss, (X, 0.5)).ok
    assert names(gradoracle.check_rules(loss, (X, 5)).failures) == ["clipped"]
    run = gradoracle.check_rules(loss, (X, 5), reference={clipped: None})
    assert run.ok and names(run.reports) == ["sine"]


@pytest.mark.parametrize("kind", ["callback", "numpy"])
def test_an_opaque_rule_asks_for_its_reference(kind):
    def make(factor):
        @partial(jax.custom_vjp, nondiff_argnums=(1,))
        def power(x, n):
            if kind == "numpy":
                return jnp.asarray(np.asarray(x) ** n)
            return jax.pure_callback(lambda x: np.asarray(x) ** n, jax.typeof(x), x)

        power.defvjp(
            lambda x, n: (power(x, n), x), lambda n, x, g: (factor * g * n * x ** (n - 1),)
        )
        return lambda x: power(x, 3).sum()

    run = gradoracle.check_rules(make(1), X)
    assert not run.ok and "reference={'power'" in "".join(run.unchecked.values())
    assert_names("power", make, X, reference={"power": lambda x, n: x**n})


def test_a_gradient_penalty_and_forward_mode_inside_the_loss():
    def penalty(factor):
        return lambda x: jnp.square(jax.grad(lambda x: (x * squash(factor)(x)).sum())(x)).sum()

    def jacobian(factor):
        return lambda x: jnp.square(jax.jacfwd(lambda x: x * squash(factor)(x))(x[0])).sum()

    assert_names("squash", penalty, X)
    assert_names("squash", jacobian, X)


def test_a_failure_is_saved_and_shown(tmp_path):
    run = gradoracle.check_rules(lambda x: jnp.exp(sine(1.02)(x)).sum(), X)
    file = run.save(run.failures[0], tmp_path / "sine.safetensors")
    assert fixtures.verify(file, candidate=sine(), framework="jax").ok
    assert not fixtures.verify(file, candidate=sine(1.02), framework="jax").ok
    page = run.write_html(tmp_path / "rules.html").read_text()
    assert run.failures[0] in page and "Rules: 1 wrong" in page


def test_bad_arguments():
    with pytest.raises(TypeError, match="scalar"):
        gradoracle.check_rules(sine(), X)
    with pytest.raises(ValueError, match="floating-point array"):
        gradoracle.check_rules(jnp.sum, (jnp.arange(3),))
    with pytest.raises(TypeError, match="reference must map"):
        gradoracle.check_rules(jnp.sum, X, reference=jnp.sin)
    assert not gradoracle.check_rules(lambda x: scaled_gradient(2)(x).sum(), X).ok


def test_an_input_that_jax_cannot_differentiate_hides_no_other():
    def make(factor):
        first, second = squash(), sine(factor)
        return lambda a, labels, b: (first(a) + second(b)).sum() * np.asarray(labels).mean()

    assert_names("sine", make, X, np.ones(4, np.float32), X + 1)


def test_a_rule_is_not_blamed_for_a_nan_that_it_is_sent():
    rule = sine()
    run = gradoracle.check_rules(lambda x: jnp.where(x > 0, jnp.sqrt(rule(x)), 0).sum(), (X,))
    assert not run.failures and "cotangent is not finite" in str(run.unchecked)


def test_leaving_out_a_rule_leaves_in_another_of_its_name():
    @jax.custom_vjp
    def planted(x):
        return jnp.round(x)

    planted.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
    other = scaled_gradient(2)
    run = gradoracle.check_rules(
        lambda x: (planted(x) + other(x)).sum(), (X,), reference={planted: None}
    )
    (path,) = run.failures
    assert path.startswith("planted at rules.py")
