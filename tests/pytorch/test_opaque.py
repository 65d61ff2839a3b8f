"""A forward that cannot be traced is never taken for a constant."""

import ctypes
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradoracle
from tests.kernels import kernel, randn


def unseen(x):
    """A tensor's memory as a C++ extension has it, without a call that Python could notice."""
    with torch._C.DisableTorchFunction():
        kind = ctypes.c_double if x.dtype == torch.float64 else ctypes.c_float
        return np.ctypeslib.as_array((kind * x.numel()).from_address(x.data_ptr()))


def into_empty(x):
    x = x.contiguous()
    unseen(out := torch.empty_like(x))[:] = unseen(x) ** 2
    return out


def over_a_copy(x):
    unseen(out := x.clone())[:] **= 2
    return out + 0 * x


WORKSPACE = {dtype: torch.zeros(3, dtype=dtype) for dtype in (torch.float32, torch.float64)}


def through_a_workspace(x):
    x = x.contiguous()
    unseen(WORKSPACE[x.dtype])[:] = unseen(x)
    return WORKSPACE[x.dtype] * x


@torch.library.custom_op("gradoracle_tests::numpy_square", mutates_args=())
def numpy_square(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 2)


SQUARES = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy() ** 2),
    "list": lambda x: x * x.new_tensor(x.tolist()),
    "item": lambda x: torch.stack([v * v.item() for v in x]),
    "own memory": lambda x: torch.from_numpy(unseen(y := x.contiguous()) * unseen(y)),
    "empty": into_empty,
    "copy": over_a_copy,
    "workspace": through_a_workspace,
    "bits": lambda x: x * x.contiguous().view(torch.int32).clone().view(x.dtype),
    "custom_op": numpy_square,
}


def point(dtype):
    return torch.tensor([0.5, -1.25, 2.0], dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("name", ["item", "list"])
def test_python_numbers_are_followed_in_a_narrow_dtype(name):
    def check(factor):
        function = kernel(SQUARES[name], lambda g, _, x: factor * g * x)
        return gradoracle.gradcheck(function, point(torch.float32), raise_exception=False).verdict

    assert [check(2), check(1), check(2.1)] == ["pass", "wrong", "wrong"]


@pytest.mark.parametrize("name", [name for name in SQUARES if name not in ("item", "list")])
def test_a_narrow_dtype_asks_for_a_reference(name):
    function = kernel(SQUARES[name], lambda g, _, x: 2 * g * x)
    for _ in range(2):  # The second call finds a cache, and memory that holds the right answer.
        with pytest.raises(ValueError, match="reference="):
            gradoracle.gradcheck(function, point(torch.float32))
    assert gradoracle.gradcheck(function, point(torch.float32), reference=torch.square).ok


@pytest.mark.parametrize("name", ["numpy", "item", "empty"])
def test_float64_falls_back_on_differences(name):
    def check(factor):
        function = kernel(SQUARES[name], lambda g, _, x: factor * g * x)
        return gradoracle.gradcheck(function, point(torch.float64), raise_exception=False)

    assert check(2).ok and not check(2).notes
    assert ("finite differences" in str(check(1))) == (name != "item")  # `item` is recorded.
    assert [check(factor).verdict for factor in (0, 1, 2.00001)] == ["wrong"] * 3


def sine(second=1.0, forward=1.0):
    cosine = kernel(torch.cos, lambda g, _, x: -second * g * x.sin())

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return torch.from_numpy(np.sin(x.numpy(force=True)))

        @staticmethod
        def backward(ctx, g):
            return g * cosine(ctx.saved_tensors[0]).conj()

        @staticmethod
        def jvp(ctx, t):
            return forward * t * ctx.saved_tensors[0].cos()

    return Sine.apply


def test_differences_at_order_two_in_forward_mode_and_of_complex_numbers():
    x, quiet = point(torch.float64), {"raise_exception": False}
    assert gradoracle.gradgradcheck(sine(), x).ok
    assert {f.order for f in gradoracle.gradgradcheck(sine(second=1.01), x, **quiet).findings} == {
        2
    }
    z = (x.detach() * (1 + 0.5j)).requires_grad_()
    assert gradoracle.gradcheck(sine(), z, check_forward_ad=True).ok
    report = gradoracle.gradcheck(sine(forward=1.01), x, check_forward_ad=True, **quiet)
    assert {f.mode for f in report.findings} == {"forward"}


def test_differences_respect_what_has_no_gradient():
    class WithNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mark_non_differentiable(norm := x.norm())
            return SQUARES["numpy"](x), norm

        @staticmethod
        def backward(ctx, g, _):
            return 2 * g * ctx.saved_tensors[0]

    assert gradoracle.gradcheck(WithNorm.apply, point(torch.float64)).ok

    def stopped(x):
        return WithNorm.apply(x * x.detach())

    assert gradoracle.gradcheck(stopped, point(torch.float64), raise_exception=False).findings
    with pytest.raises(ValueError, match="reference="):  # Differences would ignore the stop.
        gradoracle.gradcheck(stopped, point(torch.float64), reference=stopped)


def test_many_elements_are_checked_along_directions():
    def check(change):
        function = kernel(SQUARES["numpy"], lambda g, _, x: change(2 * g * x))
        x = randn(100, 100).double().requires_grad_()
        return gradoracle.gradcheck(function, x, raise_exception=False)

    def one_element(gradient):
        gradient[3, 5] *= 1.01
        return gradient

    sound = check(torch.clone)
    assert sound.ok and sound.power < 1e-6
    assert check(one_element).verdict == "wrong"
    (scaled,) = check(lambda gradient: gradient * (1 + 2 * sound.power)).findings
    assert scaled.order == 1


def test_what_cannot_be_recorded_is_named_with_its_line():
    def padded(x):
        return torch.nested.as_nested_tensor([x[:1], x[1:]]).to_padded_tensor(0.0).sin()

    with pytest.raises(ValueError, match=rf"test_opaque.py:{padded.__code__.co_firstlineno + 1}\b"):
        gradoracle.gradcheck(padded, point(torch.float32))
    assert gradoracle.gradcheck(padded, point(torch.float64)).ok


def test_float32_inside_an_opaque_forward_is_not_blamed():
    def forward(x):
        return torch.from_numpy(np.sin(x.numpy(force=True).astype(np.float32))).double()

    function = kernel(forward, lambda g, _, x: g * x.cos())
    report = gradoracle.gradcheck(function, point(torch.float64), raise_exception=False)
    assert report.verdict in ("pass", "inconclusive")


def test_differences_on_a_jump_prove_nothing():
    floor = kernel(lambda x: torch.from_numpy(np.floor(x.numpy(force=True))), lambda g, *_: 5 * g)
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    assert gradoracle.gradcheck(floor, x, raise_exception=False).verdict == "inconclusive"


def test_an_unknown_operator_is_named_with_its_line():
    line = inspect.currentframe().f_lineno + 1
    function = kernel(lambda x: torch.special.airy_ai(x), lambda g, *_: g)
    with pytest.raises(ValueError, match=rf"aten\.special_airy_ai.* at .*test_opaque.py:{line}\b"):
        gradoracle.reference(gradoracle.from_torch(function), [[0.5]])


def test_what_the_outputs_do_not_need_may_be_opaque():
    def forward(x):
        if x.abs().max().item() > 100:
            raise OverflowError
        into_empty(x)
        return x.square()

    assert gradoracle.gradcheck(kernel(forward, lambda g, _, x: 2 * g * x), point(torch.float32))


def test_a_callback_in_jax():
    def check(factor, dtype):
        def call(x):
            return jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        square = jax.custom_vjp(call if dtype == np.float32 else lambda x: jnp.square(np.array(x)))
        square.defvjp(lambda x: (x * x, x), lambda x, g: (factor * g * x,))
        return gradoracle.gradcheck(square, np.array([0.5, 2.0], dtype), raise_exception=False)

    assert check(2, np.float64).ok and check(2.001, np.float64).verdict == "wrong"
    with pytest.raises(ValueError, match=r"pure_callback.*reference="):
        check(2, np.float32)


def test_groups_confirm_a_sound_gradient_and_hide_no_element():
    x = (randn(200).double() * torch.logspace(-2, 2, 200)).requires_grad_()
    calls = []

    def check(errors):
        def forward(x):
            calls.append(1)
            return SQUARES["numpy"](x)

        square = kernel(forward, lambda g, y, x: 2 * x * g * (1 + errors))
        return gradoracle.gradcheck(square, (x,), raise_exception=False)

    sound = check(0)
    assert sound.ok and sound.power < 1e-6, sound
    assert len(calls) < 10 * len(x)  # Each element alone takes ten calls.
    for k, error in (0, 1e-4), (100, 1e-4), (199, 1e-4), (3, np.inf):
        report = check(torch.where(torch.arange(200) == k, error, 0.0).double())
        assert [finding.index for finding in report.findings] == [(k,)], report


@pytest.mark.parametrize("scale", [1.0, 1e-20])
def test_groups_confirm_a_zero_only_where_it_is_right(scale):
    x, calls = randn(200).double().requires_grad_(), []

    def check(power):
        def forward(x):
            calls.append(1)
            return torch.from_numpy(scale * x.numpy(force=True)[:1] ** power)

        constant = kernel(forward, lambda g, y, x: 0 * g * x)
        return gradoracle.gradcheck(constant, (x,), raise_exception=False)

    assert check(0).ok
    assert len(calls) < 20 * len(x)
    assert check(2).verdict == "wrong"
