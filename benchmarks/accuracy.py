"""Score gradoracle and four common checks on kernels with known labels.

    python -m benchmarks.accuracy [--seeds 20]

A false alarm is a sound kernel that does not pass. A miss is a faulty kernel that does, or that
gradoracle calls inconclusive. The other checks get one random cotangent an order, and compare
with autograd through the kernel's plain definition.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
import torch
from rich.console import Console
from rich.progress import track

import gradoracle
from benchmarks.kernels import CASES
from benchmarks.kernels.toolkit import ALL, Case

Arrays = list[np.ndarray]


def inputs_of(case: Case, dtype: str, seed: int) -> list[torch.Tensor]:
    """A case's inputs, rounded to a dtype."""
    arrays = case.make_inputs(np.random.default_rng(seed))
    return [torch.tensor(x).to(getattr(torch, dtype)) for x in arrays]


def verdict_of(case: Case, dtype: str, seed: int) -> gradoracle.Report:
    """gradoracle's report, with default arguments."""
    inputs = inputs_of(case, dtype, seed)
    return gradoracle.compare(
        case.reference, inputs, candidate=case.candidate, order=case.order, seed=seed
    )


def _kernel_gradients(case: Case, inputs: list[torch.Tensor], seed: int) -> tuple[Arrays, Any]:
    generator, leaves = torch.Generator().manual_seed(seed), [x.clone() for x in inputs]
    outputs = [case.candidate(*(x.requires_grad_() for x in leaves))]
    gradients, cotangents = [], []
    for _ in range(case.order):
        vectors = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
        outputs = list(
            torch.autograd.grad(outputs, leaves, vectors, create_graph=True, materialize_grads=True)
        )
        gradients += [g.detach().double().numpy() for g in outputs]
        cotangents.append([v.double().numpy() for v in vectors])
    return gradients, cotangents


_PLAIN: dict[tuple[Any, int], Callable[..., Any]] = {}


def _plain_gradients(case: Case, inputs: list[torch.Tensor], cotangents: Any, dtype: str) -> Arrays:
    def gradients(xs: Any, cotangents: Any) -> Any:
        function, found = lambda xs: [case.reference(*xs)], []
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
    arguments = ([x.double().numpy() for x in inputs], cotangents)
    with jax.enable_x64(True):
        return [
            np.asarray(g, float) for g in plain(*jax.tree.map(lambda x: x.astype(dtype), arguments))
        ]


def _gradcheck(case: Case, inputs: list[torch.Tensor], seed: int) -> bool:
    torch.manual_seed(seed)
    checks = [torch.autograd.gradcheck, torch.autograd.gradgradcheck][: case.order]
    leaves = [x.clone().requires_grad_() for x in inputs]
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
    inputs = inputs_of(case, dtype, seed)
    got, cotangents = _kernel_gradients(case, inputs, seed)
    exact = _plain_gradients(case, inputs, cotangents, "float64")
    baseline = _plain_gradients(case, inputs, cotangents, dtype)
    return {
        "torch gradcheck, fast mode": _gradcheck(case, inputs, seed),
        "assert_close against float64": _close(got, exact, dtype),
        "atol = rtol = 1e-2": _close(got, exact, dtype, atol=1e-2, rtol=1e-2),
        "twice the error of a same-dtype baseline": all(
            np.max(abs(g - e)) <= 2 * np.max(abs(b - e)) for g, e, b in zip(got, exact, baseline)
        ),
    }


def main() -> None:
    """Print the table of false alarms and misses."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="", help="only the kernels whose name holds this text")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in case.name]
    trials = [(c, d, seed) for c in cases for d in c.dtypes for seed in range(options.seeds)]
    if not trials:
        parser.error("no trial is selected")
    mistakes: dict[str, Counter] = {}
    for case, dtype, seed in track(trials, "Scoring", console=Console(stderr=True)):
        report = verdict_of(case, dtype, seed)
        passed = not report.findings if case.faulty else report.ok
        if passed == case.faulty:
            print(f"{case.name}:\n{report}\n")
        for check, ok in {"gradoracle": passed, **others(case, dtype, seed)}.items():
            mistakes.setdefault(check, Counter())[dtype, case.faulty] += ok == case.faulty

    def row(title: str, counts: Counter) -> str:
        cells = [(counts[dtype, False], counts[dtype, True]) for dtype in ALL]
        cells.append((sum(a for a, _ in cells), sum(b for _, b in cells)))
        return f"| {title} | " + " | ".join(f"{a:,} / {b:,}" for a, b in cells) + " |"

    print(f"| False alarms / misses | {' | '.join(ALL)} | all |\n|---|" + "---|" * (len(ALL) + 1))
    print(row("Trials, sound / faulty", Counter((d, c.faulty) for c, d, _ in trials)))
    print("\n".join(row(check, counts) for check, counts in mistakes.items()))


if __name__ == "__main__":
    main()
