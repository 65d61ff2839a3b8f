"""`ProductInterpreter` gives the same values as `ErrorInterpreter`, and nearly the same σ."""

import jax.numpy as jnp
import numpy as np
import pytest

from gradoracle._api.call import prepare
from gradoracle._catalogue import catalogue, resolve
from gradoracle._core.formats import REAL_DTYPES
from gradoracle._core.op import define
from gradoracle._core.samples import draw
from gradoracle._oracle.passes import read
from gradoracle._oracle.problem import Problem
from gradoracle._rounding import ErrorInterpreter, ProductInterpreter

ELEMENTWISE = [name for name, op in catalogue().items() if op.elementwise]
CHAINS = {
    "quotients": lambda x, y: x * y / (x * x) * 0.3 / y**3,
    "roots": lambda x, y: jnp.sqrt(x * x * 1.7) * jnp.square(y) ** -2 / jnp.sqrt(abs(y)),
    "differences": lambda x, y: (x - y) * (x * y - 1) / (x * 0.1 + y) * (x * y - 1),
    "casts": lambda x, y: (x * y).astype(jnp.float32) * x / y,
}


def assert_interpreters_agree(op, inputs, **options):
    case, definition, _ = prepare(resolve(op), inputs, order=2, **options)
    problem = Problem.of(definition.derivatives(case), case)
    if problem.is_sampled:
        return 0
    with np.errstate(all="ignore"):
        arithmetic = problem.arithmetic(case.parts()[0])
        quick, plain = (
            read(problem, kind(arithmetic)) for kind in (ProductInterpreter, ErrorInterpreter)
        )
    for part in case.parts():
        np.testing.assert_array_equal(quick[part].value, plain[part].value)
        np.testing.assert_allclose(quick[part].sigma, plain[part].sigma, 0.01, err_msg=str(part))
    return 1


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_catalogue(name):
    compared = 0
    for dtype in REAL_DTYPES:
        drawn = next(d for d in draw(catalogue()[name], np.dtype(dtype)) if d.label == "ragged")
        # Few elements at a time, so that most runs meet no special point.
        for start in range(0, 12, 4):
            inputs = [x[0, start : start + 4] for x in drawn.inputs]
            compared += assert_interpreters_agree(name, inputs, params=drawn.params)
    assert compared


@pytest.mark.parametrize("dtype", REAL_DTYPES)
@pytest.mark.parametrize("name", CHAINS)
def test_chains_at_every_scale(name, dtype):
    random, op = np.random.default_rng(0), define(CHAINS[name])
    for scale in (1e-160, 1e-70, 1e-19, 1e-9, 1e-2, 1, 1e3, 1e18, 1e70, 1e160):
        for closeness in (1, 1e-2, 1e-5, 1e-13):
            x = random.uniform(-2, 2, 8)
            y = 1 / x + closeness * random.uniform(-1, 1, 8)
            with np.errstate(over="ignore"):
                inputs = [(x * scale).astype(dtype), y.astype(dtype)]
            precision = "tf32" if closeness == 1e-2 and dtype == "float32" else None
            assert assert_interpreters_agree(op, inputs, precision=precision)
