"""Random small PyTorch programs, some with a planted fault, and what differences say of them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.kernels import kernel

SHAPE = (3, 4)
KEYS = torch.randint(3, (40,), generator=torch.Generator().manual_seed(0))
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Makes a tensor of `SHAPE` from two earlier ones."""


def written_through_a_view(a, b):
    y = a.clone()
    y[1:, ::2] += b[:2, 1:3].sin()
    y.t()[3].mul_(b[:, 0])
    return y


def filled_row_by_row(a, b):
    y = torch.empty_like(a)
    for t in range(len(a)):
        y[t] = (a[t] + (y[t - 1].clone() * b[t] if t else 0)).tanh()
    return y


def halved_until_small(a, _):
    while a.abs().max() > 0.7:
        a = a / 2
    return a


def fixed_point(x, tolerance):
    y = torch.zeros_like(x)
    while ((0.3 * y + x).tanh() - y).abs().max() > tolerance:
        y = (0.3 * y + x).tanh()
    return y


def implicit(factor):
    def backward(g, y, _):
        return factor * g * (1 - y * y) / (1 - 0.3 * (1 - y * y))

    return kernel(lambda x: fixed_point(x, 1e-10 if x.itemsize == 8 else 1e-6), backward)


def product(first, second):
    return kernel(lambda a, b: a * b.sin(), lambda g, _, a, b: (first(g, b), second(g, a, b)))


def under_no_grad(a, b):
    with torch.no_grad():
        scale = b.sigmoid()
    return a * scale


def overwritten_unseen(a, _):
    y = a * 1
    y.data.mul_(1.5)
    return y


def row_under_no_grad(a, b):
    y = a + 0
    with torch.no_grad():
        y[0] = b[1]
    return y


SOUND: dict[str, Step] = {
    "product": lambda a, b: a * b,
    "quotient": lambda a, b: a / (1 + b * b),
    "difference": lambda a, b: a - 0.3 * b,
    "tanh": lambda a, _: a.tanh(),
    "gelu": lambda a, b: F.gelu(a) + b,
    "relu": lambda a, b: a.relu() + 0.1 * b,
    "clamp": lambda a, _: a.clamp(-0.8, 0.9),
    "maximum": torch.maximum,
    "huber": lambda a, _: torch.where(a.abs() < 1, a * a / 2, a.abs() - 0.5),
    "softmax": lambda a, b: a.softmax(-1) * b,
    "layer norm": lambda a, b: F.layer_norm(a, [4], b[0], eps=0.1),
    "matmul": lambda a, b: (a @ b.T).tanh() @ a,
    "cumsum": lambda a, _: a.cumsum(1),
    "broadcast": lambda a, b: a * b.mean(0) + b[:, :1],
    "reshape": lambda a, _: a.t().reshape(SHAPE),
    "flip": lambda a, b: a.flip(0) + b.roll(1, 1),
    "unfold": lambda a, _: a.flatten()[:6].unfold(0, 4, 1),
    "view write": written_through_a_view,
    "buffer": filled_row_by_row,
    "sort": lambda a, _: a.sort(-1).values,
    "argsort": lambda a, b: a.gather(1, b.argsort(-1, descending=True)),
    "tied keys": lambda a, _: a.flatten()[KEYS.argsort()[:12] % 12].view(SHAPE),
    "tied top": lambda a, b: a.gather(1, (b > 0).float().topk(4).indices),
    "top": lambda a, b: a * b.topk(2).values.sum(-1, keepdim=True),
    "median": lambda a, b: a - b.median(1, keepdim=True).values,
    "mask": lambda a, b: a.masked_fill(b > 0.2, 0.1),
    "masked sum": lambda a, b: a + b[a > 0.1].sum(),
    "branch": lambda a, b: a.sin() if b.sum() > 0.1 else a.cos(),
    "while": halved_until_small,
    "unrolled solver": lambda a, _: fixed_point(a, 1e-3),
    "narrow choice": lambda a, b: a * torch.where(b > 0.1, 1.0, 0.1),
    "narrow table": lambda a, _: a * torch.linspace(0.1, 2, 4).cos(),
    "count": lambda a, b: a / (1 + (b > 0.1).sum().item()),
    "shift by item": lambda a, _: (a - a.max().item()).log_softmax(-1),
    "shift by detach": lambda a, _: (a - a.amax(1, keepdim=True).detach()).softmax(-1),
    "detached mask": lambda a, b: a * (b.detach() > 0.1),
    "checkpoint": lambda a, b: checkpoint(lambda a: a.sin() * b, a, use_reentrant=False),
    "vmap": lambda a, b: torch.vmap(lambda p, q: p * p.dot(q).tanh())(a, b),
    "grad": lambda a, b: torch.func.grad(lambda p: (p * b).sin().sum())(a),
    "custom": product(lambda g, b: g * b.sin(), lambda g, a, b: g * a * b.cos()),
    "implicit": lambda a, _: implicit(1)(a),
}
FAULTY: dict[str, Step] = {
    "detach": lambda a, b: a * b.detach(),
    "data": lambda a, b: a + b.data.sin(),
    "item": lambda a, b: a / (1 + b.norm().item()),
    "float": lambda a, b: a * math.cos(float(b.detach()[0, 1])),
    "list": lambda a, b: a * a.new_tensor(b.tolist()),
    "numpy": lambda a, b: a + torch.from_numpy(b.detach().numpy() ** 2),
    "no_grad": under_no_grad,
    "unseen write": overwritten_unseen,
    "unseen row": row_under_no_grad,
    "straight through": lambda a, _: a + (a.round() - a).detach(),
    "scaled": product(lambda g, b: 1.01 * g * b.sin(), lambda g, a, b: g * a * b.cos()),
    "lost": product(lambda g, b: g * b.sin(), lambda g, a, b: None),
    "flipped": product(lambda g, b: g.flip(1) * b.sin(), lambda g, a, b: g * a * b.cos()),
    "implicit scaled": lambda a, _: implicit(1.01)(a),
}


@dataclass
class Program:
    """Each step names its operands by their places among the two inputs and the earlier results."""

    steps: tuple[tuple[str, int, int], ...]
    seed: int

    def __call__(self, x, w):
        values = [x, w]
        for name, first, second in self.steps:
            values.append((SOUND | FAULTY)[name](values[first], values[second]))
        return values[-1]

    def inputs(self, dtype):
        drawn = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(self.seed))
        return tuple(x.to(dtype).clone().requires_grad_() for x in drawn)


def draw(seed: int) -> Program:
    """Odd seeds have one faulty step, though its fault may not reach the gradient."""
    choose = random.Random(seed)
    names = choose.choices(list(SOUND), k=choose.randint(1, 4))
    if seed % 2:
        names.insert(choose.randint(0, len(names)), choose.choice(list(FAULTY)))
    places = [(k + 1, choose.randint(0, k + 1)) for k in range(len(names))]
    pairs = [pair if choose.random() < 0.7 else pair[::-1] for pair in places]
    return Program(tuple((name, *pair) for name, pair in zip(names, pairs)), seed)


def error_of_autograd(program: Program) -> float | None:
    """How far autograd's Jacobian is from differences, relative to the largest entry or to 1.

    None if the two sides of a difference disagree, as on a kink, where neither need be right.
    """
    point = torch.stack(program.inputs(torch.float64)).detach()

    def function(both):
        return program(*both.clone().requires_grad_()).detach().flatten()

    step, base = 1e-6, function(point)
    moves = step * torch.eye(point.numel(), dtype=point.dtype).view(-1, *point.shape)
    up, down = (
        torch.stack([function(point + s * d) - base for d in moves]) / step for s in (1, -1)
    )
    slopes = (up - down) / 2
    size = max(1.0, slopes.abs().max().item())
    mixed = torch.randn(len(moves), generator=torch.Generator().manual_seed(0)).to(point)
    along = (function(point + torch.tensordot(mixed, moves, 1)) - base) / step
    if max((up + down).abs().max(), (along - mixed @ slopes).abs().max()) > 1e-3 * size:
        return None
    found = torch.autograd.functional.jacobian(program, program.inputs(torch.float64))
    found = torch.cat([part.reshape(len(base), -1) for part in found], 1)
    return (found.T - slopes).abs().max().item() / size
