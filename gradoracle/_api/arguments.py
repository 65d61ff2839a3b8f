"""Check the arguments of a call, one at a time. This needs no JAX."""

import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradoracle._core.case import Arrays
from gradoracle._core.formats import is_floating
from gradoracle._core.op import Op

MAX_ORDER = 6
"""The cost of nested derivatives grows about fourfold with each order."""
MODES = ("reverse", "forward", "both")


def read_seed(seed: Any) -> int:
    """Return `seed`, or if that is None the environment's `GRADORACLE_SEED`, or else 0."""
    if seed is None:
        text = os.environ.get("GRADORACLE_SEED", "").strip() or "0"
        if not text.isdecimal():
            raise ValueError(f"GRADORACLE_SEED must be a whole number from 0, not {text!r}")
        return int(text)
    return read_whole("seed", seed, 0, None)


def read_whole(name: str, value: Any, low: int, high: int | None) -> int:
    """Check that an argument is an integer from `low` to `high`, both included."""
    wanted = f"{name} must be a whole number from {low}" + ("" if high is None else f" to {high}")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{wanted}, not {value!r}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        raise ValueError(f"{wanted}, not {number}")
    return number


def read_params(params: Any) -> dict[str, Any]:
    params = {} if params is None else params
    if not (isinstance(params, Mapping) and all(isinstance(key, str) for key in params)):
        raise TypeError(f"params must be a dict of keyword arguments, not {params!r}")
    return dict(params)


def check_signature(op: Op, inputs: list[Any], params: dict[str, Any]) -> None:
    if op._signature is None:
        return
    parameters = op._parameters
    keywords = [p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unknown = [name for name in params if name not in keywords]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known = ", ".join(p.name for p in parameters if p.kind is p.KEYWORD_ONLY) or "none"
        raise ValueError(f"{op.name} has no parameter {unknown[0]!r}; its parameters are: {known}")
    unnamed = [p for p in parameters if p.name not in params]
    positional = [p for p in unnamed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    least = sum(p.default is p.empty for p in positional)
    most = np.inf if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    if not least <= len(inputs) <= most:
        count = least if least == most else f"{least} to {most}".replace("to inf", "or more")
        names = ", ".join(p.name for p in positional)
        raise ValueError(
            f"{op.name} takes {count} input{'' if count == 1 else 's'} ({names}), "
            f"but got {len(inputs)}; "
            "pass one array per argument, so a single vector is written [[0.5, -0.3]]"
        )
    for p in unnamed:
        if p.kind is p.KEYWORD_ONLY and p.default is p.empty:
            raise ValueError(f"{op.name} needs the parameter {p.name!r} in params=")


def read_wrt(wrt: Any, arrays: Arrays) -> tuple[int, ...]:
    if wrt is None:
        positions = [i for i, x in enumerate(arrays) if is_floating(x.dtype)]
    else:
        listed = wrt if isinstance(wrt, list | tuple | range | set) else [wrt]
        positions = [read_whole("wrt", i, 0, len(arrays) - 1) for i in listed]
    for i in positions:
        if not is_floating(arrays[i].dtype):
            raise ValueError(f"wrt names input {i}, which is {arrays[i].dtype} and has no gradient")
    if len(set(positions)) < len(positions):
        raise ValueError(f"wrt names an input twice: {wrt!r}")
    if not positions:
        reason = "no input is floating point" if wrt is None else "wrt is empty"
        raise ValueError(f"nothing to differentiate: {reason}")
    return tuple(positions)
