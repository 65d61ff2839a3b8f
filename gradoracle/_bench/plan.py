"""Choose the frameworks to time, and draw an operator's inputs at a size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from gradoracle._api.arguments import MAX_ORDER
from gradoracle._api.call import prepare
from gradoracle._bench.rows import JITTED, BenchOptions, Work
from gradoracle._candidate.frameworks import FRAMEWORKS
from gradoracle._catalogue import lookup
from gradoracle._core.arrays import Shape
from gradoracle._core.domains import Sample
from gradoracle._core.formats import widen
from gradoracle._core.op import Op, define
from gradoracle._core.report import first_line
from gradoracle._core.samples import draw_sample
from gradoracle.adapters._load import load_object


def installed() -> list[str]:
    """The frameworks that this interpreter has, found without importing any."""
    found = [name for name, f in FRAMEWORKS.items() if f.packages and find_spec(f.packages[0])]
    return [JITTED, *found]


def load_op(text: str) -> Op:
    """A built-in operator, or the definition that "module:function" names, under that name."""
    if ":" not in text:
        return lookup(text)
    found = load_object(text)
    return replace(found if isinstance(found, Op) and found.domain else define(found), name=text)


def own_frameworks(op: Op) -> list[str]:
    """The frameworks that can differentiate a user's definition as it is written."""
    return ["torch"] if op._specialize else [JITTED, "jax"]


def draw_work(op: Op, size: int, options: BenchOptions) -> Work:
    """Inputs of about `size` elements, away from the operator's special points.

    An operator that is not elementwise gets its first sample with a longer leading axis. If no
    such shapes fit it, it keeps the sample's own.
    """
    sample = _first_sample(op)
    if op.elementwise or not op.samples:
        return draw_shapes(op, [(size,)] * len(sample.shapes), options)
    first = sample.shapes[0]
    if first and 0 not in first:
        rows = max(1, round(size / math.prod(first[1:])))
        for grows in (
            [k == 0 for k in range(len(sample.shapes))],
            [shape[:1] == first[:1] and len(shape) == len(first) for shape in sample.shapes],
            [shape[:1] == first[:1] for shape in sample.shapes],
        ):
            shapes = [(rows, *s[1:]) if grown else s for s, grown in zip(sample.shapes, grows)]
            try:
                return draw_shapes(op, shapes, options)
            except (IndexError, MemoryError, TypeError, ValueError):
                continue
    return draw_shapes(op, list(sample.shapes), options)


def draw_shapes(op: Op, shapes: Sequence[Shape], options: BenchOptions) -> Work:
    """Inputs of these shapes, with the parameters of the operator's first sample."""
    sample = _first_sample(op)
    # With `prepare` set, the draw adds no special points (kinks), at which frameworks may differ.
    resized = Sample(*shapes, prepare=sample.prepare or (lambda *arrays: arrays))
    inputs = draw_sample(op, resized, np.dtype(options.dtype), [0])
    # Only elementwise operators can use cotangents of ones: those give softmax a zero gradient.
    ones = op.elementwise and not options.judged and len(set(shapes)) == 1
    order = 1 if ones else min(options.order, MAX_ORDER)
    try:
        call = prepare(op, inputs, order=order, params=sample.params, seed=0)
    except Exception as error:
        if ":" not in op.name:
            raise
        advice = "Give its inputs with --shapes, and wrap PyTorch code in gradoracle.from_torch."
        raise ValueError(f"{first_line(error)}\n{advice}") from error
    case = call.case.map_arrays(widen)
    cotangents = None if ones else case.cotangents
    params, defaults = dict(case.params), dict(case.defaults)
    work = Work(op.name, case.inputs, params, case.wrt, cotangents, defaults)
    return work._replace(dtype=options.dtype, in_place=options.in_place)


def _first_sample(op: Op) -> Sample:
    return op.samples[0] if op.samples else Sample(*[(1,)] * len(op.domain))
