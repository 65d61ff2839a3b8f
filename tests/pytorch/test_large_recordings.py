"""Recording large tensors keeps few of them, stays out of NumPy, and still sees every write."""

import ctypes
import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradoracle
from gradoracle import from_torch
from gradoracle._core.op import Point
from gradoracle._torch import half_products, storages
from gradoracle._torch.definition import specialize
from gradoracle._torch.operators import AtenCall


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def recorded(function, *arrays):
    point = Point(arrays, {}, tuple(range(len(arrays))), (None,) * len(arrays), 0)
    return specialize(from_torch(function), point)


def swap(a, first, second):
    a[first], a[second] = a[second].copy(), a[first].copy()


WRITES = {
    "one bit": lambda a: a.__setitem__((5, 7), np.nextafter(a[5, 7], 9)),
    "the last element": lambda a: a.__setitem__((-1, -1), 0),
    "every sign": lambda a: np.negative(a, out=a),
    "two signs": lambda a: np.negative(a[3, :2], out=a[3, :2]),
    "every exponent": lambda a: np.multiply(a, 2, out=a),
    "two neighbours swapped": lambda a: swap(a, (0, 0), (0, 1)),
    "two rows swapped": lambda a: swap(a, 1, 2),
    "two halves swapped": lambda a: swap(a, slice(None, 256), slice(256, None)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_from_outside_is_noticed(write):
    def function(x):
        y = x * 2
        with torch._C.DisableTorchFunction():  # As in C++, nothing shows that the address is read.
            memory = (ctypes.c_double * y.numel()).from_address(y.data_ptr())
        WRITES[write](np.ctypeslib.as_array(memory).reshape(y.shape))
        return y.sin()

    assert "a kernel outside PyTorch wrote" in recorded(function, normal(512, 1024)).problem


@pytest.mark.parametrize("size", [2**22, 2**22 + 3])
def test_a_fingerprint_is_small_and_covers_every_part(size):
    x = torch.zeros(size, dtype=torch.uint8)
    before = storages.fingerprint(x)
    assert before.nbytes < x.nbytes / 20 + 1.5e6
    for place in (0, size // 2, size - 1):
        x[place] = 1
        assert not torch.equal(storages.fingerprint(x), before)
        x[place] = 0
    assert torch.equal(storages.fingerprint(x), before)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.complex64])
@pytest.mark.parametrize("place", [0, -1])
def test_every_part_of_a_large_input_is_moved(dtype, place):
    def function(x):
        with torch._C._DisableTorchDispatch():
            hidden = abs(x[place].item())
        return x * hidden

    assert "numbers that change" in recorded(function, normal(1_100_001, dtype=dtype)).problem


def test_tensors_are_freed_as_they_are_without_a_recording():
    inputs, alive = [], []

    def function(x):
        alive.append(sum(reference() is not None for reference in inputs))
        inputs.append(weakref.ref(x.untyped_storage()))
        y = x + 1
        first = weakref.ref(y.untyped_storage())
        y = y + 2
        alive.append(first() is not None)
        return y

    gc.disable()
    try:
        assert not recorded(function, normal(77)).problem
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0] and [reference() for reference in inputs] == [None, None]


def test_inputs_and_intermediates_stay_out_of_numpy(monkeypatch):
    def function(x, w):
        return F.linear(x, w).softmax(-1)

    x, w = normal(4, 1024, dtype=ml_dtypes.bfloat16), normal(2048, 1024, dtype=ml_dtypes.bfloat16)
    recorded(function, x[:1], w[:1])  # This imports the lowerings.
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    tracemalloc.start()
    try:
        assert not recorded(function, x, w).problem
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_captured_tensor_is_read_once_for_each_recording(monkeypatch):
    w, read, numpy = torch.from_numpy(normal(48, 48)).bfloat16(), [], torch.Tensor.numpy

    def function(x):
        for _ in range(5):
            x = F.linear(x, w)
        return x

    monkeypatch.setattr(torch.Tensor, "numpy", lambda x: read.append(x.nbytes) or numpy(x))
    assert not recorded(function, normal(48, dtype=ml_dtypes.bfloat16)).problem
    assert read == [w.nbytes] * 2


def test_a_captured_tensor_has_the_values_of_each_moment():
    array = np.arange(6.0).reshape(2, 3)
    w = torch.from_numpy(array)

    def function(x):
        before = x * w + x * w.t()[0, 1] + x * w[:1, 2]
        array[:] += 1
        return before + x * w

    for _ in range(2):
        expected = 2 * array + array[1, 0] + array[0, 2] + 1
        found = gradoracle.reference(from_torch(function), [np.ones((2, 3))])
        np.testing.assert_array_equal(found.grad(), expected)
        array[:] = array[::-1] * 3


def test_constants_with_the_same_bytes_in_another_order_differ():
    w, x = torch.tensor([[1.0, 2], [3, 4]]), np.ones((2, 2), np.float32)
    for factor in (w, w.t(), w.view(torch.int32)):
        found = gradoracle.reference(from_torch(lambda x, factor=factor: x * factor), [x])
        np.testing.assert_array_equal(found.grad(), factor.double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(600, 16), (16, 530)]),
        ("addmm", [(530,), (600, 16), (16, 530)]),
        ("bmm", [(70, 64, 16), (70, 16, 64)]),
        ("baddbmm", [(2, 1, 530), (2, 520, 8), (2, 8, 530)]),
    ],
)
def test_widened_products_are_rounded_once(name, shapes, dtype):
    """Sums of small whole numbers are exact in float32, in any order."""
    op, options = getattr(torch.ops.aten, name).default, {"alpha": 3} if "add" in name else {}
    wide = [torch.from_numpy(normal(*shape) * 9).round() for shape in shapes]
    call = AtenCall(op, tuple(x.to(dtype) for x in wide), options)
    assert half_products.is_slow(call)
    assert torch.equal(half_products.in_float32(call), op(*wide, **options).to(dtype))


def test_values_that_decide_the_recording_are_pytorchs_own():
    def function(a, b):
        y = a @ b
        return y[y > threshold]

    a, b = (normal(*shape, dtype=ml_dtypes.bfloat16) for shape in [(128, 512), (512, 96)])
    left, right = (torch.from_numpy(x.astype("f")).bfloat16() for x in (a, b))
    threshold = left @ right
    threshold[0, 0] = -torch.inf
    assert recorded(function, a, b).outputs[0].shape == (1,)
