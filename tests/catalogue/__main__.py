"""Run the full tier, on every operator unless some are named, and store the errors."""

import argparse
import json
import math
import sys
from pathlib import Path

from gradoracle import _catalogue
from tests.catalogue import certifiers

ERRORS = Path(__file__).parents[2] / "docs" / "generate" / "errors.json"
"""Each operator's worst error, for the manual's table of operators."""


def _rounded_up(error: float) -> float:
    step = 10.0 ** math.floor(math.log10(error)) if error else 1.0
    return float(f"{math.ceil(error / step) * step:.0e}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.catalogue", description=__doc__)
    parser.add_argument("operators", nargs="*", type=_catalogue.lookup, metavar="NAME")
    chosen = [op.name for op in parser.parse_args().operators]
    names, errors = chosen or list(_catalogue.catalogue()), {}
    for name in names:
        try:
            assert name in certifiers(), "no module certifies it"
            errors[name] = certifiers()[name](name, True)
            print(f"{name:32} {errors[name]:.1e}", flush=True)
        except AssertionError as failure:
            print(f"{name:32} FAILED: {failure}", flush=True)
    print(f"{len(errors)} of {len(names)} operators certified")
    stored = json.loads(ERRORS.read_text()) if chosen else {}
    if len(errors) < len(names):
        return 1
    stored |= {name: _rounded_up(error) for name, error in errors.items()}
    ERRORS.write_text(json.dumps(stored, indent=0) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
