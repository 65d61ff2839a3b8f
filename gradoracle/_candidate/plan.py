"""Choose the probes of a case, and bundle them into few runs.

A *use* is one departure from the plain call, such as a frozen input. Uses share a run only if none
can hide another's fault. A zero cotangent hides all faults, and a constant one hides some, so few
uses share their runs.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import CONSTANT, JOINT, VARIED, ZERO, Probe, zeros
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import bits
from gradoracle._core.case import Case
from gradoracle._core.formats import FLOAT32, format_of, has_format

MAX_SUBSETS = 4
"""Up to this many inputs or outputs are each tried alone, and more are tried in groups."""
# The small scale underflows float16 and is below any usual epsilon, and the large one overflows
# it. Both are far inside float32's range. A float16 kernel has room only for a modest one.
_SMALL, _LARGE, _MODEST = (Use(Way.SCALED, exponent) for exponent in ("-30", "20", "5"))
_FOR_KERNELS = {"accumulated", "batched", "checkpointed", "held", "interleaved", "joint", "offset"}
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


def _offered(candidate: Candidate, *uses: Use) -> tuple[Use, ...]:
    """Keep the uses that have a meaning for this candidate, and that its adapter can make."""
    served = _features(candidate)
    return tuple(
        use
        for use in uses
        if use.way.name.lower() in served and (use.how != "offset" or "offset" in served)
    )


def _features(candidate: Candidate) -> frozenset[str]:
    adapter = candidate.adapter
    features = adapter.served | {"scaled", *(["inputs", "cotangents"] if adapter.strided else [])}
    if candidate.case.iterates:  # Such a backward pass is linear only to its tolerance.
        features -= {"scaled"}
    return features - _FOR_KERNELS if candidate.built_in else features


def _rank(case: Case) -> int:
    return max(x.ndim - x.shape.count(1) for x in (*case.inputs, *case.cotangents[0]))


def _inputs(case: Case, even: str, odd: str) -> list[Use]:
    """Neighbours get different layouts, since a kernel may use one's strides for both."""
    everything = tuple(range(len(case.inputs)))
    if even == odd or len(everything) == 1:
        return [Use(Way.INPUTS, even, everything)]
    return [Use(Way.INPUTS, even, everything[::2]), Use(Way.INPUTS, odd, everything[1::2])]


def backward_only(case: Case, candidate: Candidate, order: int) -> Iterator[Probe]:
    """Yield the probes that may follow the plain call on its graph, in the order that they need."""
    main = case.cotangents[:order]
    zero = Probe((*main[:-1], zeros(main[-1])), ZERO, zeroed=order - 1)
    yield zero
    if order == 1 or not candidate.built_in:
        layout = Use(Way.COTANGENTS, "row-padded" if _rank(case) > 1 and order == 1 else "strided")
        uses = [layout, Use(Way.INTERLEAVED), Use(Way.ACCUMULATED)]
        if not has_float16_range(candidate):
            uses.append(_SMALL)
        if offered := _offered(candidate, *uses):
            yield Probe(main, uses=offered)
    if "undefined" in case.asked and _offered(candidate, Use(Way.UNDEFINED)):
        yield zero.using(Use(Way.UNDEFINED))
    if _offered(candidate, Use(Way.HELD)):
        yield Probe(main).using(Use(Way.HELD))


def whole_calls(case: Case, candidate: Candidate, order: int) -> Iterator[Probe]:
    """Yield the probes of one order that need a forward pass of their own."""
    main, second = case.cotangents[:order], case.broadcast_probe().cotangents[:order]
    for k in range(order - 1):
        yield Probe((*main[:k], zeros(main[k]), *main[k + 1 :]), ZERO, zeroed=k)
    first, *bundles = (_first_order if order == 1 else _higher_order)(case, candidate)
    broadcast = Use(Way.COTANGENTS, "broadcast")
    if len(second) == order and case.has_uniform_cotangents:
        yield Probe(second, VARIED, uses=_offered(candidate, *first))
        if order == 1 and all(map(bits.is_constant, main[0])):
            bundles.append([broadcast])
    elif len(second) == order:
        yield Probe(second, CONSTANT, uses=_offered(candidate, broadcast, *first))
    for bundle in bundles:
        if uses := _offered(candidate, *bundle):
            yield Probe(main, uses=uses)
    yield from (Probe(main).using(use) for use in _asked(case, candidate, order))


def _first_order(case: Case, candidate: Candidate) -> list[list[Use]]:
    """Bundle the uses of order 1. The first bundle is for the second set of cotangents."""
    features, few, rank = _features(candidate), candidate.built_in, _rank(case)
    one = _inputs(case, "transposed", "row-padded")
    other = _inputs(case, "row-padded", "transposed")
    shifted = _inputs(case, "offset", "offset")
    large = _MODEST if has_float16_range(candidate) else _LARGE
    offset, transposed = Use(Way.COTANGENTS, "offset"), Use(Way.COTANGENTS, "transposed")
    checkpoint = [] if _changes_its_inputs(candidate) else [Use(Way.CHECKPOINTED)]
    live = [case.wrt[:1], case.wrt[1:]] if few else subsets(case.wrt)
    splits = len(case.wrt) > 1 and "frozen" in features
    frozen = [[Use(Way.FROZEN, positions=group)] for group in live] if splits else [[]]
    if not splits and ("inputs" not in features or (len(case.inputs) == 1 and rank < 2)):
        bundles = [[*one, *checkpoint], [*shifted, offset, large]]
    elif few or "inputs" not in features:
        bundles = [[*other, *checkpoint], *([*one, transposed, large, *uses] for uses in frozen)]
    else:
        bundles = [shifted, [*other, transposed, *checkpoint]]
        bundles += [[*one, offset, large, *uses] for uses in frozen]
        if rank > 2:
            permuted = Use(Way.COTANGENTS, "permuted")
            bundles.append([*_inputs(case, "permuted", "permuted"), permuted])
    return bundles if candidate.written else [*bundles, [Use(Way.BATCHED)]]


def _higher_order(case: Case, candidate: Candidate) -> list[list[Use]]:
    """The same for order 2 and above."""
    layouts = [Use(Way.COTANGENTS, "strided"), *_inputs(case, "transposed", "transposed")]
    if candidate.built_in or "native" not in candidate.adapter.served or len(case.wrt) > 1:
        return [[], layouts]
    return [[], layouts, [Use(Way.FROZEN, positions=case.wrt)]]  # This freezes the cotangents.


def _asked(case: Case, candidate: Candidate, order: int) -> Iterator[Use]:
    """Yield the uses that the caller's options ask for."""
    if order == case.order and "batched" in case.asked:
        yield Use(Way.BATCHED, asked=True)
    if order == case.order and "cotangents" in case.asked and candidate.adapter.strided:
        yield Use(Way.COTANGENTS, "strided", asked=True)
    real = not any(x.dtype.kind == "c" for x in (*case.inputs, *case.cotangents[0]))
    if "mixed" in case.asked and order <= 2:
        yield Use(Way.MIXED, asked=True)
    elif case.tangents and order == 2 and real:
        yield from _offered(candidate, Use(Way.MIXED))


def forward_mode(case: Case, candidate: Candidate) -> Iterator[Probe]:
    """Yield the probes of forward mode. Each must give the sum of the plain calls' results."""
    joint = Probe(case.tangents[:1], JOINT)
    if "joint" in _features(candidate):
        yield joint.using(*_offered(candidate, *_inputs(case, "transposed", "row-padded")))
    if "batched_forward" in case.asked:
        yield joint.using(Use(Way.BATCHED_FORWARD, asked=True))


def may_mask(case: Case, candidate: Candidate) -> bool:
    """Whether to try cotangents that are 0 in places. A solver is linear only to its tolerance."""
    return any(v.size > 1 for v in case.cotangents[0]) and not (candidate.built_in or case.iterates)


def unused(
    case: Case, candidate: Candidate, order: int
) -> Iterator[tuple[Probe, Probe, Probe | None]]:
    """Yield a probe that leaves outputs out of the loss, and its twin with zeros for them.

    At order 2 the outputs are the gradients, and a third probe freezes the inputs of the others.
    """
    *lower, last = main = case.cotangents[:order]
    features = _features(candidate)
    deepest = 2 if "native" in features and not candidate.built_in else 1
    if len(last) < 2 or order > deepest or "unused" not in features:
        return
    for used in subsets(tuple(range(len(last)))):
        partly = tuple(v if k in used else zeros((v,))[0] for k, v in enumerate(last))
        plain, frozen = Probe(main), None
        if order > 1 and "frozen" in features:
            frozen = plain.using(Use(Way.FROZEN, positions=tuple(case.wrt[k] for k in used)))
        yield plain.using(Use(Way.UNUSED, positions=used)), Probe((*lower, partly)), frozen


def aliases(case: Case, candidate: Candidate) -> Iterator[tuple[Probe, Probe | None]]:
    """Yield a probe with one array at several positions, and its twin with copies of that array.

    The positions are the caller's own, whose twin is the plain call, or else some that could be.
    """
    if "aliased" not in candidate.adapter.served or _changes_its_inputs(candidate):
        return
    groups = [tuple(i for i in group if i in case.wrt) for group in case.aliases]
    kinds = {i: (case.inputs[i].shape, case.inputs[i].dtype) for i in sorted(case.wrt)}
    pair = next((p for p in combinations(kinds, 2) if kinds[p[0]] == kinds[p[1]]), None)
    if pair and not case.aliases and not candidate.built_in:
        groups = [tuple(i for i in kinds if kinds[i] == kinds[pair[0]])]
    plain = Probe(case.cotangents[:1])
    for group in (group for group in groups if len(group) > 1):
        copies = None if case.aliases else plain.using(Use(Way.ALIASED, "copies", group))
        yield plain.using(Use(Way.ALIASED, positions=group)), copies


def _changes_its_inputs(candidate: Candidate) -> bool:
    """Such a kernel cannot run twice on its inputs, or take one of them twice."""
    return any(kind in ("input", "declared") for kind, _ in candidate.written)
