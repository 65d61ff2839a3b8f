"""Time a check of language-model kernels on the CPU, beside the check that people write.

    python -m benchmarks.workloads [WORKLOAD ...] [--small]

gradoracle runs as `gradcheck(kernel, inputs, reference=plain)`. The usual check runs the kernel
forward and backward, then plain PyTorch in float64, and then `torch.allclose` on the value and
every gradient. `python -m benchmarks.gpu` times the same workloads on a GPU.
"""

import argparse
from collections.abc import Iterator

from benchmarks.timing import Line, empty_cache, fresh, mebibytes, print_heading
from benchmarks.workloads import probes
from benchmarks.workloads.definitions import WORKLOADS

USUAL = "the usual check"


def lines(name: str, size: str) -> Iterator[Line]:
    seconds = fresh(probes.repeated, name, size)
    passing, usual = seconds["passing"], seconds["usual"]
    yield Line(f"Repeated check, {WORKLOADS[name].title(size)}", passing, USUAL, usual, 2)
    yield Line("… of which the kernel's own runs", seconds["in kernel"], USUAL, usual, None)

    with empty_cache():
        first, added = fresh(probes.first, name, size, "passing", keep_cache=True)
        warm, _ = fresh(probes.first, name, size, "passing", keep_cache=True)
    yield Line("… first check, with an empty cache", first, USUAL, usual, 8)
    yield Line("… first check, with a warm cache", warm, USUAL, usual, None)
    _, usual_added = fresh(probes.first, name, size, "usual")
    yield Line("… added memory", added, USUAL, usual_added, 1.25, unit=mebibytes)

    yield Line("… failing check, repeated", seconds["failing"], "a passing one", passing, 3)
    failing_first, _ = fresh(probes.first, name, size, "failing")
    yield Line("… failing check, first", failing_first, "a passing one", first, 3)

    ours, theirs = (fresh(probes.growth, name, size, check) for check in ("passing", "usual"))
    yield Line("… growth for ten times the batch", ours, USUAL, theirs, 1.2, unit="{:.1f}×".format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"some of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--small", action="store_true", help="only try the command, at small sizes")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    print_heading()
    for name in options.names or WORKLOADS:
        for line in lines(name, "small" if options.small else "cpu"):
            print(line, flush=True)


if __name__ == "__main__":
    main()
