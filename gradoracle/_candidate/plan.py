"""Choose the probes of a case, and bundle them into few runs.

A *use* is one departure from the plain call, such as a frozen input. Uses share a run only if none
can hide another's fault. A zero cotangent hides all faults, and a constant one hides some, so few
uses share their runs.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import BROADCAST, VARIED, ZERO, Probe, zeros
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import bits
from gradoracle._core.case import Case
from gradoracle._core.formats import FLOAT32, format_of, has_format

MAX_SUBSETS = 4
"""Up to this many inputs or outputs are each tried alone, and more are tried in groups."""
# The small scale underflows float16 and is below any usual epsilon, and the large one overflows
# it. Both are far inside float32's range. A float16 kernel has room only for a modest one.
_SMALL, _LARGE, _MODEST = (Use(Way.SCALED, exponent) for exponent in ("-30", "20", "5"))
_FOR_KERNELS = ("accumulated", "batched", "checkpointed", "interleaved", "offset")
"""Uses that a framework's own operators are spared: they keep no state, and share one way of
finding an array's first element."""


def has_float16_range(candidate: Candidate) -> bool:
    """Whether a correct kernel may hold gradients in float16, or in something narrower."""
    names = [x.dtype for x in candidate.job.inputs] + [dtype for dtype, _ in candidate.outputs]
    dtypes = [np.dtype("float16" if name == "complex32" else name) for name in names]
    formats = [*map(format_of, filter(has_format, dtypes)), *filter(None, candidate.case.claimed)]
    return candidate.case.narrows or any(own.largest < FLOAT32.largest / 2 for own in formats)


def subsets(members: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return few subsets, such that for any two members one holds the first and not the second."""
    if len(members) <= MAX_SUBSETS:
        return [(member,) for member in members]
    sides = [(bit, side) for bit in range((len(members) - 1).bit_length()) for side in (0, 1)]
    return [tuple(m for k, m in enumerate(members) if k >> bit & 1 == side) for bit, side in sides]


def _features(candidate: Candidate) -> frozenset[str]:
    """Name the uses that have a meaning for this candidate, and that its adapter can make."""
    adapter = candidate.adapter
    features = adapter.usages | {"scaled", *(["inputs", "cotangents"] if adapter.strided else [])}
    return features.difference(_FOR_KERNELS) if candidate.built_in else features


@lru_cache(maxsize=256)
def _bundles(
    features: frozenset[str],
    count: int,
    wrt: tuple[int, ...],
    rank: int,
    *,
    narrow: bool,
    few: bool,
) -> list[tuple[Use, ...]]:
    """Bundle the uses for `count` inputs. The second bundle is for the second set of cotangents."""
    everything = tuple(range(count))

    def inputs(even: str, odd: str) -> list[Use]:
        """Neighbours get different layouts, since a kernel may use one's strides for both."""
        if even == odd or count == 1:
            return [Use(Way.INPUTS, even, everything)]
        return [Use(Way.INPUTS, even, everything[::2]), Use(Way.INPUTS, odd, everything[1::2])]

    def cotangents(layout: str) -> Use:
        return Use(Way.COTANGENTS, layout)

    def offered(use: Use) -> bool:
        return use.way.name.lower() in features and (use.how != "offset" or "offset" in features)

    one, other = inputs("transposed", "row-padded"), inputs("row-padded", "transposed")
    large, checkpoint = _MODEST if narrow else _LARGE, Use(Way.CHECKPOINTED)
    live = [wrt[:1], wrt[1:]] if few else subsets(wrt)
    splits = len(wrt) > 1 and "frozen" in features
    frozen = [[Use(Way.FROZEN, positions=group)] for group in live] if splits else [[]]
    history = [Use(Way.INTERLEAVED), Use(Way.ACCUMULATED), *([] if narrow else [_SMALL])]
    bundles = [[cotangents("row-padded" if rank > 1 else "strided"), *history]]
    if not splits and ("inputs" not in features or (count == 1 and rank < 2)):
        bundles += [[*one, checkpoint], [*inputs("offset", "offset"), cotangents("offset"), large]]
    elif few or "inputs" not in features:
        bundles.append([*other, checkpoint])
        bundles += [[*one, cotangents("transposed"), large, *uses] for uses in frozen]
    else:
        bundles += [inputs("offset", "offset"), [*other, cotangents("transposed"), checkpoint]]
        bundles += [[*one, cotangents("offset"), large, *uses] for uses in frozen]
        if rank > 2:
            bundles.append([*inputs("permuted", "permuted"), cotangents("permuted")])
    if not few:
        bundles.append([Use(Way.BATCHED)])
    return [tuple(filter(offered, bundle)) for bundle in bundles]


def first_order(case: Case, candidate: Candidate) -> Iterator[Probe]:
    """Yield the probes of order 1. Those that leave the forward pass as it is come first."""
    main, uniform = case.cotangents[:1], case.has_uniform_cotangents
    rank = max(x.ndim - x.shape.count(1) for x in (*case.inputs, *main[0]))
    few, narrow = candidate.built_in, has_float16_range(candidate)
    bundles = _bundles(
        _features(candidate), len(case.inputs), case.wrt, rank, narrow=narrow, few=few
    )
    yield Probe(ZERO, (zeros(main[0]),), zeroed=0)
    for k, uses in enumerate(bundles):
        if k == 1:
            second = case.broadcast_probe().cotangents[:1]
            yield Probe(VARIED if uniform else BROADCAST, second, own_targets=True, uses=uses)
        elif uses:
            yield Probe("", main, uses=uses)
    if uniform and candidate.adapter.strided and all(map(bits.is_constant, main[0])):
        yield Probe(BROADCAST, (tuple(np.broadcast_to(bits.first(v), v.shape) for v in main[0]),))


def higher_orders(case: Case, candidate: Candidate) -> Iterator[Probe]:
    """Yield the probes of order 2 and above."""
    given = case.cotangents
    for k, entry in enumerate(given):
        yield Probe(ZERO, (*given[:k], zeros(entry), *given[k + 1 :]), max(k + 1, 2), k)
    if candidate.adapter.strided:
        layout = Use(Way.INPUTS, "transposed", tuple(range(len(case.inputs))))
        yield Probe("", given, 2).using(Use(Way.COTANGENTS, "strided"), layout)
    name = VARIED if case.has_uniform_cotangents else BROADCAST
    yield Probe(name, case.broadcast_probe().cotangents, 2, own_targets=True)
    # A real Hessian is symmetric, so its product with a tangent is the gradient of order 2.
    real = not any(x.dtype.kind == "c" for x in (*case.inputs, *given[0]))
    if case.tangents and real and "mixed" in candidate.adapter.usages:
        yield Probe("", given[:2], 2).using(Use(Way.MIXED))


def aliases(case: Case, candidate: Candidate) -> list[tuple[int, ...]]:
    """Return the positions to give one array: the caller's own, or else a pair that could be."""
    if "aliased" not in candidate.adapter.usages:
        return []
    if case.aliases or candidate.built_in:
        groups = (tuple(i for i in group if i in case.wrt) for group in case.aliases)
        return [group for group in groups if len(group) > 1]
    kinds = {i: (case.inputs[i].shape, case.inputs[i].dtype) for i in sorted(case.wrt)}
    pair = next((p for p in combinations(kinds, 2) if kinds[p[0]] == kinds[p[1]]), None)
    return [tuple(i for i in kinds if kinds[i] == kinds[pair[0]])] if pair else []
