"""Random compositions of primitives, each written once for jax.numpy and once for PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

SIDE = 12


def _both(name, wrap=lambda x: x):
    return lambda x: getattr(jnp, name)(wrap(x)), lambda x: getattr(torch, name)(wrap(x))


def _same(function):
    return function, function


UNARY = {
    **{name: _both(name) for name in ("sin", "cos", "tanh", "arctan", "arcsinh", "abs", "square")},
    **{name: _both(name, lambda x: x / (1 + abs(x))) for name in ("exp", "expm1", "tan", "sinh")},
    **{name: _both(name, lambda x: x * x + 0.3) for name in ("log", "log1p", "sqrt", "reciprocal")},
    "arcsin": _both("arcsin", lambda x: x / (1.2 + abs(x))),
    "affine": _same(lambda x: 0.7 * x + 0.3),
    "cube": _same(lambda x: (x / 2) ** 3),
    "erf": (jax.lax.erf, torch.erf),
    "sigmoid": (jax.nn.sigmoid, torch.sigmoid),
    "softplus": (jax.nn.softplus, F.softplus),
    "silu": (jax.nn.silu, F.silu),
    "relu": (jax.nn.relu, torch.relu),
    "clip": (lambda x: jnp.clip(x, -0.7, 0.9), lambda x: x.clamp(-0.7, 0.9)),
    "where": (lambda x: jnp.where(x > 0.2, x, x * x), lambda x: torch.where(x > 0.2, x, x * x)),
    "centre": _same(lambda x: x - x.mean(0)),
    "spread sum": _same(lambda x: x * x.sum(1)[:, None] / SIDE),
    "less max": (lambda x: x - x.max(0), lambda x: x - x.amax(0)),
    "cumsum": _same(lambda x: x.cumsum(1) / 3),
    "softmax": (jax.nn.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (jax.nn.log_softmax, lambda x: x.log_softmax(-1)),
    "less logsumexp": (lambda x: x - jax.nn.logsumexp(x, 0), lambda x: x - x.logsumexp(0)),
    "normalise": _same(lambda x: x / ((x * x).mean(1)[:, None] + 0.1) ** 0.5),
    "transpose": _same(lambda x: x.T),
    "gather": _same(lambda x: x[np.arange(SIDE) ** 2 % SIDE]),
    "sort": (jnp.sort, lambda x: x.sort().values),
}
BINARY = {
    "add": _same(lambda a, b: a + b),
    "subtract": _same(lambda a, b: a - b),
    "multiply": _same(lambda a, b: a * b),
    "divide": _same(lambda a, b: a / (b * b + 0.5)),
    "matmul": _same(lambda a, b: a @ b / 3),
    "maximum": (jnp.maximum, torch.maximum),
    "logaddexp": (jnp.logaddexp, torch.logaddexp),
}


def build(steps, side):
    """The function of two inputs that takes these steps: in jax.numpy for side 0, else PyTorch."""

    def function(*inputs):
        values = list(inputs)
        for name, operands in steps:
            values.append((UNARY | BINARY)[name][side](*(values[k] for k in operands)))
        return values[-1]

    return function


def compose(seed):
    """A definition, the same in PyTorch, two inputs, and the steps by name."""
    random = np.random.default_rng(seed)
    steps = [(random.choice(list(BINARY)), (0, 1))]
    for count in range(3, 3 + random.integers(1, 6)):
        if random.random() < 0.3:
            steps.append((random.choice(list(BINARY)), (count - 1, random.integers(count))))
        else:
            steps.append((random.choice(list(UNARY)), (count - 1,)))

    inputs = random.normal(size=(2, SIDE, SIDE))
    return build(steps, 0), build(steps, 1), inputs, [(str(n), operands) for n, operands in steps]
