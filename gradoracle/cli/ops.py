"""`gradoracle ops`."""

import inspect
import json
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from gradoracle._core.op import Op


def _describe(op: "Op") -> dict[str, Any]:
    parameters = inspect.signature(op.function).parameters.values()
    return {
        "name": op.name,
        "aliases": list(op.aliases),
        "inputs": [
            f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name
            for p in parameters
            if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        ],
        "params": {
            p.name: None if p.default is p.empty else p.default
            for p in parameters
            if p.kind is p.KEYWORD_ONLY
        },
        "elementwise": op.elementwise,
        "complex": op.complex,
    }


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def ops(as_json: bool) -> None:
    """List the built-in operators, with their parameters."""
    from gradoracle._catalogue import catalogue

    rows = [_describe(op) for _, op in sorted(catalogue().items())]
    if as_json:
        # Strict JSON has no infinity, so such a default becomes text.
        rows = json.loads(json.dumps(rows, default=str), parse_constant=lambda x: str(float(x)))
        click.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        arguments = [*row["inputs"], *(f"{key}={value!r}" for key, value in row["params"].items())]
        aliases = f"  also: {', '.join(row['aliases'])}" if row["aliases"] else ""
        click.echo(f"{click.style(row['name'], bold=True)}({', '.join(arguments)}){aliases}")
    click.echo(f"{len(rows)} operators", err=True)
