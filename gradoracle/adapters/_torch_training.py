"""Call a PyTorch kernel as training does, with several backward passes through one graph."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ._torch_graph import (
    REENTRANT,
    frees_what_it_saved,
    is_custom,
    is_freed,
    nodes,
    require_backward,
    scaled_copy,
    would_crash,
    writable,
)
from ._training import (
    DECOY_FACTOR,
    StepOutcome,
    TrainingStep,
    Usage,
    from_opposites,
    same_bits,
    with_aliases,
)
from .base import Adapter, Data, Job, Unsupported

_OFFSET = 128
"""This keeps the alignment that kernels may rely on. A misaligned load would end a CUDA context."""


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


class _NoCotangents(torch.autograd.Function):
    """A loss whose backward gives None, so that the backward passes before it get no cotangent."""

    @staticmethod
    def forward(ctx: Any, *outputs: Any) -> Any:
        ctx.count = len(outputs)
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return (None,) * ctx.count


class _Session:
    """The steps of one request. With `others`, every backward pass is a plain `backward()`."""

    def __init__(self, adapter: Any, job: Job, usage: Usage, others: _Leaves | None) -> None:
        self.adapter, self.usage, self.others = adapter, usage, others
        self.job, self.call = adapter._lifted(job, usage)
        self.leaves: list[Any] = []
        self.outputs: list[Any] = []
        # A kernel can reach `.grad` only if it gets the leaves themselves, as it does parameters.
        self.gives_leaves = isinstance(job.function, str) or any(s.accumulated for s in usage.steps)

    def array(self, data: Data, *, offset: bool) -> Any:
        if offset and "offset" in self.adapter.served:
            return self.adapter.placed(data, _OFFSET)
        return self.adapter.array(data)

    def run(self) -> list[StepOutcome]:
        steps, outcomes = self.usage.steps, []
        written: list[tuple[str, int]] = []
        held: Sequence[Any] = ()
        for k, step in enumerate(steps):
            if step.held:
                outcomes.append(StepOutcome((), [g if g is None else self.read(g) for g in held]))
                continue
            following = steps[k + 1] if k + 1 < len(steps) else TrainingStep((), fresh=True)
            if k == 0 or step.fresh or written:
                self.forward()
            if step.interleaved:
                self.disturb()
            values = [self.read(y) for y in self.outputs if step.values]
            vectors: list[Any] = [v and self.array(v, offset=step.offset) for v in step.cotangents]
            for v in vectors if step.scale != 1 else ():
                _distinct(v).mul_(step.scale)
            if step.batched:
                found = self.batched(vectors, as_gradcheck=step.as_gradcheck)
            else:
                keep, adds = not following.fresh, step.accumulated or following.accumulated
                found = self.pull(self.outputs, vectors, self.leaves, keep=keep, adds=adds)
            gradients = [None if g is None else self.read(g, step.scale) for g in found]
            for x in self.leaves:  # NaN from a zero cotangent would spoil the next step's sum.
                if x.grad is not None and not (following.accumulated and _is_zero(x.grad)):
                    x.grad = None
            if following.accumulated:
                self.separate_views()
            if k == 0:
                written = self.writes(step, vectors) if self.usage.watched else []
                held = found if steps[-1].held else ()
            del found, vectors  # The next step would otherwise run beside them.
            outcomes.append(StepOutcome(values, gradients, written))
        return outcomes

    def separate_views(self) -> None:
        """Give each `.grad` that PyTorch's own view operators made memory of its own.

        PyTorch lets the `.grad` of `a` and `b` share memory in `a.view(-1) + b.view(-1)`. That is
        no fault of a kernel's, and does no harm unless both are leaves.
        """
        if len(self.leaves) < 2:
            return
        custom = filter(is_custom, nodes(self.outputs))
        direct = {following for node in custom for following, _ in node.next_functions}
        for i, x in zip(self.job.wrt, self.leaves):
            edge = torch.autograd.graph.get_gradient_edge(self.given[i])
            if x.grad is not None and edge.node not in direct and self.shares(x):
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

    def forward(self) -> None:
        """Run the forward pass on new inputs, which take over the `.grad` of the last ones."""
        sums, self.outputs, offset = [x.grad for x in self.leaves], [], self.usage.offset
        self.inputs = [self.array(x, offset=i in offset) for i, x in enumerate(self.job.inputs)]
        self.leaves = [self.inputs[i].requires_grad_() for i in self.job.wrt]
        if self.others:
            self.others.keep(self.leaves)
        for x, total in zip(self.leaves, sums):
            x.grad = total
        given = [
            writable(x) if x.requires_grad and not self.gives_leaves else x for x in self.inputs
        ]
        self.given = with_aliases(given, self.usage.aliased)
        self.versions = [x._version for x in self.given]
        self.dtypes = [x.dtype for x in self.given]  # `Module.to` converts parameters in place.
        try:
            if self.usage.checkpointed:
                self.outputs = list(_Checkpoint.apply(self.floating, self.pull, *self.given))
            else:
                self.outputs = self.floating(self.given)
        except RuntimeError:
            if not self.gives_leaves:
                raise
            self.gives_leaves = False  # PyTorch forbids in-place operators on a leaf.
            return self.forward()
        if self.job.vectors:
            require_backward(self.outputs)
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
        *,
        keep: bool = False,
        adds: bool = False,
    ) -> Sequence[Any]:
        live = [y for y in outputs if y.requires_grad]
        if live and all(v is None for v in vectors):
            outputs = [_NoCotangents.apply(*live)]
            vectors = [torch.ones_like(outputs[0])]
        pairs = [(y, v) for y, v in zip(outputs, vectors) if v is not None and y.requires_grad]
        if not pairs:
            return [None] * len(leaves)
        ys, vs = zip(*pairs)
        if any(map(would_crash, nodes(ys))):
            raise Unsupported(
                "PyTorch's group norm crashes on the CPU if a channels-last input needs no gradient"
            )
        if not (adds or self.others):
            return torch.autograd.grad(ys, leaves, vs, keep, allow_unused=True)
        torch.autograd.backward(ys, vs, keep, inputs=None if self.others else leaves)
        return [x.grad for x in leaves]

    def batched(self, vectors: list[Any], *, as_gradcheck: bool) -> Sequence[Any]:
        def pull(*vectors: Any) -> tuple[Any, ...]:
            found = self.pull(self.outputs, vectors, self.leaves)
            return tuple(
                torch.zeros_like(x) if g is None else g for x, g in zip(self.leaves, found)
            )

        if as_gradcheck:  # This older vmap can end the process if a kernel uses `.data`.
            from torch._vmap_internals import _vmap as vmap
        elif any(map(is_custom, nodes(self.outputs))):
            vmap = torch.vmap
        else:
            raise Unsupported("only a custom backward pass is tried under vmap")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(map(from_opposites, vmap(pull)(*(torch.stack([v, -v]) for v in vectors))))

    def read(self, x: Any, divisor: float = 1) -> Data:
        """Copy a result, since the kernel may write its next one into the same memory."""
        if self.job.shared and x.numel() > self.job.shared[0]:
            return self.adapter.share(x, self.job.shared[1], 1 / divisor)
        if divisor != 1 or (x.layout == torch.strided and not x.is_contiguous()):
            return self.adapter.raw(scaled_copy(x.detach().to_dense(), 1 / divisor))
        data = self.adapter.raw(x)
        return Data(data.values.copy(), *data[1:])

    def writes(self, step: TrainingStep, vectors: list[Any]) -> list[tuple[str, int]]:
        written = []
        for i, (x, data) in enumerate(zip(self.given, self.job.inputs)):
            if x._version != self.versions[i] or x.dtype != self.dtypes[i]:
                written.append(("declared", i))
            elif self.differs(x, data):
                written.append(("input", i))
        pairs = enumerate(zip(vectors, step.cotangents))
        written += [("cotangent", k) for k, (v, data) in pairs if data and self.differs(v, data)]
        return [("saved", 0)] if not written and frees_what_it_saved(self.outputs) else written

    def differs(self, x: Any, data: Data) -> bool:
        if is_freed(x):
            return True
        if "bits" not in self.adapter.served:  # A subclass makes or reads the tensors.
            return not torch.equal(_bits(x.detach()), _bits(self.adapter.array(data)))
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


def _is_zero(x: Any) -> bool:
    """Whether a sum can start from this. The zeros that `sgn` gives cannot be written to."""
    return x.layout == torch.strided and not x._is_zerotensor() and not x.any()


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


def train(adapter: Adapter, job: Job, usage: Usage) -> list[StepOutcome]:
    """Run the steps of a request."""
    if not usage.steps:
        outputs = _values(adapter, job)
        values = [adapter._shared(job, y) or adapter.raw(y.detach().clone()) for y in outputs]
        return [StepOutcome(values)]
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
