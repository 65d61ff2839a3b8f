"""Score gradoracle and four common checks on kernels with known labels.

    python -m benchmarks.accuracy {single,fused,second-order} [--seeds 20]

A false alarm is a sound kernel that does not pass. A miss is a faulty kernel that does, or that
gradoracle calls inconclusive. The other checks are those of `benchmarks/peers.py`.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import track

import gradoracle
from benchmarks import fused, kernels, second_order
from benchmarks.kernels.toolkit import ALL, Case
from benchmarks.peers import others

CORPORA = {"single": kernels.CASES, "fused": fused.CASES, "second-order": second_order.CASES}


@cache
def _definition(function: Callable[..., Any], in_torch: bool) -> gradoracle.Op:
    return gradoracle.from_torch(function) if in_torch else gradoracle.define(function)


def verdict_of(case: Case, dtype: str, seed: int, in_torch: bool = False) -> gradoracle.Report:
    """gradoracle's report, with the jax.numpy definition or the PyTorch one."""
    in_torch = in_torch or case.reference is None
    return gradoracle.compare(
        _definition(case.torch_reference if in_torch else case.reference, in_torch),
        case.inputs(dtype, seed),
        candidate=case.candidate,
        order=case.order,
        precision=case.precision,
        seed=seed,
    )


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
    if options.torch and not all(case.torch_reference for case in cases):
        parser.error(f"the {options.corpus} kernels have no PyTorch definitions")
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
    print("It was developed against these corpora, so none is a held-out test.")


if __name__ == "__main__":
    main()
