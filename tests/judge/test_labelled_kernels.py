"""One seed of the accuracy benchmark."""

import pytest

from benchmarks import fused, second_order
from benchmarks.accuracy import verdict_of
from benchmarks.kernels import CASES
from benchmarks.peers import others


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_matches_the_label(case):
    for dtype in case.dtypes:
        report = verdict_of(case, dtype, seed=0)
        assert report.findings if case.faulty else report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("case", fused.CASES, ids=lambda case: case.name)
def test_the_verdict_on_a_fused_kernel_matches_the_label(case):
    for dtype, in_torch in [(case.dtypes[0], False), (case.dtypes[-1], True)]:
        report = verdict_of(case, dtype, seed=0, in_torch=in_torch)
        assert report.findings if case.faulty else report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("case", second_order.CASES, ids=lambda case: case.name)
def test_the_verdict_on_a_kernel_of_second_order_matches_the_label(case):
    for dtype in case.dtypes:
        report = verdict_of(case, dtype, seed=0)
        assert report.findings if case.faulty else report.ok, report


@pytest.mark.parametrize("seed", [9, 17])
def test_a_fault_in_a_few_rows_is_not_diluted_by_the_others(seed):
    (case,) = [case for case in CASES if case.name == "softmax/last_block_skipped"]
    assert verdict_of(case, "bfloat16", seed).verdict == "wrong"


def test_the_other_checks_tell_a_gross_fault_from_a_sound_kernel():
    cases = {case.name: case for case in CASES}
    sound = others(cases["swiglu/upcast"], "float64", seed=0)
    assert sum(sound.values()) >= 3
    faulty = others(cases["swiglu/product_term_dropped"], "float64", seed=0)
    # Fast gradcheck widens its tolerance with the size of the arrays, and misses even this.
    assert [check for check, passed in faulty.items() if passed] == ["torch gradcheck, fast mode"]


@pytest.mark.parametrize("variant", ["no_cutoff_curvature", "no_grad_output_gradient"])
def test_the_other_checks_see_a_second_derivative_with_a_pytorch_definition(variant):
    cases, check = {case.name: case for case in second_order.CASES}, "assert_close against float64"
    assert others(cases["bessel_message/fused"], "float64", seed=0)[check]
    assert not others(cases[f"bessel_message/{variant}"], "float64", seed=0)[check]
