"""What a long running sum loses by dropping the terms below its last digit.

Such errors have one sign, so unlike other roundings they neither average out nor cancel.
"""

import math

from gradoracle._core import thresholds
from gradoracle._graph.evaluate import evaluate
from gradoracle._graph.program import Step
from gradoracle._graph.types import Array, Namespace


def _cut(xp: Namespace, terms: Array, axes: tuple[int, ...], unit: float) -> Array:
    """The sum of what the terms have below the last digit of the largest."""
    last_digit = 2 * unit * xp.max(abs(terms), axes, keepdims=True)
    return _finite(
        xp, xp.sum(terms - last_digit * xp.round(terms / last_digit), axes, keepdims=True)
    )


def _finite(xp: Namespace, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def lost_in_sum(xp: Namespace, step: Step, y: Array, terms: Array, unit: float) -> Array | None:
    """PyTorch's float32 softmax over GPT-2's 50,257 logits loses 260 roundings on average."""
    count = step.tiles * terms.size / max(y.size, 1)
    if count <= thresholds.LONG_SUM:
        return None
    cut = _cut(xp, terms, tuple(step.params["axes"]), unit).reshape(y.shape)
    # That misses terms that are small only beside the growing total, or beside another tile's
    # terms. They get a fixed loss each, which is kept below half of the total.
    usual = unit * thresholds.LOST_PER_TERM * count
    return _finite(xp, abs(cut) * xp.sign(y)) / thresholds.LANES + y * (usual / (1 + 2 * usual))


def lost_in_product(xp: Namespace, step: Step, a: Array, b: Array, unit: float) -> Array | None:
    """A matrix product has one running sum, so a peaked softmax times a matrix loses all its tail.

    What is cut from one operand counts only with the other's mean, since the rest has mixed signs.
    """
    of_a, of_b = map(tuple, step.params["dimension_numbers"][0])
    count = step.tiles * math.prod(a.shape[axis] for axis in of_a)
    if count <= thresholds.LONG_SUM:
        return None
    mean_a, mean_b = (_finite(xp, xp.mean(*side, keepdims=True)) for side in ((a, of_a), (b, of_b)))
    (left,) = evaluate(xp, step, _cut(xp, a, of_a, unit), mean_b)
    (right,) = evaluate(xp, step, mean_a, _cut(xp, b, of_b, unit))
    lost = (left + right) * step.tiles  # The tile with the largest term stands for all.
    # A large element drowns nothing if its partner is 0, so the terms themselves set a limit.
    (squares,) = evaluate(xp, step, xp.abs(a) ** 2, xp.abs(b) ** 2)
    return _finite(xp, lost * xp.minimum(count * unit * xp.sqrt(squares) / abs(lost), 1))
