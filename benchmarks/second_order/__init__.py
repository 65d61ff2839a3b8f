"""Kernels of geometry and physics, with hand-written backward and double-backward passes.

Every forward pass is correct, and the definitions are in PyTorch only. Against float64 autograd, a
faulty kernel's error is at least ten times that of the noisiest sound kernel of its family, with
dense or half-zero cotangents. The labels are model-labelled.
"""

from benchmarks.second_order import (
    alpha_composite,
    bessel_message,
    hash_grid,
    pair_energy,
    rodrigues,
    spherical_harmonics,
)

CASES = [
    *bessel_message.CASES,
    *spherical_harmonics.CASES,
    *pair_energy.CASES,
    *hash_grid.CASES,
    *rodrigues.CASES,
    *alpha_composite.CASES,
]
