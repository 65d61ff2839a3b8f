"""Forward mode, alone and beside reverse mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradoracle import compare

torch = pytest.importorskip("torch")

X = np.array([0.3, -1.1, 2.0, 0.7], np.float32)


def torch_product(jvp):
    """a · b, with a right backward."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.save_for_forward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g * b.conj(), g * a.conj()

    if jvp:
        Product.jvp = staticmethod(lambda ctx, da, db: jvp(*ctx.saved_tensors, da, db))
    return Product.apply


def check_product(jvp, mode, x=X):
    inputs = [torch.tensor(x), torch.tensor(x[::-1].copy())]
    return compare("multiply", inputs, candidate=torch_product(jvp), mode=mode)


@pytest.mark.parametrize("mode", ["forward", "both"])
def test_a_right_jvp_passes(mode):
    assert check_product(lambda a, b, da, db: da * b + a * db, mode).ok


@pytest.mark.parametrize("mode", ["forward", "both"])
def test_a_wrong_jvp_is_found_with_its_mode_and_input(mode):
    def jvp(a, b, da, db):
        return da * b + b * db

    assert check_product(jvp, "reverse").ok
    report = check_product(jvp, mode)
    assert report.verdict == "wrong"
    assert [(f.order, f.mode, f.wrt) for f in report.findings] == [(1, "forward", 1)]


def test_a_missing_jvp_is_unsupported():
    assert check_product(None, "both").verdict == "unsupported"
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    assert compare("sin", [X], candidate=sine, mode="forward").verdict == "unsupported"


def test_a_jvp_is_never_conjugated():
    z = (X + 1j * X[::-1]).astype(np.complex64)
    assert check_product(lambda a, b, da, db: da * b + a * db, "both", z).ok
    report = check_product(lambda a, b, da, db: da * b.conj() + a.conj() * db, "both", z)
    assert report.verdict == "wrong"
    assert {f.mode for f in report.findings} == {"forward"}


def jax_sine(slope):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda t, _, x: t * slope(x))
    return sine


def test_a_wrong_custom_jvp_is_wrong_in_both_modes():
    assert compare("sin", [X], candidate=jax_sine(jnp.cos), mode="both", order=3).ok
    report = compare("sin", [X], candidate=jax_sine(lambda x: 1.05 * jnp.cos(x)), mode="both")
    assert report.verdict == "wrong"
    assert {f.mode for f in report.findings} == {"forward", "reverse"}


def test_a_detached_slope_shows_only_at_order_two():
    frozen = jax_sine(lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    assert compare("sin", [X], candidate=frozen, mode="forward").ok
    report = compare("sin", [X], candidate=frozen, mode="forward", order=2)
    assert report.verdict == "wrong"
    assert [f.order for f in report.findings] == [2]


def test_kinks_and_ties_take_any_valid_side():
    tied = torch.tensor([0.0, 2.0, 2.0, -1.0])
    assert compare("relu", [tied], mode="both").ok
    for candidate in (torch.max, lambda x: x[1], lambda x: x[2]):
        assert not compare(jnp.max, [tied], candidate=candidate, mode="both").findings


def test_pytorch_has_no_right_second_jvp_of_solve():
    a, b = torch.tensor([[2.0]]), torch.tensor([1.0])
    assert compare("solve", [a, b], mode="both").ok
    assert compare("solve", [a, b], mode="forward", order=2).verdict == "wrong"
    assert compare("solve", [a, b], candidate=lambda a, b: b / a[0], mode="forward", order=2).ok


def test_cotangents_are_refused_in_forward_mode():
    with pytest.raises(ValueError, match="forward mode draws its tangents"):
        compare("sin", [X], mode="forward", cotangents=[X])
