"""Call a PyTorch kernel as training does, with several backward passes through one graph."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from ._training import DECOY_FACTOR, Outcome, Step, Usage, same_bits, with_aliases
from .base import Adapter, Data, Job

REENTRANT = r"compatible with \.grad\(\)"
"""How a reentrant checkpoint refuses every backward pass but a plain `backward()`."""
_OFFSET = 128
"""This keeps the alignment that kernels may rely on. A misaligned load would end a CUDA context."""


class _WritableAlias(torch.autograd.Function):
    """An identity whose result is neither a leaf nor a view, so a kernel may modify it in place.

    It shares memory with its input, which is rebuilt before it is used for another forward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.set_materialize_grads(False)
        return x.resolve_conj().data

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def writable(x: Any) -> Any:
    """A tensor that a kernel may modify in place. For small ones a copy is the cheaper way."""
    plain = x.numel() <= 2**14 and x.is_contiguous() and not x.storage_offset()
    dual = not plain and forward_ad.unpack_dual(x).tangent is not None
    return x.clone() if plain or dual else _WritableAlias.apply(x)


def nodes(outputs: Sequence[Any]) -> Iterator[Any]:
    """Yield every node of the outputs' autograd graph."""
    stack, seen = [y.grad_fn for y in outputs], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            stack += [following for following, _ in node.next_functions]


def _is_freed(x: Any) -> bool:
    dense = type(x) is torch.Tensor and x.layout == torch.strided
    return dense and x.numel() > 0 and not x.untyped_storage().nbytes()


def _is_custom(node: Any) -> bool:
    """Whether a node's backward is a user's, in Python or in C++, rather than PyTorch's own."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def _would_crash(node: Any) -> bool:
    """Whether a backward writes through a null pointer, as this one does in PyTorch 2.13."""
    if node.name() != "NativeGroupNormBackward0" or node.next_functions[0][0] is not None:
        return False
    x = node._saved_input
    return bool(x.is_cpu and not x.is_contiguous())


def _frees_what_it_saved(outputs: Sequence[Any]) -> bool:
    """Whether a second backward pass would read freed memory, which could end the process."""
    for node in nodes(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            with suppress(RuntimeError):  # Then the second backward pass raises the same error.
                if any(map(_is_freed, [*vars(node).values(), *node.saved_tensors])):
                    return True
    return False


class _Leaves(torch.overrides.TorchFunctionMode):
    """Sets aside the `.grad` of the kernel's own parameters, which a plain `backward()` changes."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.keep(tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))

    def keep(self, tensors: Sequence[Any]) -> None:
        for x in tensors:
            if torch.is_tensor(x) and x.is_leaf and x.requires_grad and id(x) not in self.kept:
                self.kept[id(x)], x.grad = (x, x.grad), None

    def restore(self) -> None:
        for x, grad in self.kept.values():
            x.grad = grad


class _Checkpoint(torch.autograd.Function):
    """A reentrant checkpoint. Unlike PyTorch's, it leaves the `.grad` of other tensors alone."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], pull: Callable[..., Any], *inputs: Any) -> Any:
        ctx.run, ctx.pull, ctx.inputs = run, pull, inputs
        return tuple(run(inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in ctx.inputs]
        with torch.enable_grad():
            outputs = ctx.run(inputs)
        found = iter(ctx.pull(outputs, cotangents, [x for x in inputs if x.requires_grad]))
        return None, None, *(next(found) if x.requires_grad else None for x in inputs)


class _Session:
    """The steps of one request. With `others`, every backward pass is a plain `backward()`."""

    def __init__(self, adapter: Any, job: Job, usage: Usage, others: _Leaves | None) -> None:
        self.adapter, self.job, self.usage, self.others = adapter, job, usage, others
        self.call = adapter._caller(job)
        self.inputs = self.arrays()
        self.leaves = [self.inputs[i].requires_grad_() for i in job.wrt]
        self.outputs: list[Any] = []
        if others:
            others.keep(self.leaves)

    def arrays(self) -> list[Any]:
        inputs, offset = self.job.inputs, self.usage.offset
        return [self.adapter.array(x, _OFFSET * (i in offset)) for i, x in enumerate(inputs)]

    def run(self) -> list[Outcome]:
        steps, outcomes = self.usage.steps, []
        written: list[tuple[str, int]] = []
        for k, step in enumerate(steps):
            following = steps[k + 1] if k + 1 < len(steps) else Step((), fresh=True)
            if k == 0 or step.fresh or written:
                self.forward(again=k > 0)
            if step.interleaved:
                self.disturb()
            values = [self.read(y) for y in self.outputs if step.values]
            vectors: list[Any] = [
                v and self.adapter.array(v, _OFFSET * step.offset) for v in step.cotangents
            ]
            for v in vectors if step.scale != 1 else ():
                _distinct(v).mul_(step.scale)
            if step.batched:
                return self.batched(vectors)
            adds = step.accumulated or following.accumulated
            found = self.pull(self.outputs, vectors, self.leaves, not following.fresh, adds)
            gradients = [None if g is None else self.read(g, step.scale) for g in found]
            for x in self.leaves:  # NaN from a zero cotangent would spoil the next step's sum.
                if x.grad is not None and not (following.accumulated and _is_zero(x.grad)):
                    x.grad = None
            if following.accumulated:
                self.separate_views()
            if k == 0 and self.usage.watched:
                written = self.writes(step, vectors)
            del found, vectors  # The next step would otherwise run beside them.
            outcomes.append(Outcome(values, gradients, written))
        return outcomes

    def separate_views(self) -> None:
        """Give each `.grad` that PyTorch's own view operators made memory of its own.

        PyTorch lets the `.grad` of `a` and `b` share memory in `a.view(-1) + b.view(-1)`. That is
        no fault of a kernel's, and does no harm unless both are leaves.
        """
        if len(self.leaves) < 2:
            return
        custom = filter(_is_custom, nodes(self.outputs))
        direct = {following for node in custom for following, _ in node.next_functions}
        for i, x in zip(self.job.wrt, self.leaves):
            if x.grad is not None and self.given[i].grad_fn not in direct and self.shares(x):
                x.grad = x.grad.clone()

    def shares(self, leaf: Any) -> bool:
        others = [x.grad for x in self.leaves if x is not leaf and x.grad is not None]
        return any(x.data_ptr() == leaf.grad.data_ptr() for x in others)

    def floating(self, arguments: Sequence[Any]) -> list[Any]:
        # A kernel may switch gradients off and leave them so.
        enabled = torch.is_grad_enabled()
        try:
            with self.others or nullcontext():
                return list(filter(self.adapter.is_floating, self.call(arguments)))
        finally:
            if enabled != torch.is_grad_enabled():
                torch.set_grad_enabled(enabled)

    def forward(self, again: bool) -> None:
        self.outputs = []
        for x, fresh in zip(self.inputs, self.arrays()) if again else ():
            x.data = fresh
        own = isinstance(self.job.function, str)  # PyTorch's operators leave their inputs alone.
        given = [x if own or not x.requires_grad else writable(x) for x in self.inputs]
        self.given = with_aliases(given, self.usage.aliased)
        self.versions = [x._version for x in self.given]
        if self.usage.checkpointed:
            self.outputs = list(_Checkpoint.apply(self.floating, self.pull, *self.given))
        else:
            self.outputs = self.floating(self.given)
        if self.others:
            self.others.keep([getattr(node, "variable", None) for node in nodes(self.outputs)])

    def disturb(self) -> None:
        def decoy(x: Any) -> Any:
            if not self.adapter.is_floating(x):
                return x.clone()
            other = x.detach().flip(list(range(x.ndim))).mul_(DECOY_FACTOR)
            return writable(other.requires_grad_()) if x.requires_grad else other

        with suppress(Exception):  # The other inputs may be outside the kernel's domain.
            self.floating(list(map(decoy, self.inputs)))

    def pull(
        self,
        outputs: Sequence[Any],
        vectors: Sequence[Any],
        leaves: list[Any],
        keep: bool = False,
        adds: bool = False,
    ) -> Sequence[Any]:
        pairs = [(y, v) for y, v in zip(outputs, vectors) if v is not None and y.requires_grad]
        if not pairs:
            return [None] * len(leaves)
        ys, vs = zip(*pairs)
        if any(map(_would_crash, nodes(ys))):
            raise RuntimeError(
                "PyTorch's group norm crashes on the CPU if a channels-last input needs no gradient"
            )
        if not (adds or self.others):
            return torch.autograd.grad(ys, leaves, vs, keep, allow_unused=True)
        torch.autograd.backward(ys, vs, keep, inputs=None if self.others else leaves)
        return [x.grad for x in leaves]

    def batched(self, vectors: list[Any]) -> list[Outcome]:
        def pull(*vectors: Any) -> list[Any]:
            found = self.pull(self.outputs, vectors, self.leaves)
            return [torch.zeros_like(x) if g is None else g for x, g in zip(self.leaves, found)]

        if not any(map(_is_custom, nodes(self.outputs))):
            return []
        # Not `is_grads_batched`, whose older vmap can crash on a kernel that uses `.data`.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            found = torch.vmap(pull)(*(torch.stack([v, -v]) for v in vectors))
        return [
            Outcome((), [self.read(g[k], sign) for g in found]) for k, sign in enumerate((1, -1))
        ]

    def read(self, x: Any, divisor: float = 1) -> Data:
        """Copy a result, since the kernel may write its next one into the same memory."""
        if self.job.shared and x.numel() > self.job.shared[0]:
            return self.adapter.share(x, self.job.shared[1], 1 / divisor)
        if divisor != 1 or (x.layout == torch.strided and not x.is_contiguous()):
            return self.adapter.raw(scaled_copy(x.detach().to_dense(), 1 / divisor))
        data = self.adapter.raw(x)
        return Data(data.values.copy(), *data[1:])

    def writes(self, step: Step, vectors: list[Any]) -> list[tuple[str, int]]:
        found = []
        for i, (x, data) in enumerate(zip(self.given, self.job.inputs)):
            if x._version != self.versions[i]:
                found.append(("declared", i))
            elif self.differs(x, data):
                found.append(("input", i))
        pairs = enumerate(zip(vectors, step.cotangents))
        found += [("cotangent", k) for k, (v, data) in pairs if data and self.differs(v, data)]
        return found or [("saved", 0)] * _frees_what_it_saved(self.outputs)

    def differs(self, x: Any, data: Data) -> bool:
        if _is_freed(x):
            return True
        if isinstance(data.values, np.ndarray) and not (data.strides and 0 in data.strides):
            return not same_bits(self.adapter.raw(x).values, data.values)
        now, before = _distinct(x.detach()), self.adapter.view(data)
        return not torch.equal(_bits(now), _bits(before.to(now)))


def _bits(x: Any) -> Any:
    """A tensor as integers, in which NaN equals NaN."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()
    return x.view(getattr(torch, f"int{8 * x.element_size()}"))


def _distinct(x: Any) -> Any:
    """A view that has each element of a broadcast tensor once."""
    return x if all(strides := x.stride()) else x[tuple(slice(None if s else 1) for s in strides)]


def scaled_copy(x: Any, factor: float) -> Any:
    """A contiguous copy of a tensor, times a number."""
    if factor != 1 and x.is_contiguous() and not x.is_complex():
        return x * factor
    copy = x.clone(memory_format=torch.contiguous_format)
    if factor != 1:  # Part by part, since a complex product turns an infinity into NaN.
        (torch.view_as_real(copy) if copy.is_complex() else copy).mul_(factor)
    return copy


def _is_zero(x: Any) -> bool:
    return x.layout == torch.strided and not x.any()


def _values(adapter: Adapter, job: Job) -> Sequence[Any]:
    """Run a kernel as inference does, unless it takes gradients itself, as a force field does."""
    call, inputs = adapter._caller(job), [adapter.array(x) for x in job.inputs]
    try:
        return call(inputs)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        return call([x.requires_grad_(adapter.is_floating(x)) for x in inputs])


def train(adapter: Adapter, job: Job, usage: Usage) -> list[Outcome]:
    """Run the steps of a request."""
    if not usage.steps:
        values = _values(adapter, job)
        return [
            Outcome([adapter._shared(job, y) or adapter.raw(y.detach().clone()) for y in values])
        ]
    try:
        return _Session(adapter, job, usage, None).run()
    except RuntimeError as error:
        if not re.search(REENTRANT, str(error)):
            raise
    others = _Leaves()
    try:
        return _Session(adapter, job, usage, others).run()
    finally:
        others.restore()
