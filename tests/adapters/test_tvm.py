"""TVM Relax."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import gradoracle
from gradoracle._catalogue import catalogue
from gradoracle._core.samples import draw
from tests.adapters.adapters import load
from tests.adapters.faults import Fault, confirm

tvm = pytest.importorskip("tvm")
relax = pytest.importorskip("tvm.relax")
adapter = pytest.importorskip("gradoracle.adapters.tvm")

X = np.array([0.5, -0.3, 0.8])
COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")


def compare(op, inputs, **options):
    return gradoracle.compare(op, inputs, framework=load("tvm"), **options)


def test_exclusive_cumsum_has_the_gradient_of_the_inclusive_one():
    params = {"axis": 0, "exclusive": True}
    # The outputs are 0, x₀, x₀ + x₁ and x₀ + x₁ + x₂, and none holds x₃.
    total = lambda a, b, c, d: 3 * a + 2 * b + c  # noqa: E731
    confirm(Fault("tvm", "cumsum", [[1, 2, 3, 4]], 1, total, 1, params=params, index=3))


def test_take_sums_in_float16():
    inputs = [[[1]], np.zeros(3000, int)]
    options = {"params": {"axis": 0}, "dtype": "float16"}
    confirm(Fault("tvm", "take", inputs, 1, lambda x: 3000 * x, 2048, **options))


def test_tanh_cancels_in_float16():
    found = compare("tanh", [np.array([2.0**-13], np.float16)]).findings[0]
    assert (found.order, found.got) == (0, 0)
    assert found.expected == pytest.approx(float(mpmath.tanh(2.0**-13)), 1e-13)


def test_where_does_not_undo_broadcasting():
    report = compare("where", [np.eye(2, 3, dtype=bool), X, np.ones((2, 3))])
    assert report.verdict == "wrong"
    assert [(f.wrt, f.cause, f.got, f.expected) for f in report.findings] == [
        (1, "shape", (2, 3), (3,))
    ]


def test_the_fill_value_gets_no_gradient():
    (found,) = compare("full_like", [X, 2.0], cotangents=[np.ones(3)]).findings
    assert (found.wrt, found.cause, found.expected) == (1, "missing", 3)


def test_a_gradient_that_cannot_be_built_is_an_error_and_no_refusal():
    with pytest.raises(tvm.error.InternalError, match="partials number"):
        compare("triu", [np.ones((2, 2))])
    with pytest.raises(ValueError, match="output padding"):
        compare("conv2d", [np.ones((1, 1, 3, 3)), np.ones((1, 1, 2, 2))], params={"dilation": 2})
    assert compare("sin", [X]).ok


def constants(x):
    """One use of each operator that has a gradient rule and only ever gives a constant."""
    op, shape, half = relax.op, (3,), relax.const(0.5, "float64")
    made = [op.zeros_like(x), op.ones_like(x), op.zeros(shape, "float64")]
    made += [op.ones(shape, "float64"), op.full(shape, half, "float64")]
    made += [op.astype(getattr(op, name)(x, op.negative(x)), "float64") for name in COMPARISONS]
    return [x * y for y in made]


def test_comparisons_and_constants():
    def definition(x):
        factors = [0, 1, 0, 1, 0.5, *(getattr(jnp, name)(x, -x) for name in COMPARISONS)]
        return [x * factor for factor in factors]

    report = compare(definition, [X], candidate=constants)
    assert report.ok, report


def test_every_registered_gradient_is_reached():
    def operators(call, arrays, params):
        types = [relax.TensorType(x.shape, x.dtype.name) for x in arrays]
        inputs = [relax.Var(f"x{k}", each) for k, each in enumerate(types)]
        function = adapter._function(inputs, lambda: adapter._floating(call(*inputs, **params)))
        values = [binding.value for binding in function.body.blocks[0].bindings]
        return {value.op.name for value in values if isinstance(value, tvm.ir.Call)}

    reached = operators(constants, [X], {})
    for name, call in adapter.OPERATORS.items():
        op = catalogue()[name]
        for sample in draw(op, np.dtype("float32")):
            if sample.label not in ("empty", "scalar") and not (
                {"reverse", "padding_idx", "label_smoothing"} & set(sample.params)
            ):
                reached |= operators(call, sample.inputs, {**op._defaults, **sample.params})
    names = [name for name in tvm.ir.Op.list_op_names() if name.startswith("relax.")]
    registered = {n for n in names if tvm.ir.Op.get(n).get_attr("FPrimalGradient") is not None}
    assert len(registered) >= 52
    assert registered <= reached


@pytest.mark.parametrize(
    ("op", "number", "order"),
    [
        ("tanh", 0, 3),
        ("split", 1, 2),
        ("var", 1, 1),
        ("take", 2, 1),
        ("conv2d", 2, 1),
        ("avg_pool2d", 1, 1),
        ("max_pool2d", 1, 1),
        ("cross_entropy", 1, 1),
    ],
)
def test_sound_operators_pass(op, number, order):
    sample = list(draw(catalogue()[op], np.dtype("float32")))[number]
    report = compare(op, sample.inputs, params=sample.params, order=order)
    assert report.ok, report


def test_take_counts_from_the_end_too():
    assert compare("take", [np.eye(2, 3), np.array([-1, 0, -1])], params={"axis": -1}).ok


def test_its_own_tensors_name_the_framework():
    report = gradoracle.compare("sin", [tvm.runtime.tensor(X.astype(np.float16))])
    assert (report.framework, report.dtypes, report.verdict) == ("tvm", ("float16",), "pass")


def test_an_operator_without_a_gradient_is_unsupported():
    report = compare("tan", [X], candidate=relax.op.tan)
    assert report.verdict == "unsupported"
    assert "relax.tan" in report.notes[0]


def test_builds_are_shared_by_probes_and_never_by_different_programs():
    factor = 3.0

    def kernel(x):
        return x * relax.const(factor, "float64")

    before = adapter._build.cache_info().misses
    for _ in range(2):
        assert compare(lambda x: 3 * x, [X], candidate=kernel).ok
    assert adapter._build.cache_info().misses - before == 2  # The value, and the gradient.
    factor += 1e-12
    assert not compare(lambda x: 3 * x, [X], candidate=kernel).ok


def test_threads():
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda op: compare(op, [X]).ok, ["sin", "cos", "exp"]))
