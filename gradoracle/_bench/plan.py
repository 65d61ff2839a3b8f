"""Choose the frameworks to time, and draw an operator's inputs at a size."""

import math
from importlib.util import find_spec

import numpy as np

from gradoracle._api.arguments import MAX_ORDER
from gradoracle._api.call import prepare
from gradoracle._bench.rows import JITTED, Work
from gradoracle._candidate.frameworks import FRAMEWORKS
from gradoracle._core.domains import Sample
from gradoracle._core.op import Op
from gradoracle._core.samples import draw_sample

Shape = tuple[int, ...]


def installed() -> list[str]:
    """The frameworks that this interpreter has, found without importing any."""
    found = [name for name, f in FRAMEWORKS.items() if f.packages and find_spec(f.packages[0])]
    return [JITTED, *found]


def draw_work(op: Op, size: int, order: int) -> Work:
    """Inputs of about `size` elements, away from the operator's special points.

    An operator that is not elementwise gets its first sample with a longer leading axis. If no
    such shapes fit it, it keeps the sample's own.
    """
    sample = op.samples[0] if op.samples else Sample(*[(1,)] * len(op.domain))
    if op.elementwise or not op.samples:
        return _drawn(op, sample, [(size,)] * len(sample.shapes), order)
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
                return _drawn(op, sample, shapes, order)
            except (IndexError, MemoryError, TypeError, ValueError):
                continue
    return _drawn(op, sample, list(sample.shapes), order)


def _drawn(op: Op, sample: Sample, shapes: list[Shape], order: int) -> Work:
    # With `prepare` set, the draw adds no special points (kinks), at which frameworks may differ.
    resized = Sample(*shapes, prepare=sample.prepare or (lambda *arrays: arrays))
    inputs = draw_sample(op, resized, np.dtype(np.float64), [0])
    # Only elementwise operators can use cotangents of ones: those give softmax a zero gradient.
    order = 1 if op.elementwise else min(order, MAX_ORDER)
    case = prepare(op, inputs, order=order, params=sample.params, seed=0).case
    cotangents = None if op.elementwise else case.cotangents
    return Work(op.name, case.inputs, {**case.defaults, **case.params}, case.wrt, cotangents)
