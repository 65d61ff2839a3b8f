"""A program keeps its own copy of a constant, unless nothing can change it."""

import jax
import numpy as np
import pytest

from gradoracle._graph.program import flatten


def constant_of(array):
    program = flatten(jax.make_jaxpr(lambda x: x * array)(np.ones(3, np.float32)))
    (constant,) = program.constants.values()
    return constant


def test_weights_that_cannot_change_are_shared():
    weights = np.arange(3, dtype=np.float32)
    weights.flags.writeable = False
    assert np.shares_memory(constant_of(weights), weights)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: np.broadcast_to(x, 3)])
def test_a_later_write_does_not_reach_the_program(view):
    array = np.arange(3, dtype=np.float32)
    constant = constant_of(view(array))
    array[:] = 7
    assert constant.tolist() == [0, 1, 2]
