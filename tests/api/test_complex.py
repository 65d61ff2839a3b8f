"""Complex gradients in each framework's convention, and factorisations that are not unique."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradoracle import compare, reference

torch = pytest.importorskip("torch")

Z = np.array([0.3 + 0.8j, -1.2 + 0.4j, 0.7 - 1.5j, -0.4 - 0.2j])
V = np.array([1 - 2j, 0.5j, -1.0, 0.25 + 1j])
DTYPES = ["complex64", "complex128"]


def test_reference_of_a_holomorphic_function_is_its_derivative():
    found = reference(jnp.sin, [Z], order=3, cotangents=[V, V])
    assert found.value.dtype == found.grad().dtype == np.complex128
    assert_allclose(found.grad(1), V * np.cos(Z), rtol=1e-14)
    assert_allclose(found.grad(2), -V * V * np.sin(Z), rtol=1e-14)
    assert_allclose(found.grad(3), -V * V * np.cos(Z), rtol=1e-14)


def test_reference_of_a_real_loss_is_the_conjugate_of_its_steepest_ascent():
    assert_allclose(reference("abs", [Z]).grad(), Z.conj() / abs(Z), rtol=1e-14)
    found = reference(lambda z: jnp.sum(abs(z) ** 2), [Z], order=2, cotangents=[None, V])
    assert_allclose(found.grad(1), 2 * Z.conj(), rtol=1e-14)
    assert_allclose(found.grad(2), 2 * V.conj(), atol=1e-14)


def test_a_real_input_gets_a_real_gradient():
    found = reference("multiply", [Z.real, Z], cotangents=[V])
    assert found.grad(wrt=0).dtype == np.float64
    assert_allclose(found.grad(wrt=0), (V * Z).real)
    assert_allclose(found.grad(wrt=1), V * Z.real)


FUNCTIONS = {
    "holomorphic": lambda xp, z, x: xp.exp(z * x) / (z + 3) + xp.sqrt(z) * xp.tanh(z),
    "conjugating": lambda xp, z, x: z * xp.conj(z * z) * x + xp.angle(z),
    "real loss": lambda xp, z, x: xp.sum(xp.abs(xp.fft.fft(z * x)) ** 3),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_passes_in_its_convention(name, dtype):
    z = torch.tensor(Z.astype(dtype))
    report = compare(
        lambda z, x: FUNCTIONS[name](jnp, z, x),
        [z, z.imag.flip(0)],
        candidate=lambda z, x: FUNCTIONS[name](torch, z, x),
        order=3 if dtype == "complex64" else 2,
        mode="both",
    )
    assert report.ok, report


@pytest.mark.parametrize("dtype", DTYPES)
def test_jax_passes_in_its_convention(dtype):
    z = Z.astype(dtype)
    report = compare(lambda z, x: jnp.sin(z) * abs(z) * x, [z, z.imag], order=2, mode="both")
    assert report.ok, report


def square_with(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Square.apply


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cotangents", [None, [V], [np.ones(4)]])
def test_a_missing_conjugate_is_wrong_in_pytorch(dtype, cotangents):
    def verdict(backward):
        z, kernel = torch.tensor(Z.astype(dtype)), square_with(backward)
        return compare("square", [z], candidate=kernel, order=2, cotangents=cotangents).verdict

    assert verdict(lambda g, z: 2 * g * z.conj()) == "pass"
    assert verdict(lambda g, z: 2 * g * z) == "wrong"
    assert verdict(lambda g, z: 2 * (g * z).conj()) == "wrong"


def test_a_finding_expects_what_the_framework_should_give():
    kernel = square_with(lambda g, z: 2 * g * z)
    (finding,) = compare("square", [torch.tensor(Z)], candidate=kernel, cotangents=[V]).findings
    assert finding.expected == pytest.approx((2 * V * Z.conj())[finding.index])


def test_pytorchs_conjugate_is_wrong_in_jax():
    square = jax.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), lambda z, g: (2 * g * z.conj(),))
    assert compare("square", [Z.astype("complex64")], candidate=square).verdict == "wrong"


def test_a_lazily_conjugated_tensor_is_read_as_its_values():
    assert compare("exp", [torch.tensor(Z).conj()], order=2).ok


def hermitian(dtype):
    real, imag = np.random.default_rng(0).normal(size=(2, 4, 4))
    a = real + 1j * imag if "complex" in dtype else real
    return torch.tensor((a @ a.conj().T + 2 * np.eye(4)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", ["cholesky", "eigh", "eigvalsh", "qr", "svd"])
def test_factorisations_pass_as_operators_and_as_plain_candidates(name, dtype):
    a = hermitian(dtype) / 8  # PyTorch's complex SVD loses digits with the square of the scale.
    for candidate in (None, getattr(torch.linalg, name)):
        report = compare(name, [a], candidate=candidate, order=2, mode="both")
        assert report.ok, report


def test_a_vector_of_another_phase_passes_and_a_different_vector_does_not():
    def turned(a):
        values, vectors = torch.linalg.eigh(a)
        return values, vectors * torch.exp(1j * values)

    def frozen(a):
        values, vectors = torch.linalg.eigh(a)
        return values, vectors.detach()

    assert compare("eigh", [hermitian("complex64")], candidate=turned).ok
    assert compare("eigh", [hermitian("complex64")], candidate=frozen).verdict == "wrong"
