"""Four common ways to check a gradient, which the benchmarks score beside gradoracle.

All but gradcheck get one random cotangent for each order, and compare with autodiff of the kernel's
plain definition: JAX's, or PyTorch's if that is the only definition.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
import torch

from benchmarks.kernels.toolkit import Case

Arrays = list[np.ndarray]
Tensors = list[torch.Tensor]


def _leaves(inputs: Tensors) -> Tensors:
    return [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]


def _torch_gradients(
    function: Callable[..., Any], case: Case, inputs: Tensors, dtype: str, seed: int
) -> tuple[Arrays, list[Arrays]]:
    """The gradients of every order, and their cotangents, which are numbers of `dtype`."""
    generator, leaves = torch.Generator().manual_seed(seed), _leaves(inputs)
    outputs, wrt = jax.tree.leaves(function(*leaves)), [x for x in leaves if x.requires_grad]
    gradients, cotangents = [], []
    for order in range(1, case.order + 1):
        drawn = [torch.randn(y.shape, generator=generator) for y in outputs]
        vectors = [v.to(getattr(torch, dtype)).to(y.dtype) for v, y in zip(drawn, outputs)]
        cotangents.append([v.double().numpy().copy() for v in vectors])
        # Training on forces also differentiates a backward pass with respect to its cotangent.
        is_varied = order < case.order and case.reference is None
        varied = [v.requires_grad_() for v in vectors] if is_varied else []
        outputs = torch.autograd.grad(
            outputs, wrt, vectors, create_graph=case.order > 1, materialize_grads=True
        )
        gradients += [g.detach().double().numpy() for g in outputs]
        wrt = [*wrt, *varied]
    return gradients, cotangents


@cache
def _jax_derivative(definition: Callable[..., Any]) -> Callable[..., Any]:
    def gradients(xs: Any, cotangents: Any, integers: Any) -> Any:
        function, found = lambda xs: jax.tree.leaves(definition(*xs, *integers)), []
        for vectors in cotangents:

            def function(xs: Any, lower: Any = function, vectors: Any = vectors) -> Any:
                ys, pull = jax.vjp(lower, xs)
                return pull([v.astype(y.dtype) for v, y in zip(vectors, ys)])[0]

            found += function(xs)
        return found

    # Without this option XLA keeps half-precision intermediates in float32.
    return jax.jit(gradients, compiler_options={"xla_allow_excess_precision": False})


def _jax_gradients(case: Case, inputs: Tensors, cotangents: list[Arrays], dtype: str) -> Arrays:
    floats = [x.double().numpy() for x in inputs if x.is_floating_point()]
    integers = [x.numpy() for x in inputs[len(floats) :]]
    with jax.enable_x64(True):
        rounded = jax.tree.map(lambda x: x.astype(dtype), (floats, cotangents))
        return [np.asarray(g, float) for g in _jax_derivative(case.reference)(*rounded, integers)]


def _gradcheck(case: Case, inputs: Tensors, seed: int) -> bool:
    torch.manual_seed(seed)
    checks = [torch.autograd.gradcheck, torch.autograd.gradgradcheck][: case.order]
    leaves = _leaves(inputs)
    # After a failure gradcheck builds the whole Jacobian for its message, which takes gigabytes.
    module = sys.modules["torch.autograd.gradcheck"]
    brief = patch.object(module, "_run_slow_mode_and_get_error", return_value="")
    with brief, warnings.catch_warnings(action="ignore"):
        return all(c(case.candidate, leaves, fast_mode=True, raise_exception=False) for c in checks)


def _close(got: Arrays, exact: Arrays, dtype: str, **tolerances: float) -> bool:
    try:
        for pair in zip(got, exact, strict=True):
            rounded = (torch.tensor(g).to(getattr(torch, dtype)) for g in pair)
            torch.testing.assert_close(*rounded, **tolerances)
    except AssertionError:
        return False
    return True


def others(case: Case, dtype: str, seed: int) -> dict[str, bool]:
    """Whether each of the four common checks passes a kernel."""
    inputs = case.inputs(dtype, seed)
    got, cotangents = _torch_gradients(case.candidate, case, inputs, dtype, seed)
    if case.reference is None:
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact, _ = _torch_gradients(case.torch_reference, case, wide, dtype, seed)
        baseline, _ = _torch_gradients(case.torch_reference, case, inputs, dtype, seed)
    else:
        exact = _jax_gradients(case, inputs, cotangents, "float64")
        baseline = _jax_gradients(case, inputs, cotangents, dtype)
    return {
        "torch gradcheck, fast mode": _gradcheck(case, inputs, seed),
        "assert_close against float64": _close(got, exact, dtype),
        "atol = rtol = 1e-2": _close(got, exact, dtype, atol=1e-2, rtol=1e-2),
        "FlashAttention's rule: twice the eager error": all(
            np.max(abs(g - e)) <= 2 * np.max(abs(b - e)) for g, e, b in zip(got, exact, baseline)
        ),
    }
