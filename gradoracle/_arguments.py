"""Check the arguments of a call, and make a `Case` of them."""

import operator
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradoracle import _vectors
from gradoracle._arrays import read_array, snapshot
from gradoracle._case import Arrays, Case
from gradoracle._formats import is_floating, parse_precision
from gradoracle._op import Op
from gradoracle.adapters.base import Adapter

if TYPE_CHECKING:
    from gradoracle.oracle.trace import Definition

MAX_ORDER = 6
"""The cost of nested derivatives grows about fourfold with each order."""
MAX_ELEMENTS = 2**28
MODES = ("reverse", "forward", "both")


class Call(NamedTuple):
    """A checked call."""

    case: Case
    definition: "Definition"
    devices: tuple[str | None, ...]
    """Where each input came from."""


def as_list(inputs: Any) -> list[Any]:
    """The `inputs` argument, with a bare array in a list of its own."""
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def read_seed(seed: Any) -> int:
    """The `seed` argument: by default `GRADORACLE_SEED`, else 0."""
    if seed is None:
        text = os.environ.get("GRADORACLE_SEED", "").strip() or "0"
        if not text.isdecimal():
            raise ValueError(f"GRADORACLE_SEED must be a whole number from 0, not {text!r}")
        return int(text)
    return read_whole("seed", seed, 0, None)


def read_whole(name: str, value: Any, low: int, high: int | None) -> int:
    """An argument that must be a whole number in a range."""
    wanted = f"{name} must be a whole number from {low}" + ("" if high is None else f" to {high}")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{wanted}, not {value!r}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        raise ValueError(f"{wanted}, not {number}")
    return number


def prepare(
    op: Op,
    inputs: Any,
    *,
    order: Any = 1,
    mode: Any = "reverse",
    params: Any = None,
    wrt: Any = None,
    cotangents: Any = None,
    precision: Any = None,
    strict: bool = False,
    seed: Any = None,
    adapter: Adapter | None = None,
    ones: bool = False,
    max_order: int = MAX_ORDER,
) -> Call:
    """Check a call. Missing cotangents are drawn from the seed, or are `ones`."""
    order = read_whole("order", order, 0 if ones else 1, max_order)
    if mode not in MODES:
        raise ValueError(f"mode must be 'reverse', 'forward' or 'both', not {mode!r}")
    if mode == "forward" and cotangents is not None:
        raise ValueError("cotangents apply to reverse mode; forward mode draws its tangents")
    precision = None if precision is None else parse_precision(precision).name
    seed, given, params = 0 if ones else read_seed(seed), as_list(inputs), _read_params(params)
    _check_signature(op, given, params)
    read = [
        read_array(x, f"input {i}", adapter, op._takes_integers(i)) for i, x in enumerate(given)
    ]
    arrays = tuple(array for array, _ in read)
    positions = _read_wrt(wrt, arrays)
    _check_size("the inputs", arrays)
    definition = _trace(op, arrays, params)

    def slot(x: Any) -> _vectors.Slot:
        return (arrays[0].shape if definition.elementwise else x.shape), x.dtype.kind == "c"

    dtypes = [x.dtype for x in arrays if is_floating(x.dtype)]
    varied = [slot(arrays[i]) for i in positions]
    slots = [varied if k else list(map(slot, definition.outputs)) for k in range(order)]
    source = _vectors.ones if ones else _vectors.drawn(seed, 0, dtypes)
    reverse = _vectors.complete(cotangents, slots * (mode != "forward"), source, dtypes)
    forward = [varied] * order * (mode != "reverse")
    case = Case(
        op=op.name,
        inputs=tuple(map(snapshot, arrays)),
        params=params,
        defaults=op._defaults,
        wrt=positions,
        order=order,
        cotangents=reverse,
        tangents=_vectors.complete(None, forward, _vectors.drawn(seed, 1, dtypes), dtypes),
        outputs=len(definition.outputs),
        elementwise=definition.elementwise,
        conjugate=bool(adapter and adapter.conjugate),
        precision=precision,
        strict=bool(strict),
        seed=seed,
    )
    return Call(case, definition, tuple(device for _, device in read))


def _read_params(params: Any) -> dict[str, Any]:
    if params is not None and not (
        isinstance(params, Mapping) and all(isinstance(key, str) for key in params)
    ):
        raise TypeError(f"params must be a dict of keyword arguments, not {params!r}")
    return dict(params or {})


def _check_signature(op: Op, inputs: list[Any], params: dict[str, Any]) -> None:
    signature = op._signature
    if signature is None:
        return
    parameters = list(signature.parameters.values())
    keywords = [p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unknown = [name for name in params if name not in keywords]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known = ", ".join(p.name for p in parameters if p.kind is p.KEYWORD_ONLY) or "none"
        raise ValueError(f"{op.name} has no parameter {unknown[0]!r}; its parameters are: {known}")
    positional = [
        p
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name not in params
    ]
    least = sum(p.default is p.empty for p in positional)
    most = np.inf if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    if not least <= len(inputs) <= most:
        count = least if least == most else f"{least} to {most}".replace("to inf", "or more")
        names = ", ".join(p.name for p in positional)
        raise ValueError(
            f"{op.name} takes {count} input{'s' * (count != 1)} ({names}), but got {len(inputs)}; "
            "inputs has one entry an argument, so one vector is [[0.5, -0.3]]"
        )
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and p.default is p.empty and p.name not in params:
            raise ValueError(f"{op.name} needs the parameter {p.name!r} in params=")


def _read_wrt(wrt: Any, arrays: Arrays) -> tuple[int, ...]:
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


def _check_size(what: str, arrays: Any) -> None:
    if (count := sum(x.size for x in arrays)) > MAX_ELEMENTS:
        raise ValueError(f"{what} have {count:,} elements, and the limit is {MAX_ELEMENTS:,}")


def _trace(op: Op, arrays: Arrays, params: dict[str, Any]) -> "Definition":
    from gradoracle.oracle.trace import trace

    try:
        definition = trace(op, arrays, params)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0]
        if re.search("Tracer|traced array|ShapedArray", f"{type(error).__name__} {reason}"):
            raise TypeError(
                f"{op.name} must be written in jax.numpy, with jnp.where for branches on values (a "
                f"framework's function goes in candidate=): {reason}"
            ) from error
        if isinstance(error, AttributeError):
            raise
        shapes = ", ".join(str(x.shape) for x in arrays)
        options = f" and params {params}" if params else ""
        raise ValueError(
            f"{op.name} does not fit inputs of shapes {shapes}{options}: {reason}"
        ) from error
    if not definition.outputs:
        raise ValueError(f"nothing to differentiate: {op.name} returns no floating-point array")
    _check_size("the outputs", definition.outputs)
    return definition
