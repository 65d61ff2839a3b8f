"""What the tensor operators do with arguments that have no right answer."""

import numpy as np
import pytest

import gradoracle

ROWS = np.arange(6.0).reshape(2, 3)
IMAGE = np.ones((1, 2, 4, 4))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("take", [ROWS, [6]]),
        ("gather", [ROWS, [[3], [0]]]),
        ("scatter_add", [ROWS, [[3], [0]], ROWS]),
        ("cross_entropy", [ROWS, [3, 7]]),
        ("nll_loss", [ROWS, [3, -1]]),
    ],
)
def test_an_index_out_of_range_is_undetermined(name, inputs):
    found = gradoracle.reference(name, inputs)
    assert np.isnan(found.value).all()
    assert np.isnan(found.grad()).any()


def test_two_writes_to_one_place_are_undetermined():
    found = gradoracle.reference("scatter", [np.zeros(3), [1, 1, 2], [4.0, 5.0, 6.0]])
    np.testing.assert_array_equal(found.value, [0, np.nan, 6])
    np.testing.assert_array_equal(found.grad(wrt=2), [np.nan, np.nan, 1])


def test_narrow_indices_reach_a_long_axis():
    found = gradoracle.reference("embedding", [np.uint8([200]), np.ones((300, 1))])
    np.testing.assert_array_equal(found.grad(wrt=1)[:, 0], np.arange(300) == 200)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_a_norm_whose_squares_leave_the_range(size):
    found = gradoracle.reference("norm", [[3 * size, 4 * size]])
    np.testing.assert_allclose(found.value, 5 * size, rtol=1e-14)
    np.testing.assert_allclose(found.grad(), [0.6, 0.8], rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "inputs", "params", "message"),
    [
        ("mse_loss", [ROWS, ROWS], {"reduction": "avg"}, "reduction must be one of"),
        ("top_k", [ROWS], {"k": 4}, "k must be from 1 to the length of the axis, 3"),
        ("cumsum", [ROWS], {"axis": 2}, "axis 2 is out of range"),
        ("layer_norm", [ROWS, np.ones(2)], {}, "must end in the normalised shape"),
        ("group_norm", [IMAGE], {"num_groups": 3}, "must divide the 2 channels"),
        ("max_pool2d", [IMAGE], {"kernel_size": 5}, "window must fit"),
        ("conv2d", [IMAGE, IMAGE], {"stride": 0}, "stride must be a whole number from 1"),
        ("dropout", [ROWS, ROWS > 1], {"p": 1.5}, "p must be from 0"),
        ("rope", [ROWS], {}, "even number of features"),
        ("cross_entropy", [ROWS, [0, 1, 2]], {}, "one class for each row"),
    ],
)
def test_bad_arguments_name_their_cause(name, inputs, params, message):
    with pytest.raises(ValueError, match=message):
        gradoracle.reference(name, inputs, params=params)
