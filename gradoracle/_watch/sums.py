"""`Sum`: what autograd or a reduction should make of some gradients, within rounding."""

import math
from typing import Any, NamedTuple

import torch

from gradoracle._watch import ranks


def _norms(x: Any) -> Any:
    """The 2-norm and the largest element. One shows a small factor, the other a single error."""
    x = torch.cat([x.ravel(), x.new_zeros(1)]) if not x.numel() else x
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.stack([torch.linalg.vector_norm(x, order, dtype=wide) for order in (2, math.inf)])


class Sum(NamedTuple):
    """A sum of copies of tensors, in their own dtype. The empty sum has no value."""

    value: Any = None
    terms: int = 0
    norms: Any = None
    """Those of the terms, added up. None for a single term, whose own they are."""
    eps: float = 0.0
    """That of the coarsest dtype that it has been in."""

    @classmethod
    def of(cls, gradient: Any) -> "Sum":
        """One gradient, or None. A DTensor may itself be a sum over the ranks."""
        if gradient is None:
            return cls()
        value, eps = ranks.whole(gradient).clone(), torch.finfo(gradient.dtype).eps
        if not ranks.is_distributed(gradient):
            return cls(value, 1, None, eps)
        count = gradient.device_mesh.size()
        return cls(value, count, _norms(value) + count * _norms(ranks.local(gradient)), eps)

    @property
    def sizes(self) -> Any:
        return _norms(self.value) if self.norms is None else self.norms

    def plus(self, other: "Sum") -> "Sum":
        if self.value is None or other.value is None:
            return other if self.value is None else self
        terms, eps = self.terms + other.terms, max(self.eps, other.eps)
        return Sum(self.value + other.value, terms, self.sizes + other.sizes, eps)

    def mean_over(self, group: Any) -> "Sum":
        """The mean over a group of ranks, all of which must ask."""
        count, sizes = group.size(), self.sizes.clone()
        total = self.value.to(torch.promote_types(self.value.dtype, torch.float32), copy=True)
        for part in (total := total.contiguous()), sizes:
            torch.distributed.all_reduce(part, group=group)
        return Sum(total / count, self.terms + count, sizes / count, self.eps)

    def matches(self, got: Any) -> bool:
        """Whether a plain tensor is this sum, added up in any order. None stands for zeros."""
        if self.value is None or got is None:
            return not any(x is not None and x.any() for x in (self.value, got))
        if got.shape != self.value.shape or torch.equal(got, self.value):
            return bool(got.shape == self.value.shape)
        finite = got.isfinite()
        errors = _norms(torch.where(finite, got - self.value, 0))
        # Each addition rounds once in autograd's order and once in ours, by at most eps / 2.
        most = self.eps * math.sqrt(self.terms - 1) * self.sizes.nan_to_num(math.inf, math.inf)
        return torch.equal(finite, self.value.isfinite()) and not (errors > most.nan_to_num()).any()

    def factor_of(self, got: Any) -> float | None:
        """The number by which a tensor is this sum, if there is one."""
        if self.value is None or got is None or got.shape != self.value.shape:
            return None
        ratio = float(_norms(got)[0] / _norms(self.value)[0])
        wider = self._replace(terms=self.terms + 4)  # For the product, the quotient and the norms.
        return next((x for x in (ratio, -ratio) if x and wider.matches(got / x)), None)


def converted(received: Any, sent: Any, placements: Any) -> tuple[Sum, Any]:
    """What a conversion should send and what it did, as tensors that can be compared.

    `placements` are those of the DTensor that its forward has made of a plain tensor.
    """
    if received is None or sent is None:
        return Sum.of(received), Sum.of(sent).value
    expected = Sum.of(received)
    if ranks.is_distributed(received) and not ranks.is_distributed(sent):
        from torch.distributed.tensor import Replicate

        wanted = [Replicate() if own.is_partial() else own for own in placements]
        own = ranks.local(received.detach().redistribute(placements=wanted))
        return expected._replace(value=own), ranks.local(sent)
    if ranks.is_distributed(sent) and not ranks.is_distributed(received):
        expected = expected._replace(terms=sent.device_mesh.size())
        for axis, own in enumerate(sent.placements):
            if own.is_replicate():  # Each rank's own gradient now stands for that of all.
                expected = expected.mean_over(sent.device_mesh.get_group(axis))
        return expected, ranks.local(sent)
    return expected._replace(value=expected.value.to(sent.dtype)), ranks.whole(sent)
