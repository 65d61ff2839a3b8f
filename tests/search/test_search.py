"""A search finds planted faults at their smallest input, and is honest about what it covered."""

import json
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import gradoracle
from benchmarks.kernels.latent import LATENT
from gradoracle.cli import main
from gradoracle.testing import sweep, sweep_search
from tests.kernels import kernel

KERNELS = {case.name: case for case in LATENT}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)


def search(op, candidate, shapes=("n d",), **options):
    return gradoracle.search(op, candidate, shapes=shapes, framework="torch", **options)


def sine(wrong=lambda x: False, seen=None):
    """A sine whose gradient is doubled on the inputs for which `wrong` holds."""

    def kernel(x):
        if seen is not None:
            seen.append(x.detach().clone())
        y = x.sin()
        return 2 * y - y.detach() if wrong(x) else y

    return kernel


@pytest.mark.parametrize("case", LATENT, ids=lambda case: case.name)
def test_the_labels_agree_with_float64_autograd(case):
    def gradients(function, dtype):
        inputs = [
            x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in case.witness()
        ]
        y = function(*inputs)
        v = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) + 0.5
        return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], v.to(dtype))

    def agrees(kernel):
        pairs = zip(gradients(kernel, torch.float32), gradients(case.plain, torch.float64))
        return all((a - b).abs().max() <= 1e-3 * b.abs().max() + 1e-30 for a, b in pairs)

    assert agrees(case.build(False))
    assert not agrees(case.build(True))


@pytest.mark.parametrize(
    ("bug", "shape", "needs"),
    [
        ("ragged_tail", (1, 129), "d above 128 and not a multiple of it"),
        ("grid_limit", (65536, 1), "n above 65535"),
        ("vector_path", (1, 256), "d that is a multiple of 256"),
        ("square_transposed", (2, 2), "d equal to n"),
        ("from_output", (1, 1), "zeros in input 0"),
    ],
)
def test_a_fault_is_shrunk_and_explained(bug, shape, needs):
    kernel = KERNELS[f"silu/{bug}"].build(True)
    found = search("silu", kernel)
    assert (found.verdict, found.shapes) == ("wrong", (shape,))
    assert found.notes[0] == f"the failure needs {needs}"
    assert gradoracle.compare("silu", found.inputs, candidate=kernel, framework="torch").findings
    assert json.loads(json.dumps(found.to_dict()))["shapes"] == [list(shape)]


def test_a_threshold_between_landmarks_is_found_exactly():
    assert search("sin", sine(lambda x: x.shape[1] > 300)).shapes == ((1, 301),)


def test_a_pass_covers_sizes_and_values_and_repeats():
    seen = []
    found = search("sin", sine(seen=seen), shapes=["n"], seed=3, remember=False)
    assert found.ok and found.checked > 2**16 and found.inputs == []
    assert {1, 63, 64, 65, 4097, 2**16} <= {len(x) for x in seen}
    assert max(x.abs().max() for x in seen) == torch.finfo().max
    assert "of n from 1 to 65536" in found.notes[1] and "ties" in found.notes[1]
    assert str(search("sin", sine(), shapes=["n"], seed=3, remember=False)) == str(found)


def test_sizes_and_domain_are_obeyed():
    seen = []
    sizes = {"d": range(8, 100, 8), "h": [1, 3], "k": "d//4+h"}
    options = {"sizes": sizes, "domain": (0.5, 2), "examples": 40, "max_elements": 4000}
    assert search("sin", sine(seen=seen), ["h k 2*d"], **options).ok
    assert len({x.shape for x in seen}) > 8
    for x in seen:
        h, k, twice = x.shape
        assert h in (1, 3) and twice % 16 == 0 and k == twice // 8 + h and x.numel() <= 4000
    assert all(0 < x.min() <= x.max() <= 2 for x in seen)  # One probe scales the inputs down.


def test_the_budget_counts_what_the_definition_computes():
    lengths = []

    def kernel(x):
        lengths.append(len(x))
        return (x[:, None] * x).sum(1)

    search(lambda x: (x[:, None] * x).sum(1), kernel, ["n"], examples=6, max_elements=4096)
    assert max(lengths) == 64


def test_refusals_are_counted_and_crashes_fail():
    def picky(x):
        assert x.shape[1] % 2 == 0, "d must be even"
        return x.sin()

    found = search("sin", picky, examples=20)
    assert found.ok and "refused by the kernel" in found.notes[0]
    assert "d must be even" in str(found)
    assert search("sin", picky, sizes={"d": [1, 3]}, examples=5).verdict == "unsupported"
    found = search("sin", lambda x: x.sin() * [1.0][x.shape[1] // 40])
    assert (found.verdict, found.shapes) == ("error", ((1, 40),))
    assert "IndexError" in str(found)


def crash(x):
    raise RuntimeError("an illegal memory access was encountered")


@pytest.mark.parametrize("bug", [crash, lambda x: x.view(7, 0)], ids=["raised", "operator"])
def test_a_backward_pass_cannot_refuse_what_its_forward_accepted(bug):
    faulty = kernel(torch.sin, lambda g, y, x: bug(x) if x.shape[1] > 64 else g * x.cos())
    found = search("sin", faulty, sizes={"n": 2, "d": [3, 64, 65, 80]}, examples=10)
    assert (found.verdict, found.shapes) == ("error", ((2, 65),))


def test_a_refusal_does_not_depend_on_the_name_of_a_function():
    def forward_and_backward(x):
        return x.view(len(x), -1, 2).sin().flatten(1)

    assert search("sin", forward_and_backward, sizes={"n": 2, "d": [3, 4]}, examples=6).ok


def test_a_refusal_after_which_nothing_works_is_a_crash():
    sizes = []

    def poisons(x):
        sizes.append(x.shape[1])
        return crash(x) if 7 in sizes else x.sin()

    found = search("sin", poisons, sizes={"n": 2, "d": [3, 5, 6, 7]}, examples=12)
    assert (found.verdict, found.shapes) == ("error", ((2, 7),))


@pytest.mark.parametrize("edge", [5000, 60000])
def test_nan_at_the_top_of_float16_is_not_excused(edge):
    faulty = kernel(torch.sin, lambda g, y, x: g * x.cos().masked_fill(x.abs() > edge, torch.nan))
    options = {"shapes": ["8"], "dtypes": "float16", "examples": 40}
    assert search("sin", faulty, **options).verdict == "wrong"
    assert search("silu", lambda x: x * x.sigmoid(), **options).ok


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_stops_a_search_even_where_python_drops_exceptions():
    class Interrupting:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def interrupted(x):
        if not shapes:
            Interrupting()
        shapes.add(x.shape)
        return x.sin()

    shapes, handler = set(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            search("sin", interrupted)
        assert len(shapes) == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def test_too_little_checked_is_no_pass():
    assert search("log", torch.log, domain=(-2, -1), examples=10).verdict == "inconclusive"


def test_a_failure_is_tried_first_the_next_time():
    rare = sine(lambda x: x.shape[1] == 513)
    assert search("sin", rare, examples=1).ok
    assert search("sin", rare).shapes == ((1, 513),)
    assert search("sin", rare, examples=1, seed=5).shapes == ((1, 513),)
    assert search("sin", rare, examples=1, remember=False).ok
    assert search("sin", sine(), examples=5).ok


def test_pytorch_definitions():
    wrong = sine(lambda x: len(x) > 2)
    assert search(gradoracle.from_torch(torch.sin), wrong, ["n"], sizes={"n": [1, 2, 3]}).findings
    layer = torch.nn.Linear(2, 3)
    assert search(layer, torch.nn.Linear(2, 3), ["n 2"], sizes={"n": 2}, examples=4).ok


def test_indices_reach_the_last_class():
    def loss(x, target):
        return F.cross_entropy(x, target.clamp(max=498))

    options = {"sizes": {"n": 2, "c": 500}, "examples": 3}
    assert search("cross_entropy", loss, ["n c", "n"], **options).verdict == "wrong"


@sweep("cross_entropy", shapes=[[(64, 500), (64,)]])
def test_a_sweep_draws_every_class(case):
    with pytest.raises(gradoracle.GradientError):
        case.check(lambda x, t: F.cross_entropy(x, t.clamp(max=400)), framework="torch")


@sweep_search("sin", shapes=["n"], dtypes=["bfloat16", "float64"], examples=30)
def test_the_pytest_form(case):
    assert case.check(torch.sin, framework="torch").dtypes == (case.dtype,)
    with pytest.raises(gradoracle.GradientError, match="n above 16"):
        case.check(sine(lambda x: len(x) > 16), framework="torch")


@pytest.mark.slow
def test_the_command(tmp_path):
    words = ["check", "torch", "--ops=sin", "--dtypes=f32", "--search=20", "--no-cache", "--json"]
    assert CliRunner().invoke(main, [*words, str(tmp_path / "out.json")]).exit_code == 0
    assert "inputs in float32" in (tmp_path / "out.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [(3, 4)]}, "one string per argument"),
        ({"shapes": ["n d!"]}, "is not a size"),
        ({"shapes": ["n", "n"]}, "takes 1 input"),
        ({"sizes": {"e": 3}}, "no shape uses"),
        ({"sizes": {"d": (1, 64)}}, "a list or a range"),
        ({"sizes": {"d": "2*d"}}, "derived from itself"),
        ({"sizes": {"d": 2**19}}, "max_elements"),
        ({"domain": {1: bool}}, "shapes has only 1"),
        ({"examples": 0}, "examples must be"),
        ({"order": 0}, "order must be"),
        ({"ordr": 2}, "ordr"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"cotangents": [np.ones(2)]}, "draws the cotangents"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search("sin", torch.sin, **{"examples": 3, **options})
