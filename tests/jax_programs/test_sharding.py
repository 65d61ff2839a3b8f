"""Sharded inputs, and `shard_map` with its collectives, on two CPU devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradoracle
from tests.jax_programs.rules import assert_names, assert_tells_apart, check, names, normal, sine

X, W = normal(4, 6), normal(6, 4, seed=1)


def mesh_of(shape=(2,), axes=("i",), kind=AxisType.Auto):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, axes, axis_types=(kind,) * len(axes))


def mapped(body, in_specs, out_specs, **options):
    return jax.shard_map(body, mesh=mesh_of(), in_specs=in_specs, out_specs=out_specs, **options)


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "i") * x,
    "pmean": lambda x: lax.pmean(x, "i") * x,
    "pmax": lambda x: jax.nn.relu(x) * (lax.pmax(jnp.int32(x > 0), "i") + lax.axis_index("i")),
    "all_gather": lambda x: lax.all_gather(x, "i", axis=1) * x[:, None],
    "tiled all_gather": lambda x: lax.all_gather(x, "i", axis=1, tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
    "untiled psum_scatter": lambda x: lax.psum_scatter(x, "i"),
    "all_to_all": lambda x: lax.all_to_all(x, "i", 1, 0, tiled=True),
    "untiled all_to_all": lambda x: lax.all_to_all(x, "i", 0, 0),
    "ppermute": lambda x: lax.ppermute(x, "i", [(0, 1)]) + x,
    "in a scan": lambda x: lax.scan(
        lambda y, _: (lax.ppermute(y, "i", [(0, 1), (1, 0)]) * x, None), x, None, 3
    )[0],
    "under vmap": jax.vmap(lambda x: lax.psum(x, "i") * x),
    "groups": lambda x: lax.all_gather(x, "i", axis_index_groups=[[1], [0]]),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_has_its_meaning(name):
    report = check(mapped(lambda x: COLLECTIVES[name](jnp.sin(x)), P("i"), P("i")), X)
    assert report.ok, report


@pytest.mark.parametrize("reference", [None, lambda x, w: jnp.sin(x) @ w], ids=["own", "plain"])
def test_a_sharded_product(reference):
    def make(factor):
        body = lambda x, w: lax.psum(sine(factor)(x) @ w, "i")  # noqa: E731
        return jax.jit(mapped(body, (P(None, "i"), P("i")), P()))

    assert_tells_apart(make, X, W, reference=reference)


def column_parallel(sums):
    """x is on every device, so its gradient needs one psum."""

    @jax.custom_vjp
    def product(x, w):
        return x @ w

    def backward(saved, g):
        of_x = g @ saved[1].T
        for _ in range(sums):
            of_x = lax.psum(of_x, "i")
        return (of_x if sums else lax.psum(of_x * (lax.axis_index("i") == 0), "i")), saved[0].T @ g

    product.defvjp(lambda x, w: (x @ w, (x, w)), backward)
    return jax.jit(mapped(product, (P(), P(None, "i")), P(None, "i")))


@pytest.mark.parametrize("sums", [0, 2], ids=["missing", "doubled"])
def test_a_missing_and_a_doubled_psum_in_a_backward_pass(sums):
    assert_tells_apart(column_parallel, X, W, fault=sums)

    def loss(sums):
        return lambda x, w: jnp.sin(column_parallel(sums)(x, w)).sum()

    assert_names("product", loss, X, W, fault=sums)


@pytest.mark.parametrize("sums", [0, 2], ids=["missing", "doubled"])
def test_a_missing_and_a_doubled_psum_without_check_vma(sums):
    def make(sums):
        def body(x, w):
            y = x @ w
            for _ in range(sums):
                y = lax.psum(y, "i")
            return y

        return jax.jit(mapped(body, (P(None, "i"), P("i")), P(), check_vma=False))

    assert_tells_apart(make, X, W, fault=sums, reference=jnp.matmul)


@pytest.mark.parametrize("check_vma", [True, False])
def test_check_rules_inside_shard_map(check_vma):
    def make(factor):
        @jax.custom_vjp
        def gather(x):
            return lax.all_gather(x, "i", tiled=True)

        backward = lambda _, g: (factor * lax.psum_scatter(g, "i", tiled=True),)  # noqa: E731
        gather.defvjp(lambda x: (gather(x), None), backward)

        def body(x):
            layer = lambda y, _: (sine()(gather(y) * x[:1])[1:3] + y, None)  # noqa: E731
            return lax.psum(lax.scan(layer, x, None, 3)[0].sum(), "i")

        return jax.jit(mapped(body, P("i"), P(), check_vma=check_vma))

    assert names(assert_names("gather", make, X).reports) == ["gather", "sine"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "rows", [4, pytest.param(2**17, marks=pytest.mark.slow)], ids=["small", "large"]
)
def test_the_candidate_gets_sharded_inputs(kind, rows):
    sharding, seen = NamedSharding(mesh_of(kind=kind), P("i")), []

    def make(factor):
        def function(x, w):
            y = sine(factor)(x) @ w
            jax.debug.inspect_array_sharding(x, callback=seen.append)
            return y

        return jax.jit(function)

    x = jax.device_put(normal(rows, 6), sharding)
    with jax.set_mesh(sharding.mesh if kind is AxisType.Explicit else None):
        assert_tells_apart(make, x, np.asarray(W))
    assert seen and all(own.shard_shape(x.shape) == (rows // 2, 6) for own in seen)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mesh_of_two_axes_that_is_set_globally(kind):
    mesh = mesh_of((1, 2), ("data", "model"), kind)

    def make(factor):
        @partial(jax.shard_map, in_specs=P(("model", "data")), out_specs=P())
        def total(x):
            return lax.psum(sine(factor)(x), ("data", "model"))

        return total

    with jax.set_mesh(mesh):
        x = jax.device_put(np.asarray(X), P(("model", "data")))
        assert_tells_apart(make, x, order=2)
        assert_names("sine", lambda f: jax.jit(lambda x: jnp.exp(make(f)(x)).sum()), x)
        assert gradoracle.check_grads(make(1), (x,), 1, ["rev"])


def test_pmap():
    assert_tells_apart(lambda f: jax.pmap(lambda x: lax.psum(sine(f)(x), "i") * x, "i"), X[:2])
