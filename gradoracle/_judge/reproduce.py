"""Write a few lines of Python that reproduce a failure."""

from typing import Any

import numpy as np

from gradoracle._core.case import Arrays, Case
from gradoracle._core.formats import widen
from gradoracle._core.report import Cause, Finding

_MAX_PRINTED = 64
"""Inputs with more elements than this in total are described in a comment, and not printed."""


def _literal(array: np.ndarray) -> str:
    if not array.size:
        return f"np.zeros({array.shape}, {array.dtype.name!r})"
    items = repr(widen(array).tolist()).replace("inf", "np.inf").replace("nan", "np.nan")
    dtype = "ml_dtypes.bfloat16" if array.dtype.name == "bfloat16" else repr(array.dtype.name)
    return f"np.array({items}, {dtype})"


def _entry(entry: Arrays) -> str:
    return _literal(entry[0]) if len(entry) == 1 else f"({', '.join(map(_literal, entry))})"


def _fails_alone(case: Case, finding: Finding) -> bool:
    """Whether the worst element would still fail as an input of one element."""
    depends_on_position = finding.cause in (Cause.LAYOUT, Cause.REGION)
    if not case.elementwise or finding.index is None or depends_on_position:
        return False
    position = np.ravel_multi_index(finding.index, case.inputs[0].shape) if finding.index else 0
    return any(k == position and not error <= bound for k, error, bound in finding.errors)


def reproducer(case: Case, finding: Finding, op: str, arguments: dict[str, str]) -> str:
    """Code that calls `compare` again. `op` and `arguments` are the source text for the call."""
    dense = all(x.flags.c_contiguous for x in case.inputs)
    # A wrong value may come from the inputs' strides, which a literal does not have.
    literal = dense or finding.order > 0
    if literal and _fails_alone(case, finding):
        case = case.map_arrays(lambda array: array[finding.index].reshape(1))
    order = max(finding.order, 1)
    defaults = tuple(i for i, x in enumerate(case.inputs) if x.dtype.kind not in "biu")
    options: dict[str, Any] = {
        "order": order if order > 1 else None,
        "mode": finding.mode if finding.mode == "forward" else None,
        "params": dict(case.params) or None,
        "wrt": list(case.wrt) if case.wrt != defaults else None,
        "precision": case.precision,
        "strict": case.strict or None,
        "seed": case.seed,
    }
    texts = {**arguments, **{key: repr(v) for key, v in options.items() if v is not None}}
    if not literal or sum(x.size for x in case.inputs) > _MAX_PRINTED:
        arrays = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in case.inputs)
        lines = [f"# inputs, and any cotangents, as in the failing call: {arrays}"]
    else:
        lines = [f"inputs = [{', '.join(map(_literal, case.inputs))}]"]
        cotangents = case.cotangents[:order] if finding.order and finding.mode == "reverse" else ()
        if 0 < sum(v.size for entry in cotangents for v in entry) <= 2 * _MAX_PRINTED:
            lines.append(f"cotangents = [{', '.join(map(_entry, cotangents))}]")
            texts["cotangents"] = "cotangents"
    call = ", ".join([op, "inputs", *(f"{key}={text}" for key, text in texts.items())])
    needed = {"ml_dtypes": "ml_dtypes.", "numpy as np": "np."}
    modules = [module for module, mark in needed.items() if any(mark in line for line in lines)]
    imports = f"import {', '.join(['gradoracle', *modules])}"
    return "\n".join([imports, *lines, f"print(gradoracle.compare({call}))"])
