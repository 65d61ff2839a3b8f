"""What every adapter must do. One installed through an entry point is tested as well."""

import ast
import itertools
import sys
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gradoracle
from gradoracle._candidate.frameworks import FRAMEWORKS
from gradoracle._catalogue import catalogue
from gradoracle._core.arrays import to_data
from gradoracle._core.samples import draw
from gradoracle.adapters.base import Data, Job, Unsupported
from tests.adapters.adapters import PROMISES, load

DTYPES = ["bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
X = np.array([[0.5, -0.25, 2.0], [1.0, -1.5, 0.75]], np.float32)
VECTORS = [X[::-1] + 0.125, X[:, ::-1] - 3, 1 / X]
# The numpy adapter has no table. Its pairs follow PyTorch's convention for complex numbers.
PAIRS = {
    "negative": (np.negative, lambda v, x: -v),
    "sin": (np.sin, lambda v, x: v * np.cos(x).conj()),
    "divide": (np.divide, lambda v, a, b: (v / b, np.sum(-v * a / b**2, 0))),
}
# These compile every call, so only the first sample that runs is tried.
COMPILING = ("jax", "tinygrad", "tvm")
# The framework's own faults: this kernel misplaces its terms under both stride and dilation.
WRONG_VALUES = {"mxnet-1.6.0": {"conv_transpose1d"}}

everywhere = pytest.mark.parametrize("name", PROMISES)
in_process = pytest.mark.parametrize("name", [n for n in PROMISES if not n.startswith("mxnet")])


def own(adapter, op):
    return PAIRS[op] if adapter.name == "numpy" else op


def run(adapter, op, inputs, vectors=(), **options):
    """A job's results, with an absent gradient as 0."""
    options.setdefault("wrt", range(len(inputs)))
    vectors = [[to_data(np.array(v, order="C")) for v in entry] for entry in vectors]
    job = Job(own(adapter, op), list(map(to_data, inputs)), {}, vectors=vectors, **options)
    results = adapter.evaluate(job._replace(wrt=tuple(job.wrt)))
    return [0 if y is None else y.values for y in results]


def assert_close(got, expected):
    assert len(got) == len(expected)
    for array, right in zip(got, expected):
        assert np.shape(array) == np.shape(right)
        np.testing.assert_allclose(array, right, 1e-4, 1e-5)


def extremes(dtype):
    """Numbers that no narrower dtype holds."""
    info = ml_dtypes.finfo(dtype)
    values = np.array([1 + float(info.eps), info.max, -info.smallest_normal, 0], info.dtype)
    return (values + 1j * values[::-1]).astype(dtype) if "complex" in dtype else values


@pytest.mark.parametrize("dtype", DTYPES)
@everywhere
def test_a_dtype_survives_a_job_or_is_refused(name, dtype):
    adapter, x = load(name), extremes(dtype)
    job = Job(own(adapter, "negative"), [to_data(x)], {}, (0,))
    if dtype not in adapter.dtypes:
        with pytest.raises(Unsupported, match=dtype):
            adapter.evaluate(job)
        return
    for (y,) in adapter.evaluate(job), adapter.evaluate(job._replace(vectors=[[to_data(x)]])):
        assert y.dtype == dtype
        assert y.values.dtype == ("float32" if dtype == "bfloat16" else dtype)
        np.testing.assert_array_equal(y.values, to_data(-x).values)


@in_process
def test_arrays_come_back_as_they_went_in(name):
    adapter = load(name)
    arrays = [extremes(dtype) for dtype in adapter.dtypes]
    arrays += [np.array([True, False]), np.array([-(2**31), 2**31 - 1], np.int32)]
    for array in arrays:
        for x in array, array[:1].reshape(()), array[:0].reshape(0, 3), array.reshape(-1, 1, 2):
            with adapter.context(Job("negative", [to_data(x)], {})):
                back = adapter.data(adapter.array(to_data(x)))
            assert back.dtype == x.dtype.name
            np.testing.assert_array_equal(back.values, to_data(x).values, strict=True)


@in_process
def test_an_array_is_a_copy(name):
    adapter = load(name)
    for x in X.copy(), X.copy().T:
        before, array = x.copy(), adapter.array(to_data(x))
        x[...] = 7
        np.testing.assert_array_equal(adapter.data(array).values, before)


@pytest.mark.parametrize("strides", [(1, 2), (8, 2), (0, 1)])
@everywhere
def test_strides_change_no_number(name, strides):
    adapter = load(name)
    x = np.broadcast_to(X[0], X.shape) if 0 in strides else X
    data = Data(x, "float32", strides)
    (gradient,) = adapter.evaluate(Job(own(adapter, "sin"), [data], {}, (0,), [[data]]))
    assert_close([gradient.values], [x * np.cos(x)])


@pytest.mark.parametrize("order", [1, 2, 3])
@everywhere
def test_reverse_mode_of_the_sine(name, order):
    slope = np.sin(X.astype(float) + order * np.pi / 2)
    expected = [np.prod(VECTORS[:order], 0) * slope]
    if order > 1:  # The gradient for the cotangent holds one derivative fewer.
        expected.append(np.prod(VECTORS[1:order], 0) * np.sin(X + (order - 1) * np.pi / 2))
    try:
        got = run(load(name), "sin", [X], [[v] for v in VECTORS[:order]])
    except Unsupported:
        assert order > PROMISES[name].order
    else:
        assert_close(got, expected)


@pytest.mark.parametrize("order", [1, 2, 3])
@everywhere
def test_forward_mode_of_the_sine(name, order):
    try:
        got = run(load(name), "sin", [X], [[v] for v in VECTORS[:order]], forward=0)
    except Unsupported:
        assert not PROMISES[name].forward
    else:
        assert_close(got, [np.prod(VECTORS[:order], 0) * np.sin(X + order * np.pi / 2)])


@pytest.mark.parametrize("wrt", [(0, 1), (1, 0), (1,)])
@everywhere
def test_gradients_follow_wrt_and_undo_broadcasting(name, wrt):
    a, b, v = X, X[0] + 2, VECTORS[0]
    expected = [v / b, np.sum(-v * a / b**2, 0)]
    assert_close(run(load(name), "divide", [a, b], [[v]], wrt=wrt), [expected[i] for i in wrt])


@pytest.mark.parametrize("name", [n for n, promise in PROMISES.items() if promise.order > 2])
def test_mixed_second_derivatives(name):
    (a, b), (v, p, q) = (X, X**2 + 1), VECTORS
    by_b = v * (2 * q * a / b**3 - p / b**2)
    expected = [-v * q / b**2, by_b, p / b - q * a / b**2]
    assert_close(run(load(name), "divide", [a, b], [[v], [p, q]]), expected)
    if PROMISES[name].forward:
        assert_close(run(load(name), "divide", [a, b], [[p, v], [p, q]], forward=1), [by_b])


@pytest.mark.parametrize("name", [n for n, promise in PROMISES.items() if promise.order > 2])
def test_a_derivative_that_vanishes_is_zero(name):
    """Both gradients of a sum are one array, and depend on no input."""
    report = gradoracle.compare("add", [X, X + 1], framework=load(name), order=3)
    assert report.ok, report


@pytest.mark.parametrize("conjugate", [False, True])
@everywhere
def test_complex_gradients_come_in_the_convention_asked_for(name, conjugate):
    adapter, z, v = load(name), X + 0.5j * X[::-1], VECTORS[0] - 1j * X
    if "complex64" not in adapter.dtypes:
        with pytest.raises(Unsupported):
            run(adapter, "sin", [z], [[v]], conjugate=conjugate)
        return
    slope = np.cos(z).conj() if conjugate else np.cos(z)
    assert_close(run(adapter, "sin", [z], [[v]], conjugate=conjugate), [v * slope])


@everywhere
def test_an_unknown_operator_is_unsupported(name):
    with pytest.raises(Unsupported):
        load(name).evaluate(Job("no_such_operator", [to_data(X)], {}, (0,)))


@in_process
def test_a_candidates_exception_keeps_its_traceback(name):
    def kernel(*arrays):
        raise ZeroDivisionError("mine")

    candidate = (kernel, kernel) if name == "numpy" else kernel
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        gradoracle.compare("sin", [X], framework=load(name), candidate=candidate)
    assert caught.traceback[-1].name == "kernel"


@in_process
def test_several_outputs_and_an_unused_input(name):
    def forward(a, b):
        return a * a, a + a

    candidate = (forward, lambda v, a, b: (2 * a * v[0] + 2 * v[1], None))
    options = {"framework": load(name), "candidate": candidate if name == "numpy" else forward}
    report = gradoracle.compare(forward, [X, X], **options)
    assert report.ok, report
    # An absent gradient is judged as zero, and here that is wrong.
    report = gradoracle.compare(lambda a, b: (a * a, a + b), [X, X], wrt=1, **options)
    assert [(finding.wrt, finding.cause) for finding in report.findings] == [(1, "missing")]


@cache
def samples(op):
    drawn = draw(catalogue()[op], np.dtype("float32"))
    return [s for s in drawn if s.label not in ("empty", "strided", "scalar")]


@cache
def values(op, number):
    sample = samples(op)[number]
    value = gradoracle.reference(op, sample.inputs, params=sample.params, order=0).value
    return value if isinstance(value, tuple | list) else [value]


def mismatches(adapter, op):
    """For each sample that the framework takes, how its value differs, or None."""
    for number, sample in enumerate(samples(op)):
        params = {**catalogue()[op]._defaults, **sample.params}
        try:
            got = adapter.evaluate(Job(op, list(map(to_data, sample.inputs)), params))
        except Unsupported:
            continue
        expected = values(op, number)
        if [y.values.shape for y in got] != [y.shape for y in expected]:
            yield f"{sample.label}: shapes {[y.values.shape for y in got]}"
            continue
        # A wrong row is grossly wrong. Accuracy, and special points, are for `compare`.
        close = [np.isclose(y.values, e, 1e-2, 1e-3).ravel() for y, e in zip(got, expected)]
        known = np.concatenate([np.isfinite(e).ravel() for e in expected])
        share = np.concatenate(close)[known].mean()
        yield None if share > 0.95 else f"{sample.label}: {share:.0%} of the values agree"


@pytest.mark.parametrize("name", [name for name in PROMISES if name != "numpy"])
@pytest.mark.slow
def test_every_row_of_the_table_computes_the_catalogues_function(name):
    adapter, problems = load(name), {}
    assert set(adapter.operators) <= set(catalogue())
    for op in adapter.operators:
        found = list(itertools.islice(mismatches(adapter, op), 1 if name in COMPILING else None))
        if not found or any(found):
            problems[op] = [text for text in found if text] or "every sample is unsupported"
    assert set(problems) <= WRONG_VALUES.get(name, set()), problems


FOLDER = Path(gradoracle.__file__).parent / "adapters"


@pytest.mark.parametrize("source", sorted(FOLDER.glob("*.py")), ids=lambda source: source.stem)
def test_the_file_runs_where_there_is_only_numpy_and_the_framework(source):
    """A file whose name holds a framework's may import that framework, and its other files."""
    name = next((word for word in source.stem.split("_") if word in FRAMEWORKS), "numpy")
    absolute, relative = set(), set()
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            absolute |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1
            found = {node.module} if node.module else {alias.name for alias in node.names}
            (relative if node.level else absolute).update(found)
    allowed = {"numpy", *FRAMEWORKS[name].packages, *sys.stdlib_module_names}
    assert {module.partition(".")[0] for module in absolute} <= allowed
    shared = {"base", "canonical_forms", "_jobs", "_load", "_refusals", "_tables", "_training"}
    assert all(name in module.split("_") for module in relative - shared)
