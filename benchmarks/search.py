"""Score and time a default search on kernels that fail only at some size or value.

Run `python -m benchmarks.search`. Words after it choose kernels, as in `silu/ twin`.
"""

import argparse
import time

import gradoracle
from benchmarks.kernels.latent import LATENT
from benchmarks.timing import empty_cache


@empty_cache()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    twins = {f"{case.op}/twin": (case, False) for case in LATENT}
    scores = {True: [], False: []}
    print("| Kernel | Verdict | CPU seconds | Smallest shapes | Note |\n|---|---|---|---|---|")
    for name, (case, faulty) in {**{c.name: (c, True) for c in LATENT}, **twins}.items():
        if options.only and not any(word in name for word in options.only):
            continue
        start = time.process_time()
        found = gradoracle.search(
            case.op,
            case.build(faulty),
            shapes=case.shapes,
            framework="torch",
            dtypes=options.dtype,
            seed=options.seed,
            remember=False,
        )
        shapes = ", ".join(str(list(shape)) for shape in found.shapes)
        row = [name, found.verdict, f"{time.process_time() - start:.1f}", shapes, found.notes[0]]
        print(f"| {' | '.join(row)} |", flush=True)
        scores[faulty].append(bool(found.findings) if faulty else found.ok)
    print(f"\nFound {sum(scores[True])} of {len(scores[True])} faults.")
    print(f"Passed {sum(scores[False])} of {len(scores[False])} sound twins.")


if __name__ == "__main__":
    main()
