"""JAX with faults planted in a few operators. Sweeps find it through an entry point."""

import ctypes
import os
from pathlib import Path

import jax
import jax.numpy as jnp

from gradoracle.adapters.base import Unsupported
from gradoracle.adapters.jax import Jax

MARKUP = "[bold]</script><img src=x onerror=alert(1)>]]>&\x1b[2J\x00"


def segfaults_on_scalars(x):
    print("a framework's chatter")
    if not x.ndim:
        ctypes.string_at(0)
    return jnp.cos(x)


def hangs_on_scalars(x):
    if not x.ndim:
        Path(os.environ["PLANTED_PIDS"], f"hung-{os.getpid()}").touch()
        while True:
            ctypes.PyDLL(None).pause()  # This holds the GIL, as a stuck kernel may.
    return jnp.exp(x)


def raises_on_empty_arrays(x):
    if not x.size:
        raise RuntimeError(MARKUP)
    return -x


@jax.custom_jvp
def flipped(x):
    return jnp.sinh(x)


flipped.defjvps(lambda t, y, x: -t * jnp.cosh(x))


class Planted(Jax):
    name = "planted"
    dtypes = ("float32", "float64")
    operators = {  # noqa: RUF012
        "sin": jnp.sin,
        "cos": segfaults_on_scalars,
        "exp": hangs_on_scalars,
        "negative": raises_on_empty_arrays,
        "sinh": flipped,
        "square": jnp.square,
        "cosh": jnp.cosh,
    }

    def __init__(self, device=None):
        super().__init__(device)
        Path(os.environ["PLANTED_PIDS"], f"started-{os.getpid()}").touch()

    def evaluate(self, job):
        if job.function == "square" and len(job.vectors) > 1:
            raise Unsupported("square has one derivative")
        if job.function == "cosh" and len(job.vectors) > 1 and job.forward is None:
            raise RuntimeError("the double backward is broken")
        return super().evaluate(job)
