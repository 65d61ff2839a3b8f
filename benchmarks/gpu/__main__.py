"""Test gradoracle on a GPU and time it there, within ten minutes.

    python -m benchmarks.gpu [--device cpu] [--record FOLDER] [-k EXPRESSION] [--workloads ...]

The workloads are timed first, one at a time, and then the tests share the GPU. The exit status is
1 if anything failed or was left out. A missed target of speed only shows in the table. With
`--device cpu` the sizes are small, and what only CUDA has is skipped by name.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.gpu.suite import Outcome, run_tests
from benchmarks.timing import Line, fresh, mebibytes, print_heading
from benchmarks.workloads import probes
from benchmarks.workloads.definitions import WORKLOADS
from gradoracle.adapters.jax import find_device

TIMING_SHARE = 0.4
"""Of the time until the deadline. What the timings do not need goes to the tests."""
HEADINGS = {
    "failed": "Failed",
    "known": "Failed as expected",
    "skipped": "Skipped",
    "left out": "Left out",
}


def time_workload(name: str, device: str, seconds: float) -> Outcome:
    """Print a workload's rows of the table."""
    size, test = "cuda" if device == "cuda" else "small", f"the timing of {name}"
    try:
        found = fresh(probes.first_and_repeated, name, size, device, timeout=seconds)
    except subprocess.TimeoutExpired:
        return Outcome(test, "left out", "the deadline passed")
    except subprocess.CalledProcessError as error:
        return Outcome(test, "failed", f"its process ended with status {error.returncode}")
    title, usual = WORKLOADS[name].title(size), ("the usual check", found["usual"])
    memory = found["memory"], "the usual check", found["usual memory"]
    target = 3 if device == "cuda" else None
    print(Line(f"Repeated check, {title}", found["passing"], *usual, target))
    print(Line("… of which the kernel's own runs", found["in kernel"], *usual, None))
    print(Line("… first check, with an empty cache", found["first"], *usual, None))
    print(Line(f"… added memory on {device}", *memory, None, unit=mebibytes), flush=True)
    return Outcome(test, "passed")


def print_summary(outcomes: list[Outcome], device: str) -> None:
    """Print each failure in full, and then name everything that did not pass."""
    for failure in (found for found in outcomes if found.outcome == "failed"):
        print(f"\n--- {failure.test}\n{failure.detail}")
    groups: dict[str, list[str]] = {}
    for kind, heading in HEADINGS.items():
        for found in (found for found in outcomes if found.outcome == kind):
            title = heading if kind == "failed" else f"{heading}, since {found.detail}"
            groups.setdefault(title, []).append(found.test)
    for title, tests in groups.items():
        print(f"\n{title}:", *tests, sep="\n  ")
    counts = Counter(found.outcome for found in outcomes)
    print(
        "\n" + ", ".join(f"{counts[k]} {HEADINGS.get(k, k).lower()}" for k in ["passed", *HEADINGS])
    )
    if peak := max(found.peak for found in outcomes):
        print(f"A process of the tests used at most {mebibytes(peak)} on {device}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--deadline", type=float, default=540, metavar="SECONDS", help="default: %(default)s")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes for the tests")
    add("--record", type=Path, metavar="FOLDER", help="store the results of PyTorch's kernels here")
    add("-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="those to time")
    options = parser.parse_args()
    if options.jobs < 1 or not 0 <= options.deadline < float("inf"):
        parser.error("--jobs must be at least 1, and --deadline finite and at least 0")
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no CUDA device; --device cpu runs without one")
        try:
            find_device("cuda")
        except ValueError as error:
            parser.error(str(error))
    return options


def main() -> int:
    start, options = time.monotonic(), parse_arguments()

    def seconds_left(share: float) -> float:
        return max(start + share * options.deadline - time.monotonic(), 0)

    if options.device == "cuda":
        print(torch.cuda.get_device_name(), end="; ")
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    if options.record:
        os.environ["GRADORACLE_TEST_RECORD"] = str(options.record.resolve())
    print_heading()
    outcomes = [
        time_workload(name, options.device, seconds_left(TIMING_SHARE))
        for name in options.workloads
    ]
    print(flush=True)
    outcomes += run_tests(options.device, options.k, options.jobs, seconds_left(1))
    print_summary(outcomes, options.device)
    print(f"It took {time.monotonic() - start:.0f} s.")
    # With a GPU there is no good reason to skip a test.
    faults = (
        {"failed", "left out", "skipped"} if options.device == "cuda" else {"failed", "left out"}
    )
    return int(any(found.outcome in faults for found in outcomes))


if __name__ == "__main__":
    sys.exit(main())
