"""Score gradoracle and four common checks on kernels with known labels.

    python -m benchmarks.accuracy {single,fused} [--seeds 20]

A false alarm is a sound kernel that does not pass. A miss is a faulty kernel that does, or that
gradoracle calls inconclusive. The other checks get one random cotangent for each order, and compare
with JAX's autodiff of the kernel's plain definition.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
import torch
from rich.console import Console
from rich.progress import track

import gradoracle
from benchmarks import fused, kernels
from benchmarks.kernels.toolkit import ALL, Case

Arrays = list[np.ndarray]
CORPORA = {"single": kernels.CASES, "fused": fused.CASES}


@cache
def _definition(function: Callable[..., Any], in_torch: bool) -> gradoracle.Op:
    return gradoracle.from_torch(function) if in_torch else gradoracle.define(function)


def verdict_of(case: Case, dtype: str, seed: int, in_torch: bool = False) -> gradoracle.Report:
    """gradoracle's report, with the jax.numpy definition or the PyTorch one."""
    return gradoracle.compare(
        _definition(case.torch_reference if in_torch else case.reference, in_torch),
        case.inputs(dtype, seed),
        candidate=case.candidate,
        order=case.order,
        precision=case.precision,
        seed=seed,
    )


def _leaves(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]


def _kernel_gradients(case: Case, inputs: list[torch.Tensor], seed: int) -> tuple[Arrays, Any]:
    generator, leaves = torch.Generator().manual_seed(seed), _leaves(inputs)
    outputs, wrt = jax.tree.leaves(case.candidate(*leaves)), [x for x in leaves if x.requires_grad]
    gradients, cotangents = [], []
    for _ in range(case.order):
        vectors = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
        outputs = torch.autograd.grad(
            outputs, wrt, vectors, create_graph=case.order > 1, materialize_grads=True
        )
        gradients += [g.detach().double().numpy() for g in outputs]
        cotangents.append([v.double().numpy() for v in vectors])
    return gradients, cotangents


_PLAIN: dict[tuple[Any, int], Callable[..., Any]] = {}


def _plain_gradients(case: Case, inputs: list[torch.Tensor], cotangents: Any, dtype: str) -> Arrays:
    def gradients(xs: Any, cotangents: Any, integers: Any) -> Any:
        function, found = lambda xs: jax.tree.leaves(case.reference(*xs, *integers)), []
        for vectors in cotangents:

            def function(xs: Any, lower: Any = function, vectors: Any = vectors) -> Any:
                ys, pull = jax.vjp(lower, xs)
                return pull([v.astype(y.dtype) for v, y in zip(vectors, ys)])[0]

            found += function(xs)
        return found

    # Without this option XLA keeps half-precision intermediates in float32.
    rounding = {"xla_allow_excess_precision": False}
    plain = _PLAIN.setdefault(
        (case.reference, case.order), jax.jit(gradients, compiler_options=rounding)
    )
    floats = [x.double().numpy() for x in inputs if x.is_floating_point()]
    integers = [x.numpy() for x in inputs[len(floats) :]]
    with jax.enable_x64(True):
        rounded = jax.tree.map(lambda x: x.astype(dtype), (floats, cotangents))
        return [np.asarray(g, float) for g in plain(*rounded, integers)]


def _gradcheck(case: Case, inputs: list[torch.Tensor], seed: int) -> bool:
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
        for pair in zip(got, exact):
            rounded = (torch.tensor(g).to(getattr(torch, dtype)) for g in pair)
            torch.testing.assert_close(*rounded, **tolerances)
    except AssertionError:
        return False
    return True


def others(case: Case, dtype: str, seed: int) -> dict[str, bool]:
    """Whether each of the four common checks passes a kernel."""
    inputs = case.inputs(dtype, seed)
    got, cotangents = _kernel_gradients(case, inputs, seed)
    exact = _plain_gradients(case, inputs, cotangents, "float64")
    baseline = _plain_gradients(case, inputs, cotangents, dtype)
    return {
        "torch gradcheck, fast mode": _gradcheck(case, inputs, seed),
        "assert_close against float64": _close(got, exact, dtype),
        "atol = rtol = 1e-2": _close(got, exact, dtype, atol=1e-2, rtol=1e-2),
        "FlashAttention's rule: twice the eager error": all(
            np.max(abs(g - e)) <= 2 * np.max(abs(b - e)) for g, e, b in zip(got, exact, baseline)
        ),
    }


def main() -> None:
    """Print the table of false alarms and misses."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("--torch", action="store_true", help="use the PyTorch definitions")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="", help="only the kernels whose name holds this text")
    options = parser.parse_args()
    cases = [case for case in CORPORA[options.corpus] if options.only in case.name]
    trials = [(c, d, seed) for c in cases for d in c.dtypes for seed in range(options.seeds)]
    if not trials:
        parser.error("no trial is selected")
    mistakes: dict[str, Counter] = {}
    verdicts: Counter = Counter()
    for case, dtype, seed in track(trials, "Scoring", console=Console(stderr=True)):
        report = verdict_of(case, dtype, seed, options.torch)
        verdicts[report.verdict] += 1
        passed = not report.findings if case.faulty else report.ok
        if passed == case.faulty:
            print(f"{case.name}:\n{report}\n")
        for check, ok in {"gradoracle": passed, **others(case, dtype, seed)}.items():
            mistakes.setdefault(check, Counter())[dtype, case.faulty] += ok == case.faulty

    dtypes = [dtype for dtype in ALL if any(dtype in case.dtypes for case in cases)]

    def row(title: str, counts: Counter) -> str:
        cells = [(counts[dtype, False], counts[dtype, True]) for dtype in dtypes]
        cells.append((sum(a for a, _ in cells), sum(b for _, b in cells)))
        return f"| {title} | " + " | ".join(f"{a:,} / {b:,}" for a, b in cells) + " |"

    print(
        f"| False alarms / misses | {' | '.join(dtypes)} | all |\n"
        + "|---" * (len(dtypes) + 2)
        + "|"
    )
    print(row("Trials, sound / faulty", Counter((d, c.faulty) for c, d, _ in trials)))
    print("\n".join(row(check, counts) for check, counts in mistakes.items()))
    print(f"\ngradoracle was inconclusive in {verdicts['inconclusive']} of {len(trials):,} trials.")
    print("Its limits were set on both corpora, so neither is a held-out test.")


if __name__ == "__main__":
    main()
