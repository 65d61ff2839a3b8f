"""What each storage holds while a function is recorded, and whether anything else wrote to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import torch

from gradoracle._torch import layouts
from gradoracle._torch.layouts import Layout
from gradoracle._torch.tape import Constant, Node, Problem, Type, Value, is_floating


def layout_of(tensor: Any) -> Layout:
    shape = tuple(tensor.shape)
    strides = tuple(stride * (n > 1) for n, stride in zip(shape, tensor.stride()))
    flags = tensor.is_conj(), tensor.is_neg()
    return Layout(shape, strides, tensor.storage_offset(), tensor.dtype, *flags)


def address(tensor: Any) -> int:
    """A number that all tensors of one storage share."""
    return int(tensor.untyped_storage()._cdata)


def _flat(tensor: Any, dtype: Any = None) -> Any:
    """A tensor's whole storage, by default as the widest integers that fill it."""
    storage = tensor.untyped_storage()
    dtype = dtype or (torch.uint8 if storage.nbytes() % 8 else torch.int64)
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def is_plain(tensor: Any) -> bool:
    """Whether a tensor is dense, and has a storage of its own."""
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return ordinary and tensor.layout == torch.strided and not special


@dataclass
class _Storage:
    tensor: Any
    """One of its tensors, which keeps the address from being used again."""
    whole: Value
    layout: Layout
    """The layout of `whole`."""
    copy: Any = None
    """The bytes as the last operator left them."""
    views: dict[Layout, Value] = field(default_factory=dict)


class Memory:
    """Finds the `Value` of a tensor, adding to `nodes` whatever that takes."""

    def __init__(self, where: Callable[[], str]) -> None:
        self.where = where
        self.nodes: list[Node] = []
        self.slots = 0
        self.storages: dict[int, _Storage] = {}
        self.captured: dict[int, tuple[Any, Any]] = {}
        """The storages that no operator made, each with a tensor of it and its first bytes."""
        self.leak: Problem | None = None
        """Set once an input's values have left PyTorch. A new constant may then hold them."""
        self.specific = False
        """Whether the nodes hold for these values of the inputs alone."""

    def value(self, *sources: Value, floating: bool = True) -> Value:
        """A new value that is computed from some others."""
        self.slots += 1
        problems = [x.problem for x in sources if x.problem]
        return Value(
            self.slots - 1,
            active=floating and any(x.active for x in sources),
            derived=any(x.derived for x in sources),
            narrowed=floating and any(x.narrowed for x in sources),
            problem=max(problems, key=lambda problem: problem.opaque, default=None),
        )

    def apply(self, function: Callable[..., Any], like: Any, *args: Any) -> Value:
        """Add a step whose result has the shape and dtype of a tensor or a `Type`."""
        y = self.value(*(x for x in args if isinstance(x, Value)))
        wanted = like if isinstance(like, Type) else Type.of(like)
        self.nodes.append(Node((function,), args, {}, (y,), (wanted,), origin="a view or copy"))
        return y

    def freeze(self, tensor: Any, derived: bool) -> Value:
        """A tensor's present elements, as a constant."""
        self.specific |= derived
        y = self.apply(jnp.asarray, tensor, Constant(tensor))
        y.derived = derived
        return y

    def unknown(self, problem: Problem) -> Value:
        return replace(self.value(), active=True, derived=True, problem=problem)

    def read(self, tensor: Any) -> Value:
        if not is_plain(tensor):
            return self.freeze(tensor, False)
        if not tensor.numel():
            return self.apply(jnp.zeros, tensor, tuple(tensor.shape))
        if not (storage := self.storages.get(address(tensor))):
            return self._capture(tensor)
        self._check(storage)
        layout = layout_of(tensor)
        if layout not in storage.views:
            storage.views[layout] = self._reinterpreted(storage, tensor) or self.apply(
                layouts.view, tensor, storage.whole, storage.layout, layout
            )
        return storage.views[layout]

    def create(self, tensor: Any, value: Value) -> None:
        """Note the result of an operator, or an input."""
        if tensor.numel():
            flat = _flat(tensor, tensor.dtype)
            zeros = self.apply(jnp.zeros, flat, len(flat))
            self.storages.setdefault(address(tensor), _Storage(tensor, zeros, layout_of(flat)))
            self.store(tensor, value)

    def allocate(self, tensor: Any) -> None:
        """Note uninitialised memory. It is filled with NaN, so that any write to it shows."""
        _flat(tensor, torch.uint8).fill_(1 if tensor.dtype == torch.bool else 255)
        self.create(tensor, self.apply(jnp.zeros, tensor, tuple(tensor.shape)))

    def prepare_write(self, tensor: Any) -> None:
        """Look at a storage before an operator writes to it."""
        if storage := self.storages.get(address(tensor)):
            self._check(storage)
        elif tensor.numel():
            flat = _flat(tensor, tensor.dtype)
            self.create(flat, self._capture(flat))

    def store(self, tensor: Any, value: Value) -> None:
        """Note what an operator has just written to a tensor."""
        if not tensor.numel():
            return
        storage, layout = self.storages[address(tensor)], layout_of(tensor)
        if layout.covers(tensor.untyped_storage().nbytes()):
            storage.whole, storage.layout = value, layout
        else:
            wide = Type(storage.layout.shape, Type.of(torch.empty(0, dtype=storage.layout[3]))[1])
            storage.whole = self._reinterpreted(storage, tensor) or self.apply(
                layouts.update, wide, storage.whole, storage.layout, value, layout
            )
        storage.views = {storage.layout: storage.whole, layout: value}
        storage.copy = _flat(tensor).clone()

    def restore(self) -> None:
        """Undo every write to a tensor that existed before, such as a running mean."""
        for tensor, before in self.captured.values():
            now = _flat(tensor)
            if now.shape == before.shape and not torch.equal(now, before):
                now.copy_(before)

    def _capture(self, tensor: Any) -> Value:
        if address(tensor) not in self.captured:
            self.captured[address(tensor)] = tensor, _flat(tensor).clone()
        if self.leak and is_floating(tensor):
            return self.unknown(self.leak)
        return self.freeze(tensor, False)

    def _check(self, storage: _Storage) -> None:
        """Notice a write that no operator made: that of a Triton, C or NumPy kernel."""
        if torch.equal(now := _flat(storage.tensor), storage.copy):
            return
        flat = _flat(storage.tensor, storage.layout.dtype)
        if is_floating(flat):
            text = f"a kernel outside PyTorch wrote the tensor that is used{self.where()}"
            storage.whole = self.unknown(Problem(text, opaque=True))
        else:
            storage.whole = self.freeze(flat, True)  # Whole numbers have no gradient to lose.
        storage.layout, storage.copy = layout_of(flat), now.clone()
        storage.views = {storage.layout: storage.whole}

    def _reinterpreted(self, storage: _Storage, tensor: Any) -> Value | None:
        """A stand-in for a tensor that reads a storage's bits as another dtype."""
        if storage.layout.dtype.to_real() == tensor.dtype.to_real():
            return None
        text = f"the bits of {storage.layout.dtype} are viewed as {tensor.dtype}{self.where()}"
        return self.unknown(Problem(text, opaque=True))
