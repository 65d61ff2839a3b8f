"""Find the smallest error of scale that gradoracle and four common checks see in bfloat16.

    python -m benchmarks.power [--torch] [--seed 0] [--only TEXT]

The first input's gradient of each sound fused kernel, and of a transformer, is made too large by
each step of a ladder in turn. That is done before the gradient is rounded, unless the kernel itself
computes it in bfloat16. A check that fails the sound kernel too sees nothing.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import fused, transformer
from benchmarks.accuracy import verdict_of
from benchmarks.kernels.toolkit import BF16, Case, rescaled
from benchmarks.peers import others

LADDER = (0.3, 0.45, 0.6, 1, 2, 4, 8, 16, 32)
"""In percent."""
GOAL = 0.6
FALSE_ALARM, UNSEEN = "fails the sound kernel", f"over {LADDER[-1]}%"

Smallest = dict[str, float | str]
"""For each check, a step of the ladder, `FALSE_ALARM` or `UNSEEN`."""


def scaled(case: Case, factor: float) -> Case:
    return replace(case, candidate=rescaled(case.candidate, factor), faulty=factor != 1)


def smallest_seen(with_factor: Callable[[float], Case], seed: int, *, in_torch: bool) -> Smallest:
    """Climb the ladder until every check that passes the sound kernel has flagged a step."""
    sound = with_factor(1)
    passes = {"gradoracle": verdict_of(sound, BF16, seed, in_torch).ok, **others(sound, BF16, seed)}
    smallest: Smallest = {check: UNSEEN if ok else FALSE_ALARM for check, ok in passes.items()}
    for percent in LADDER:
        if not (waiting := [check for check, found in smallest.items() if found == UNSEEN]):
            break
        faulty = with_factor(1 + percent / 100)
        passes = others(faulty, BF16, seed)
        if "gradoracle" in waiting:
            passes["gradoracle"] = not verdict_of(faulty, BF16, seed, in_torch).findings
        smallest.update({check: percent for check in waiting if not passes[check]})
    return smallest


def _print_row(title: str, cells: list[float | str]) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:g}%" for cell in cells]
    print(f"| {title} | {' | '.join(texts)} |", flush=True)


def _share(results: list[Smallest], check: str) -> str:
    count = sum(not isinstance(found[check], str) and found[check] <= GOAL for found in results)
    return f"{count} of {len(results)} ({count / len(results):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--torch", action="store_true", help="use the PyTorch definitions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="only the kernels whose name holds this text")
    options = parser.parse_args()
    sound = [case for case in fused.CASES if not case.faulty and BF16 in case.dtypes]
    kernels = {case.name: partial(scaled, case) for case in sound}
    subjects = kernels | {transformer.case(1).name: transformer.case}
    results: dict[str, Smallest] = {}
    for name in (name for name in subjects if options.only in name):
        found = smallest_seen(subjects[name], options.seed, in_torch=options.torch)
        if not results:
            _print_row("Smallest error seen", list(found))
            print("|---" * (len(found) + 1) + "|")
        results[name] = found
        _print_row(name, list(found.values()))
    if not results:
        parser.error(f"no kernel's name holds {options.only!r}")
    if of_kernels := [found for name, found in results.items() if name in kernels]:
        shares = [_share(of_kernels, check) for check in of_kernels[0]]
        _print_row(f"Fused kernels in which {GOAL}% is seen", shares)


if __name__ == "__main__":
    main()
