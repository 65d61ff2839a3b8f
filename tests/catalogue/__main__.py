"""Run the full tier. Without names it certifies every operator and writes docs/operators.md."""

import argparse
import inspect
import math
import sys
from itertools import groupby
from pathlib import Path

from gradoracle import _catalogue
from tests.catalogue import certifiers

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

The catalogue has {count} operators. Names and aliases work in any letter case. Parameters go in
`params`, and are shown with their defaults. To add one, see
[Adding an operator](contributing.md#adding-an-operator).

*Error* is the reference's worst relative error against mpmath, rounded up. Elementwise operators
are compared in every partial derivative of orders 0 to 4: at tiny and huge arguments, beside
edges, at zeros and ties, and on both sides of each switch between formulas. The others are compared
at orders 0 to 3 on small shapes. The limit is 1e-12. Beside a root or a pole, where rounding an
input moves a derivative by more than that, the limit is that movement instead, and the point does
not count towards the figure. Operators that take complex arguments are also compared there, at
orders 0 to 3. For elementwise ones the points lie in all four quadrants, on both sides of every
branch cut, beside branch points, and at tiny and huge magnitudes.

`python -m tests.catalogue` measures the errors and writes this page.
"""


def _family(op) -> str:
    modules = (m for m in vars(_catalogue).values() if inspect.ismodule(m))
    own = (m for m in modules if m.__name__.startswith(f"{_catalogue.__name__}."))
    return next(m for m in own if any(x is op for x in vars(m).values())).__name__.split(".")[-1]


def _row(op, error: float) -> str:
    parameters = inspect.signature(op.function).parameters.values()
    arrays = [p.name + "?" * (p.default is None) for p in parameters if p.kind != p.KEYWORD_ONLY]
    params = [
        f"`{p.name}`" if p.default is p.empty else f"`{p.name}={p.default!r}`"
        for p in parameters
        if p.kind == p.KEYWORD_ONLY
    ]
    exponent = math.floor(math.log10(error)) if error else 0
    shown = f"{math.ceil(error / 10**exponent) * 10.0**exponent:.0e}" if error else "0"
    cells = [f"`{op.name}({', '.join(arrays)})`", ", ".join(op.aliases), ", ".join(params)]
    return "| " + " | ".join([*cells, "yes" * op.complex, shown]) + " |"


def page(errors: dict[str, float]) -> str:
    """The operator table, a section for each family."""
    lines = [INTRODUCTION.format(count=len(errors))]
    for family, members in groupby(_catalogue.catalogue().values(), _family):
        lines += [f"## {family.replace('_', ' ').capitalize()}", ""]
        lines += ["| Operator | Aliases | Parameters | Complex | Error |", "|---|---|---|---|---|"]
        lines += [*(_row(op, errors[op.name]) for op in members), ""]
    return "\n".join(lines)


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
    if len(errors) < len(names):
        return 1
    if not chosen:
        PAGE.write_text(page(errors), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
