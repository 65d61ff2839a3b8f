"""Integer outputs, inputs that must not change silently, and what counts as unsupported."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas

from gradoracle import compare, fixtures, from_torch
from tests.kernels import DTYPES, causes, kernel
from tests.routes.routes import forced

X = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
EXACT = {
    "argmax": (lambda x: x.argmax(-1), lambda x: x.argmax(-1), lambda x: x.argmin(-1)),
    "off by one": (lambda x: x.argmax(-1), lambda x: x.argmax(-1), lambda x: x.argmax(-1) + 1),
    "mask": (lambda x: x * x > 1, lambda x: x * x > 1, lambda x: x > 1),
    "levels": (
        lambda x: (x * 7.3).astype(int),
        lambda x: (x * 7.3).long(),
        lambda x: (x * 7.3).round().long(),
    ),
    "rounded": (
        lambda x: jnp.round(x * 7.3).astype(int),
        lambda x: (x * 7.3).round().long(),
        lambda x: (x * 7.3).long(),
    ),
    "order": (
        lambda x: jnp.argsort(jnp.exp(x)),
        lambda x: x.exp().argsort(),
        lambda x: x.argsort(descending=True),
    ),
    "top k": (
        lambda x: jax.lax.top_k(jax.nn.softmax(x), 8)[1],
        lambda x: x.softmax(-1).topk(8).indices,
        lambda x: x.abs().topk(8).indices,
    ),
}


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_integer_and_boolean_outputs_are_compared(name, dtype):
    definition, sound, faulty = (lambda x, f=f: (x * x, f(x)) for f in EXACT[name])
    report = compare(definition, [X.to(dtype)], candidate=sound)
    assert report.ok and not report.notes, report
    report = compare(definition, [X.to(dtype)], candidate=faulty)
    assert causes(report) == {"forward"}, report


@pytest.mark.parametrize("index", range(-1, 8))
def test_any_of_the_tied_indices_will_do_and_none_between_them(index):
    x = torch.tensor([0.0, 2, 1, 2, 1.98, 2, -1]).bfloat16()
    report = compare(
        lambda x: (x * x, x.argmax()), [x], candidate=lambda x: (x * x, torch.tensor(index))
    )
    assert report.verdict == ("pass" if index in (1, 3, 5) else "wrong")


def shuffled(x):
    """A top-k that takes tied elements in another order."""
    order = X.flip(0).argsort().numpy()
    indices = jax.lax.top_k(jnp.take_along_axis(jnp.tanh(x), order, 1), 8)[1]
    return x * x, jnp.take_along_axis(order, indices, 1)


RANKINGS = {
    "top k": lambda x: x.topk(8).indices,
    "shuffled": lambda x: x.topk(8).indices,
    "least": lambda x: x.T.topk(8, 0, largest=False).indices.T,
    "descending": lambda x: x.argsort(descending=True)[:, :8],
}
MISTAKES = {
    "none": lambda k: k,
    "twice": lambda k: torch.cat([k[:, :1], k[:, :-1]], 1),
    "one stranger": lambda k: k.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(0)),
}


@pytest.mark.parametrize("route", ["plain", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RANKINGS)
def test_an_index_in_a_crowd_is_judged_by_its_score(name, route):
    x, rank = (2 * X).round().clamp(-3, 3).bfloat16(), RANKINGS[name]
    x[:, 0] = 0
    definition = shuffled if name == "shuffled" else from_torch(lambda x: (x * x, rank(x.tanh())))
    for mistake, change in MISTAKES.items():

        def kernel(x, change=change):  # It breaks ties from the other end.
            return x * x, change(299 - rank(x.flip(1).tanh()))

        with forced(route) if route == "compiled" else nullcontext():
            report = compare(definition, [x], candidate=kernel)
        assert report.verdict == ("pass" if mistake == "none" else "wrong"), (mistake, report)


def test_an_index_that_cannot_be_traced_to_its_score_is_no_pass_between_ties(tmp_path):
    x = torch.tensor([0.0, 2, 1, 2, -1])
    fixtures.write(path := tmp_path / "case.safetensors", lambda x: (x * x, x.argmax()), [x])
    for index, verdict in (1, "pass"), (2, "inconclusive"):
        options = {"candidate": lambda x, k=index: (x * x, torch.tensor(k)), "framework": "torch"}
        assert fixtures.verify(path, **options).verdict == verdict
        assert compare(lambda x: (x * x, x.argmax() % 7), [x], **options).verdict == verdict


def test_indices_that_the_recording_takes_from_pytorch_are_compared_too():
    definition = from_torch(lambda x: x.cummax(-1))
    assert (report := compare(definition, [X])) and not report.notes
    faulty = compare(definition, [X], candidate=lambda x: (x.cummax(-1)[0], x.cummin(-1)[1]))
    assert faulty.verdict == "inconclusive"


def test_integer_outputs_that_only_one_side_has():
    report = compare("square", [X], candidate=lambda x: (x * x, x > 0))
    assert report.ok and "return them from the definition" in str(report)
    assert causes(compare(lambda x: (x * x, x > 0), [X], candidate=torch.square)) == {"shape"}


def test_a_wider_output_needs_no_note():
    report = compare("sin", [X.bfloat16()], candidate=lambda x: x.float().sin())
    assert report.ok and not report.notes


@pytest.mark.filterwarnings("ignore:.*(experimental|beta|prototype)")
@pytest.mark.parametrize(
    ("word", "convert"),
    [
        ("sparse", torch.Tensor.to_sparse),
        ("sparse", torch.Tensor.to_sparse_csr),
        ("complex32", torch.Tensor.chalf),
        ("nested", lambda x: torch.nested.nested_tensor(list(x))),
    ],
)
def test_an_input_that_would_be_converted_is_refused_by_name(word, convert):
    with pytest.raises(TypeError, match=word):
        compare("sin", [convert(X)])


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_a_kernels_own_bug_is_not_unsupported(dtype):
    faulty = kernel(lambda x: x.softmax(-1), lambda g, y, x: g * x.long().softmax(-1))
    with pytest.raises(RuntimeError, match="Long"):
        compare("softmax", [X.to(dtype)], candidate=faulty)


def test_a_jax_kernels_own_bug_is_not_unsupported():
    with pytest.raises(TypeError, match="int32"):
        compare("sin", [X.numpy()], candidate=lambda x: jax.lax.sin(x.astype(jnp.int32)))


@torch.library.custom_op("gradoracle_tests::slope", mutates_args=())
def slope(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return g * x.cos()


def jax_sine(backward):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (backward(g, x),))
    return f


def in_pallas(g, x):
    def body(g, x, out):
        out[...] = g[...] * jnp.cos(x[...])

    return pallas.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(g, x)


def in_a_callback(g, x):
    return jax.pure_callback(lambda g, x: np.asarray(g) * np.cos(x), x, g, x)


FIRST_ORDER_ONLY = {
    "custom operator": ("torch", kernel(torch.sin, lambda g, y, x: slope(g, x))),
    "NumPy": ("torch", kernel(torch.sin, lambda g, y, x: g * torch.tensor(np.cos(x.numpy())))),
    "Pallas": ("jax", jax_sine(in_pallas)),
    "callback": ("jax", jax_sine(in_a_callback)),
}


@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
def test_a_missing_higher_derivative_is_unsupported_and_lower_orders_are_judged(name):
    framework, candidate = FIRST_ORDER_ONLY[name]
    report = compare("sin", [X[0, :8].numpy()], candidate=candidate, framework=framework, order=2)
    assert report.verdict == "unsupported"
    assert [check.verdict for check in report.checks if check.order < 2] == ["pass", "pass"]


class Sine(torch.autograd.Function):
    pass


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (lambda x: None, "returned None, not an array of torch; is a return statement missing"),
        (lambda x: x.sin()[0].tolist(), "returned a list of float, not an array of torch$"),
        (lambda x: "done", "returned a value of type str"),
        (lambda x: x.detach().sin().numpy(), "numpy.ndarray, not an array of torch; no gradient"),
        (lambda x: (x.sin(), jnp.ones(3)), "type jax.*, not an array of torch"),
        (Sine, "pass its .apply"),
    ],
)
def test_a_result_of_the_wrong_type_is_named(candidate, message):
    with pytest.raises(TypeError, match=message):
        compare("sin", [X], candidate=candidate)


def test_a_numpy_pair_that_returns_lists_is_told_so():
    x = X[0].numpy()
    report = compare("sin", [x], candidate=(lambda x: np.sin(x).tolist(), np.multiply))
    assert report.verdict == "wrong" and "not as a list of numbers" in str(report)
    with pytest.raises(ValueError, match=r"returned 300 for 1 \(a list of float\)"):
        compare("sin", [x], candidate=(np.sin, lambda v, x: (v * np.cos(x)).tolist()))
