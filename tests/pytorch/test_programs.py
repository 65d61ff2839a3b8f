"""Sound programs that a recording could get wrong: ties, constants, transforms and exports."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.pytorch.checking import assert_right, check, leaf

TIED = torch.randint(3, (6, 40), generator=torch.Generator().manual_seed(0))
RANKINGS = {
    "sort": lambda s: s.sort().indices,
    "descending": lambda s: s.float().argsort(descending=True),
    "topk": lambda s: s.float().topk(5).indices,
    "unsorted": lambda s: s.float().topk(20, largest=False, sorted=False).indices,
    "first axis": lambda s: s.t().topk(3, 0).indices.t(),
    "kthvalue": lambda s: s.float().kthvalue(7, keepdim=True).indices,
    "median": lambda s: s.float().median(1, keepdim=True).indices,
}


@pytest.mark.parametrize("name", RANKINGS)
def test_ties_go_as_in_the_real_run(name):
    def function(x, scores):
        return x.gather(1, RANKINGS[name](scores))

    # In bfloat16 with a declared stop, finite differences could not stand in for the replay.
    def stopped(x, scores):
        return function(x + 0 * x.detach(), scores)

    assert_right(function, leaf(6, 40), TIED)
    assert check(function, leaf(6, 40, dtype=torch.bfloat16), TIED, reference=stopped).ok


def test_a_mixture_of_experts():
    def mixture(x, router, experts):
        weights, chosen = (x @ router).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        groups = x[order // 2].split(chosen.flatten().bincount(minlength=4).tolist())
        ys = torch.cat([group @ expert for group, expert in zip(groups, experts)])
        return torch.zeros_like(x).index_add(0, order // 2, ys * weights.flatten()[order, None])

    shapes = (24, 4), (4, 4), (4, 4, 4)
    assert_right(mixture, *(leaf(*shape, dtype=torch.float32) for shape in shapes))


@pytest.mark.parametrize(
    "constant",
    [
        lambda x: torch.where(x > 0, 1.0, 0.1),
        lambda x: torch.full((6,), 0.1),
        lambda x: torch.full((6,), 0.1, dtype=torch.bfloat16),
        lambda x: torch.ones(4, 6).masked_fill(x > 0, 0.3),
        lambda x: torch.arange(0.1, 0.65, 0.1),
        lambda x: torch.linspace(0.1, 0.9, 6),
        lambda x: (torch.arange(6) / 3).cos(),
    ],
)
def test_a_narrow_constant_has_its_real_value(constant):
    def function(x):
        return x * constant(x)

    assert_right(function, leaf(4, 6), factor=1 + 1e-12)
    assert_right(function, leaf(4, 6), factor=1 + 1e-5, reference=lambda x: function(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_warp_on_pixel_centres(dtype):
    grid = F.affine_grid(torch.eye(2, 3, dtype=dtype)[None], (1, 1, 3, 4), align_corners=True)
    image = leaf(1, 1, 3, 4, dtype=dtype)
    assert_right(lambda x: F.grid_sample(x, grid, align_corners=True), image, factor=1.001)


def test_a_ctc_loss_with_lists_of_lengths():
    labels, x = torch.tensor([[1, 2], [2, 2]]), leaf(6, 2, 3, dtype=torch.bfloat16)
    assert_right(
        lambda x: F.ctc_loss(x.float().log_softmax(-1), labels, [6, 5], [2, 2]), x, factor=1.5
    )


def energy(v):
    return (v.sin() * v.softmax(0)).sum()


TRANSFORMS = {
    "grad": func.grad(energy),
    "jacrev": func.jacrev(lambda v: v.tanh() * v.sum()),
    "jacfwd": func.jacfwd(lambda v: v.tanh() * v.sum()),
    "hessian": func.hessian(lambda v: v.tanh().prod()),
    "vmap": lambda v: func.vmap(func.grad(energy))(torch.stack([v, v * v])),
    "layer norm": func.grad(lambda v: F.layer_norm(v, [4]).sin().sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms_are_recorded(name):
    """A reference in float32 gets no finite differences in place of a recording."""
    function, v = TRANSFORMS[name], leaf(4, dtype=torch.float32)
    assert check(function, v).ok
    assert_right(function, v, reference=lambda v: function(v))


def test_a_stop_inside_a_transform():
    assert check(func.grad(lambda v: (v * v * v.detach()).sum()), leaf(4)).verdict == "wrong"


HIGHER_ORDER = {
    "cond": (
        lambda x, v: torch.cond(x.sum() > 99, lambda x: x * v, lambda x: x + v.sin(), (x,)),
        lambda x, v: x + v.sin(),
    ),
    "while_loop": (
        lambda x, v: while_loop(
            lambda i, _: i < 2, lambda i, y: (i + 1, y.sin() * v), (torch.tensor(0), x)
        )[1],
        lambda x, v: (x.sin() * v).sin() * v,
    ),
    "scan": (
        lambda x, v: scan(lambda total, row: (total * row, total + row), v, x),
        lambda x, v: (v * x[0] * x[1], torch.stack([v + x[0], v * x[0] + x[1]])),
    ),
    "map": (lambda x, v: map_rows(lambda row, v: row.sin() * v, x, v), lambda x, v: x.sin() * v),
}


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_higher_order_operators_are_recorded(name):
    definition, plain = HIGHER_ORDER[name]
    inputs = leaf(2, 3, dtype=torch.float32), leaf(3, dtype=torch.float32)
    assert_right(plain, *inputs, position=1, reference=definition)


@pytest.mark.slow
def test_cond_as_the_first_use_of_the_compiler():
    code = """if True:
        import gradoracle, torch
        compile, x = torch.compile, torch.linspace(0.5, 2, 4, requires_grad=True)
        def function(x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        gradoracle.gradcheck(torch.sin, x, reference=function)
        gradoracle.gradcheck(function, x)
        assert torch.compile is compile
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 1.2)])
def test_flex_attention_as_a_definition(dtype, factor):
    def window(b, h, i, j):
        return (i >= j) & (i - j < 6)

    mask, places = create_block_mask(window, None, None, 16, 16, "cpu"), torch.arange(16)

    def definition(q, k, v, bias):
        def capped(score, b, h, i, j):
            return 5 * (score / 5).tanh() + bias[h, j]

        return flex_attention(q, k, v, capped, mask, enable_gqa=True)

    def attention(q, k, v, bias):
        k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
        scores = 5 * (q.float() @ k.mT / 8**0.5 / 5).tanh() + bias[:, None]
        scores = scores.masked_fill(~window(0, 0, places[:, None], places), -math.inf)
        return (scores.softmax(-1) @ v).to(dtype)

    shapes = (1, 4, 16, 8), (1, 2, 16, 8), (1, 2, 16, 8), (4, 16)
    inputs = [leaf(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]
    assert_right(attention, *inputs, factor=factor, position=3, reference=definition)
    assert check(definition, *inputs).verdict == "unsupported"  # The CPU has no backward for it.


@pytest.mark.slow
def test_flex_attention_on_frozen_operands():
    q, k, v = leaf(3, 1, 1, 16, 16, dtype=torch.float32).detach()

    def gated(gate):
        return gate * flex_attention(q, k, v, score_mod=lambda s, b, h, i, j: s + (i - j))

    assert_right(gated, leaf(16, dtype=torch.float32))


def test_an_exported_program():
    x, model = leaf(4, 3, dtype=torch.bfloat16), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    exported = torch.export.export(model.eval().bfloat16(), (x,))
    assert check(exported.run_decompositions().module(), x).ok


def test_a_float64_matrix_exponential_is_not_blamed_under_a_loss_scale():
    assert_right(lambda x: torch.matrix_exp(0.3 * x), leaf(3, 3))
