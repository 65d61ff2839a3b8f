"""A subclass of a built-in adapter may replace any documented method."""

import numpy as np
import pytest

from gradoracle import compare
from gradoracle.adapters.jax import Jax
from gradoracle.adapters.numpy import Numpy
from gradoracle.adapters.torch import Torch
from tests.candidate import test_probes as probes
from tests.kernels import causes
from tests.routes.routes import forced

X = probes.X.bfloat16()


def doubled(data):
    return data and data._replace(values=2 * data.values)


class Array:
    def array(self, data):
        assert isinstance(data.values, np.ndarray) and data.values.dtype == np.float32
        return super().array(doubled(data) if self.is_faulty else data)


class Data:
    def data(self, array):
        return doubled(super().data(array)) if self.is_faulty else super().data(array)


class Vjp:
    def vjp(self, function, primals, cotangents, nested):
        found = super().vjp(function, primals, cotangents, nested)
        return [g if g is None else (1 + self.is_faulty) * g for g in found]


class Evaluate:
    def evaluate(self, job):
        assert job.forward is None or job.forward in job.wrt
        return [doubled(y) if self.is_faulty else y for y in super().evaluate(job)]


def subclass(base, mixin, *, is_faulty=False):
    return type("Own", (mixin, base), {"is_faulty": is_faulty})()


@pytest.mark.parametrize("mixin", [Array, Data, Vjp, Evaluate])
@pytest.mark.parametrize("base", [Torch, Jax])
def test_the_replaced_method_is_the_one_that_runs(base, mixin):
    def check(is_faulty):
        adapter = subclass(base, mixin, is_faulty=is_faulty)
        options = {"candidate": lambda a, b: a * a * b, "order": 2, "mode": "both"}
        return compare(lambda a, b: a * a * b, [X, X + 1], framework=adapter, **options)

    assert (sound := check(False)).ok and not sound.notes, sound
    assert check(True).verdict == "wrong"


@pytest.mark.parametrize("mixin", [Array, Vjp])
def test_a_large_problem_reaches_it_in_numpy(mixin):
    with forced("compiled"):
        assert compare("sin", [X], framework=subclass(Torch, mixin)).ok


@pytest.mark.parametrize("mixin", [Array, Data, Vjp, Evaluate])
def test_it_keeps_the_probes_that_can_go_through_its_methods(mixin):
    adapter = subclass(Torch, mixin)
    makers = [probes.state_in_a_global, probes.unused_output, probes.frozen_input]
    if mixin in (Array, Data):
        makers += [probes.reused_gradient_buffer, probes.cache_filled_without_gradients]
    for make in makers:
        op, inputs, faulty = make(True)
        report = compare(op, inputs, candidate=faulty, framework=adapter)
        assert causes(report) == {probes.FAULTS[make]}
    faulty = probes.OVERWRITES["the cotangent of output 0"]
    assert causes(compare("sin", [X], candidate=faulty, framework=adapter)) == {"in-place"}


def test_a_numpy_pair_under_a_replaced_evaluate():
    options = {"inputs": [[0.5, 2.0]], "candidate": (np.sin, lambda g, x: g * np.cos(x))}
    assert compare("sin", **options, framework=subclass(Numpy, Evaluate)).ok
    assert not compare("sin", **options, framework=subclass(Numpy, Evaluate, is_faulty=True))
