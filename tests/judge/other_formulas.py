"""Sound backward passes whose algebra differs from what autodiff makes of the definition.

Each entry is a definition, a forward, a hand-written `backward(grad, output, *inputs)`, and the
inputs' shapes, with a mean and a spread.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F


class Formula(NamedTuple):
    definition: Any
    forward: Any
    backward: Any
    shapes: list
    mean: float = 0.0
    spread: float = 1.0
    order: int = 2


def mean(x):
    return x.mean(-1, keepdim=True)


def total(x):
    return x.sum(-1, keepdim=True)


def layer_norm(x, w):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w


def torch_layer_norm(x, w):
    return F.layer_norm(x, w.shape, w)


def layer_norm_backward(variance, unit_from):
    def backward(g, y, x, w):
        rstd = torch.rsqrt(variance(x) + 1e-5)
        unit = unit_from(y, x, w, rstd)
        scaled = g * w
        return rstd * (scaled - mean(scaled) - unit * mean(scaled * unit)), (g * unit).sum(0)

    return backward


def two_pass(x):
    return mean((x - mean(x)) ** 2)


def centred(y, x, w, rstd):
    return (x - mean(x)) * rstd


def cosine(a, b):
    return (a * b).sum(-1) / jnp.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def cosine_backward(g, y, a, b):
    g, y, na, nb = g[:, None], y[:, None], total(a * a), total(b * b)
    return g * (b / (na * nb).sqrt() - y * a / na), g * (a / (na * nb).sqrt() - y * b / nb)


def mish_backward(g, y, x):
    e = x.exp()
    omega = 4 * (x + 1) + 4 * e * e + e**3 + e * (4 * x + 6)
    return g * e * omega / (2 * e + e * e + 2) ** 2


def tanh_gelu_backward(g, y, x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    s = torch.sigmoid(2 * inner)
    return g * (s + 2 * x * s * (1 - s) * math.sqrt(2 / math.pi) * (1 + 0.134145 * x * x))


def recurrence(a, x):
    def advance(h, row):
        return (jnp.tanh(row[0]) * h + row[1],) * 2

    return jax.lax.scan(advance, jnp.zeros(x.shape[1]), (a, x))[1]


def torch_recurrence(a, x):
    states = [torch.zeros_like(x[0])]
    for gate, row in zip(a.tanh(), x):
        states.append(gate * states[-1] + row)
    return torch.stack(states[1:])


def recurrence_backward(g, y, a, x):
    gates = a.tanh()
    carried = [g[-1]]
    for k in reversed(range(len(x) - 1)):
        carried.append(g[k] + gates[k + 1] * carried[-1])
    dx = torch.stack(carried[::-1])
    return dx * F.pad(y[:-1], (0, 0, 1, 0)) * (1 - gates * gates), dx


def attention(q, k, v):
    return jax.nn.softmax(q @ k.T / 4) @ v


def attention_backward(g, y, q, k, v):
    scores = q @ k.T * (math.log2(math.e) / 4)
    peak = scores.amax(-1, keepdim=True)
    p = torch.exp2(scores - (peak + total(torch.exp2(scores - peak)).log2()))
    ds = p * (g @ v.T - total(g * y)) / 4
    return ds @ k, ds.T @ q, p.T @ g


def distances(a, b):
    return jnp.sqrt(((a[:, None] - b) ** 2).sum(-1))


def distances_backward(g, y, a, b):
    ratio = g / y
    return total(ratio) * a - ratio @ b, total(ratio.T) * b - ratio.T @ a


def bce(x, t):
    t = jax.nn.sigmoid(t)
    return (jnp.maximum(x, 0) - x * t + jnp.log1p(jnp.exp(-abs(x)))).mean()


def kl(x, t):
    return (jax.nn.softmax(t) * (jax.nn.log_softmax(t) - jax.nn.log_softmax(x))).sum(-1)


def torch_kl(x, t):
    return (t.softmax(-1) * (t.log_softmax(-1) - x.log_softmax(-1))).sum(-1)


def kl_backward(g, y, x, t):
    g, p = g[:, None], t.softmax(-1)
    return g * (x.softmax(-1) - p), g * p * (t.log_softmax(-1) - x.log_softmax(-1) - y[:, None])


ROWS, VECTOR = [(16, 96)], [(1024,)]
NORM = [(24, 96), (96,)]

FORMULAS = {
    "layer_norm, two passes": Formula(
        layer_norm, torch_layer_norm, layer_norm_backward(two_pass, centred), NORM, 1.0
    ),
    "layer_norm, raw moments": Formula(
        layer_norm,
        torch_layer_norm,
        layer_norm_backward(lambda x: mean(x * x) - mean(x) ** 2, centred),
        NORM,
        2.0,
    ),
    "layer_norm, from the output": Formula(
        layer_norm,
        torch_layer_norm,
        layer_norm_backward(two_pass, lambda y, x, w, rstd: y / w),
        NORM,
        1.0,
        0.2,
        order=1,
    ),
    "variance, by its mean": Formula(
        lambda x: x.var(-1),
        lambda x: x.var(-1, correction=0),
        lambda g, y, x: g[:, None] * (2 / 96 * x - 2 / 96 * mean(x)),
        ROWS,
        3.0,
    ),
    "norm, from the output": Formula(
        lambda x: jnp.linalg.norm(x, axis=-1),
        lambda x: x.norm(dim=-1),
        lambda g, y, x: x * (g / y)[:, None],
        ROWS,
    ),
    "cosine similarity": Formula(cosine, F.cosine_similarity, cosine_backward, ROWS * 2),
    "logsumexp, from the output": Formula(
        lambda x: jax.nn.logsumexp(x, -1),
        lambda x: x.logsumexp(-1),
        lambda g, y, x: g[:, None] * (x - y[:, None]).exp(),
        ROWS,
        10.0,
        3.0,
    ),
    "log_softmax, from the output": Formula(
        jax.nn.log_softmax,
        lambda x: x.log_softmax(-1),
        lambda g, y, x: g - y.exp() * total(g),
        ROWS,
        spread=4.0,
    ),
    "softmax, saturated": Formula(
        jax.nn.softmax,
        lambda x: x.softmax(-1),
        lambda g, y, x: y * g - y * total(g * y),
        [(64, 4)],
        spread=6.0,
    ),
    "cumsum, total less prefix": Formula(
        lambda x: x.cumsum(-1),
        lambda x: x.cumsum(-1),
        lambda g, y, x: total(g) - g.cumsum(-1) + g,
        [(4, 512)],
    ),
    "logcumsumexp": Formula(
        lambda x: jax.lax.cumlogsumexp(x, 1),
        lambda x: x.logcumsumexp(1),
        lambda g, y, x: x.exp() * (g * (-y).exp()).flip(1).cumsum(1).flip(1),
        [(8, 32)],
        spread=2.0,
    ),
    "prod, by division": Formula(
        lambda x: x.prod(-1),
        lambda x: x.prod(-1),
        lambda g, y, x: (g * y)[:, None] / x,
        [(32, 12)],
        1.0,
        0.2,
    ),
    "tanh, by sigmoid": Formula(
        jnp.tanh,
        torch.tanh,
        lambda g, y, x: 4 * g * (2 * x).sigmoid() * (1 - (2 * x).sigmoid()),
        VECTOR,
        spread=3.0,
    ),
    "arcsin, factored": Formula(
        jnp.arcsin, torch.asin, lambda g, y, x: g * ((1 - x) * (1 + x)).rsqrt(), VECTOR, spread=0.2
    ),
    "arctanh, factored": Formula(
        jnp.arctanh, torch.atanh, lambda g, y, x: g / (1 + x) / (1 - x), VECTOR, spread=0.2
    ),
    "soft cap": Formula(
        lambda x: 30 * jnp.tanh(x / 30),
        lambda x: 30 * torch.tanh(x / 30),
        lambda g, y, x: g * (1 - (y / 30) ** 2),
        VECTOR,
        spread=40.0,
    ),
    "silu, from the output": Formula(
        jax.nn.silu, F.silu, lambda g, y, x: g * (y + x.sigmoid() * (1 - y)), VECTOR, spread=4.0
    ),
    "mish, rational": Formula(jax.nn.mish, F.mish, mish_backward, VECTOR, spread=2.0),
    "gelu, by sigmoid": Formula(
        jax.nn.gelu, lambda x: F.gelu(x, approximate="tanh"), tanh_gelu_backward, VECTOR, spread=2.0
    ),
    "elu, from the output": Formula(
        jax.nn.elu, F.elu, lambda g, y, x: g * torch.where(y > 0, 1, y + 1), VECTOR, spread=4.0
    ),
    "log_sigmoid": Formula(
        jax.nn.log_sigmoid, F.logsigmoid, lambda g, y, x: g * (1 - x.sigmoid()), VECTOR, spread=4.0
    ),
    "softsign, from the output": Formula(
        jax.nn.soft_sign, F.softsign, lambda g, y, x: g * (1 - y.abs()) ** 2, VECTOR, spread=3.0
    ),
    "power, from the output": Formula(
        jnp.power,
        torch.pow,
        lambda g, y, a, b: (g * b * y / a, g * y * a.log()),
        VECTOR * 2,
        2.0,
        0.4,
    ),
    "binary cross entropy": Formula(
        bce,
        lambda x, t: F.binary_cross_entropy_with_logits(x, t.sigmoid()),
        lambda g, y, x, t: (
            g * (x.sigmoid() - t.sigmoid()) / 1024,
            -g * x * t.sigmoid() * (1 - t.sigmoid()) / 1024,
        ),
        VECTOR * 2,
        spread=3.0,
    ),
    "kl divergence": Formula(kl, torch_kl, kl_backward, ROWS * 2, spread=2.0),
    "recurrence": Formula(recurrence, torch_recurrence, recurrence_backward, [(12, 16)] * 2),
    "attention, in base 2": Formula(
        attention,
        lambda q, k, v: (q @ k.T / 4).softmax(-1) @ v,
        attention_backward,
        [(40, 16)] * 3,
        spread=1.5,
    ),
    "distances, by matrix products": Formula(
        distances,
        lambda a, b: (a[:, None] - b).norm(dim=-1),
        distances_backward,
        [(12, 8), (20, 8)],
    ),
}
