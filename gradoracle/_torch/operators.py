"""What PyTorch knows about one call of an operator: its schema, and simpler ways to compute it."""

from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradoracle._torch.tape import map_leaves, tensors_in

_Key = torch._C.DispatchKey
_META = torch.device("meta")
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ALLOCATORS = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_ALLOCATORS |= {"new_empty", "new_empty_strided"}
_IRRELEVANT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IRRELEVANT |= {"generator", "out_dtype"}
"""Arguments that do not change a value, or whose effect shows in the dtype of the result."""
_SAMPLERS = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "poisson"}
_SAMPLERS |= {"random", "uniform"}
_STATISTICS = ("running_mean", "running_var")


class OperatorMode(TorchDispatchMode):
    """The base of our dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes seconds.


class _Parameter(NamedTuple):
    name: str
    positional: bool
    """Whether it has no default, and is given by position."""
    default: Any
    written: bool
    out: bool


@cache
def _parameters(op: Any) -> list[_Parameter]:
    return [
        _Parameter(
            a.name,
            positional=not a.kwarg_only and not a.has_default_value(),
            default=a.default_value,
            written=bool(a.alias_info and a.alias_info.is_write),
            out=a.is_out,
        )
        for a in op._schema.arguments
    ]


def overloads(op: Any) -> list[Any]:
    """The overloads of an operator that need a lowering, because PyTorch does not expand them."""
    every = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    return [
        each
        for each in every
        if torch._C._dispatch_has_kernel(each.name())
        and not _has_kernel(each, _Key.CompositeImplicitAutograd)
        and not any(p.out for p in _parameters(each))
    ]


@cache
def _shared(op: Any) -> int:
    """How many leading arguments all overloads of an operator require under the same names."""
    required = [
        [p.name for p in _parameters(each) if p.positional and p.name not in _IRRELEVANT]
        for each in (op, *overloads(op))
    ]
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*required))))


@cache
def _has_kernel(op: Any, key: Any) -> bool:
    name = op.name()
    known = torch._C._dispatch_has_kernel(name)
    return bool(known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


class AtenCall:
    """An operator and its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.parameters = _parameters(op)
        self.named = {**dict(zip((p.name for p in self.parameters), args)), **kwargs}
        self.aten = op.namespace == "aten"
        self.name: str = op._opname.removesuffix("_") if self.aten else op.name()
        """Without the overload, and without the underscore that means "in place"."""
        self.is_view = self.aten and (
            op.is_view or torch.Tag.inplace_view in op.tags or self.name in _UNDECLARED_VIEWS
        )
        first = args[0] if args else None
        self.is_meta = getattr(first, "is_meta", False) or kwargs.get("device") == _META
        """Whether it only works out a shape, as forward mode does for a tangent that is zero."""
        self.allocates = self.name in _ALLOCATORS
        self.draws = torch.Tag.nondeterministic_seeded in op.tags
        self.samples = self.name in _SAMPLERS
        """Whether PyTorch gives its result no gradient, whatever the distribution depends on."""
        written = [p.name for p in self.parameters if p.written and not self.is_view]
        self._unread = {p.name for p in self.parameters if p.out}
        if self.aten and "batch_norm" in self.name and "backward" not in self.name:
            # In training these are written and not read, whatever the schema says.
            is_pure = self.name.endswith(("_no_training", "_no_update", "_functional"))
            written = list(_STATISTICS) if self.named.get("training", True) and not is_pure else []
            self._unread.update(written)
        if self.aten and (self.name.endswith("_like") or self.name.startswith("new_")):
            self._unread.add("self")
        self.written = self._tensors(written)

    def _tensors(self, names: Any) -> list[Any]:
        return tensors_in([self.named.get(name) for name in names])

    def operands(self) -> list[Any]:
        """The tensors whose elements the operator reads."""
        return self._tensors(name for name in self.named if name not in self._unread)

    def arguments(
        self, positions: float, load: Callable[[str, Any], Any] = lambda _, x: x
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for a lowering that has this many required positional parameters.

        Only those that all overloads share go by position, so a position has one meaning. The
        others go by the schema's names, unless they are None or at their defaults.
        """
        args: list[Any] = []
        kwargs, positions = {}, min(positions, _shared(self.op))
        for p in self.parameters:
            if p.name not in self.named or p.name in _IRRELEVANT or p.out:
                continue
            given = self.named[p.name]
            if len(args) < positions:
                args.append(map_leaves(partial(load, p.name), given))
            elif isinstance(given, torch.Tensor) or given != p.default:
                kwargs[p.name] = map_leaves(partial(load, p.name), given)
        return tuple(args), kwargs

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def composite(self) -> Callable[[], Any] | None:
        """The body of an operator that is recorded in place of the operator itself."""
        if _has_kernel(self.op, key := _Key.CompositeImplicitAutograd):
            return partial(self.op._op_dk, key, *self.args, **self.kwargs)
        if self.op.namespace == "prims" and hasattr(self.op, "impl_aten"):
            return partial(self.op.impl_aten, *self.args, **self.kwargs)
        return None if self.aten else self._kernel()

    def _kernel(self) -> Callable[[], Any] | None:
        """The operator's kernel for the device, called past the recorder."""
        if not (tensors := self._tensors(self.named)):
            return None
        devices = sorted((x.device.type for x in tensors), key="cpu".__eq__)
        key = torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(devices[0]))
        return partial(self.op.redispatch, torch._C.DispatchKeySet(key), *self.args, **self.kwargs)

    def functional(self) -> Callable[[], Any] | None:
        """For an in-place or `out=` operator, the one that returns the same as new tensors."""
        out = {p.name for p in self.parameters if p.out}
        if not self.aten or self.draws or not (out or self.op._opname.endswith("_")):
            return None
        twin = getattr(torch.ops.aten, self.name, None)
        kwargs = {name: x for name, x in self.kwargs.items() if name not in out}
        return partial(twin, *self.args, **kwargs) if twin and self.written else None

    def returned(self, written: list[Any]) -> Any:
        """What such an operator returns, once it has written these tensors."""
        count = len(self.op._schema.returns)
        return tuple(written) if count > 1 else written[0] if count else None

    def saved_statistics(self) -> list[Any]:
        """For the backward of a norm, what it reads of the statistics that its forward saved."""
        is_backward = "norm" in self.name and "backward" in self.name
        names = ("mean", "rstd", "save_mean", "save_invstd", "saved_norms", "save_var")
        return self._tensors(names) if is_backward and self.named.get("train", True) else []

    def decomposition(self) -> Callable[[], Any] | None:
        """PyTorch's own expression of the operator in other operators."""
        from torch._decomp import decomposition_table

        if self.op in decomposition_table:
            return partial(decomposition_table[self.op], *self.args, **self.kwargs)
        generic = _has_kernel(self.op, _Key.CompositeExplicitAutograd)
        return self._kernel() if generic and not _has_kernel(self.op, _Key.CPU) else None
