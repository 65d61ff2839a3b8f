"""Convolutions from slices agree with XLA's, whatever their parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from gradoracle._graph import convolution
from gradoracle._graph.program import flatten


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 2), st.sampled_from([(1, 1), (2, 1), (1, 2), (3, 1)]))
def test_slices_give_the_convolution(data, rank, groups):
    def sizes(low, high, count=rank):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    (features, batches), (samples, channels, outputs) = groups, sizes(1, 2, 3)
    specs = [tuple(data.draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    shapes = (
        (samples * batches, channels * features, *sizes(2, 6)),
        (outputs * features * batches, channels, *sizes(1, 4)),
    )
    random = np.random.default_rng(0)
    arrays = [random.normal(size=s).transpose(np.argsort(spec)) for s, spec in zip(shapes, specs)]
    options = sizes(1, 2), list(zip(sizes(-1, 2), sizes(0, 2))), sizes(1, 2), sizes(1, 2)

    def conv(x, w):
        return lax.conv_general_dilated(x, w, *options, lax.ConvDimensionNumbers(*specs), *groups)

    with jax.enable_x64(True):
        (step,) = flatten(jax.make_jaxpr(conv)(*arrays)).steps
        assume(convolution.suits(np, step, *arrays))
        right = conv(*arrays)
        compiled = jax.jit(lambda *given: convolution.convolve(jnp, step, *given))
        for found in convolution.convolve(np, step, *arrays), compiled(*arrays):
            np.testing.assert_allclose(found, right, atol=1e-13, strict=True)
