"""`check_grads` against JAX's own, on diffrax, optimistix, lineax and optax.

Each call is the first in its process, since compiling is most of what either one costs.

Run: python -m benchmarks.jax_libraries [NAME...]
"""

import sys
import time
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
from jax import test_util

import gradoracle
from benchmarks.timing import Line, fresh, print_heading


def tolerances(x):
    return dict.fromkeys(("rtol", "atol"), 1e-8 if x.dtype == np.float64 else 1e-5)


def field(t, y, rates):
    return jnp.sin(y[::-1]) - rates * y


def ode(adjoint, start, rates, field=field):
    controller = diffrax.PIDController(**tolerances(start))
    options = {"args": rates, "adjoint": adjoint, "stepsize_controller": controller}
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5(), 0, 1, 0.1, start, **options
    ).ys


def root(a):
    solver = optimistix.Newton(**tolerances(a))
    return optimistix.root_find(lambda y, a: y**3 + y - a, solver, jnp.ones_like(a), a).value


def fixed_point(a):
    solver = optimistix.FixedPointIteration(**tolerances(a))
    return optimistix.fixed_point(
        lambda y, a: jnp.cos(y) / 2 + a, solver, jnp.ones_like(a), a
    ).value


def least_squares(data):
    def misfit(p, data):
        return p[0] * jnp.exp(p[1] * jnp.linspace(0, 1, len(data), dtype=data.dtype)) - data

    solver = optimistix.LevenbergMarquardt(**tolerances(data))
    return optimistix.least_squares(misfit, solver, jnp.ones(2, data.dtype), data).value


def linear(solver, m, b):
    matrix = m @ m.T + jnp.eye(len(b), dtype=b.dtype)
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    solver = solver(**tolerances(b)) if solver in (lineax.CG, lineax.GMRES) else solver()
    return lineax.linear_solve(operator, b, solver).value


def ctc(logits):
    labels, padding = jnp.array([[1, 2], [3, 3]]), partial(jnp.zeros, dtype=logits.dtype)
    return optax.ctc_loss(logits, padding(logits.shape[:2]), labels, padding(labels.shape))


def with_labels(loss, squash):
    return lambda labels, logits: loss(logits, squash(labels))


_normal = np.random.default_rng(0).normal
_ODE, _SYSTEM = ([1, 0.5, -0.3], [0.5, 1, 2]), (_normal(size=(5, 5)), _normal(size=5))
_PAIR = _normal(size=(8, 5)), _normal(size=(8, 5))
PROBLEMS = {
    "diffrax-checkpointed": (partial(ode, diffrax.RecursiveCheckpointAdjoint()), _ODE),
    "diffrax-backsolve": (partial(ode, diffrax.BacksolveAdjoint()), _ODE),
    "diffrax-direct": (partial(ode, diffrax.DirectAdjoint()), _ODE),
    "optimistix-root": (root, ([0.5, 1, 3],)),
    "optimistix-fixed-point": (fixed_point, ([0.5, 1, 3],)),
    "optimistix-least-squares": (least_squares, ([1, 1.3, 1.4, 1.9, 2.2, 2.8],)),
    "lineax-lu": (partial(linear, lineax.LU), _SYSTEM),
    "lineax-cg": (partial(linear, lineax.CG), _SYSTEM),
    "lineax-gmres": (partial(linear, lineax.GMRES), _SYSTEM),
    "optax-softmax": (with_labels(optax.safe_softmax_cross_entropy, jax.nn.softmax), _PAIR),
    "optax-sigmoid": (with_labels(optax.sigmoid_binary_cross_entropy, jax.nn.sigmoid), _PAIR),
    "optax-focal": (with_labels(optax.sigmoid_focal_loss, jax.nn.sigmoid), _PAIR),
    "optax-huber": (optax.huber_loss, _PAIR),
    "optax-cosine": (optax.cosine_distance, _PAIR),
    "optax-ctc": (ctc, (_normal(size=(2, 6, 4)),)),
}
"""Each function, with its inputs."""


def measure(name: str, dtype: str, ours: bool) -> float:
    """The processor's seconds for one check, once the checker has been imported and used."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    check_grads = gradoracle.check_grads if ours else test_util.check_grads
    check_grads(jnp.sin, (jnp.ones(2),), 1, ["rev"])
    function, inputs = PROBLEMS[name]
    arrays, start = [jnp.asarray(x, dtype) for x in inputs], time.process_time()
    try:
        check_grads(function, arrays, 1, ["rev"])
    except AssertionError:
        if ours:  # JAX's own may fail a sound gradient in float32, and is timed all the same.
            raise
    return time.process_time() - start


def main() -> None:
    print_heading()
    for name in sys.argv[1:] or PROBLEMS:
        for dtype in ("float32", "float64"):
            ours, theirs = (fresh(measure, name, dtype, own) for own in (True, False))
            print(Line(f"{name}, {dtype}", ours, "JAX's check_grads", theirs, 3), flush=True)


if __name__ == "__main__":
    main()
