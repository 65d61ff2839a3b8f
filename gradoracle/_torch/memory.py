"""What each storage holds while a function is recorded, and whether anything else wrote to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import jax.numpy as jnp
import torch

from gradoracle._torch import layouts
from gradoracle._torch.layouts import Layout
from gradoracle._torch.lines import where
from gradoracle._torch.storages import covers_storage, fingerprint, flat, is_plain, layout_of
from gradoracle._torch.tape import Constant, Obstacle, TapeNode, Type, Value, is_floating


@dataclass
class _Storage:
    whole: Value
    layout: Layout
    """The layout of `whole`."""
    fingerprint: Any = None
    """That of the bytes as the last operator left them."""
    views: dict[Layout, Value] = field(default_factory=dict)


@dataclass
class _Captured:
    """A storage that no operator made."""

    tensor: Any
    before: Any
    """Its bytes when it was first read."""
    views: dict[Layout, Value] = field(default_factory=dict)
    """The constants that hold those bytes."""


class Memory:
    """Finds the `Value` of a tensor, adding to `nodes` whatever that takes."""

    def __init__(self) -> None:
        self.nodes: list[TapeNode] = []
        self.slots = 0
        self.storages: WeakKeyDictionary[Any, _Storage] = WeakKeyDictionary()
        """Held weakly, so that a tensor is freed when it would be without a recording."""
        self.captured: dict[Any, _Captured] = {}
        self.leak: Obstacle | None = None
        """Set once an input's values have left PyTorch. A new constant may then hold them."""
        self.literals: WeakSet[Any] = WeakSet()
        """The storages that PyTorch's own C++ may be filling with Python's numbers."""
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
        """Add a step whose result has the shape and dtype of a tensor."""
        y = self.value(*(x for x in args if isinstance(x, Value)))
        types = (Type.of(like),)
        self.nodes.append(TapeNode((function,), args, {}, (y,), types, origin="a view or copy"))
        return y

    def freeze(self, tensor: Any, *, derived: bool) -> Value:
        """A tensor's present elements, as a constant."""
        self.specific |= derived
        y = self.apply(jnp.asarray, tensor, Constant(tensor))
        y.derived = derived
        return y

    def unknown(self, problem: Obstacle) -> Value:
        return replace(self.value(), active=True, derived=True, problem=problem)

    def read(self, tensor: Any) -> Value:
        if not is_plain(tensor):
            return self.freeze(tensor, derived=False)
        if not tensor.numel():
            return self.apply(jnp.zeros, tensor, tuple(tensor.shape))
        if not (storage := self.storages.get(tensor.untyped_storage())):
            return self._capture(tensor)
        self._check(storage, tensor)
        layout = layout_of(tensor)
        if layout not in storage.views:
            storage.views[layout] = self._reinterpreted(storage, tensor) or self.apply(
                layouts.view, tensor, storage.whole, storage.layout, layout
            )
        return storage.views[layout]

    def create(self, tensor: Any, value: Value) -> None:
        """Note the result of an operator, or an input."""
        if not tensor.numel():
            return
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        if layout.covers(storage.nbytes()):
            self.storages[storage] = _Storage(value, layout, fingerprint(tensor), {layout: value})
            return
        if storage not in self.storages:
            elements = flat(tensor, tensor.dtype)
            zeros = self.apply(jnp.zeros, elements, len(elements))
            self.storages[storage] = _Storage(zeros, layout_of(elements))
        self.store(tensor, value)

    def allocate(self, tensor: Any) -> None:
        """Note uninitialised memory. It is filled with NaN, so that any write to it shows."""
        flat(tensor, torch.uint8).fill_(1 if tensor.dtype == torch.bool else 255)
        self.create(tensor, self.apply(jnp.zeros, tensor, tuple(tensor.shape)))

    def prepare_write(self, tensor: Any) -> None:
        """Look at a storage before an operator writes to it."""
        if storage := self.storages.get(tensor.untyped_storage()):
            self._check(storage, tensor)
        elif tensor.numel():
            elements = flat(tensor, tensor.dtype)
            self.create(elements, self._capture(elements))

    def store(self, tensor: Any, value: Value) -> None:
        """Note what an operator has just written to a tensor."""
        if not tensor.numel():
            return
        storage, layout = self.storages[tensor.untyped_storage()], layout_of(tensor)
        if layout.covers(tensor.untyped_storage().nbytes()):
            storage.whole, storage.layout = value, layout
        else:
            like = torch.empty(storage.layout.shape, dtype=storage.layout.dtype, device="meta")
            storage.whole = self._reinterpreted(storage, tensor) or self.apply(
                layouts.update, like, storage.whole, storage.layout, value, layout
            )
        storage.views = {storage.layout: storage.whole, layout: value}
        storage.fingerprint = fingerprint(tensor)

    def restore(self) -> None:
        """Undo every write to a tensor that existed before, such as a running mean."""
        for captured in self.captured.values():
            now, before = flat(captured.tensor), captured.before
            if now.shape == before.shape and not torch.equal(now, before):
                now.copy_(before)

    def _capture(self, tensor: Any) -> Value:
        """A tensor that no operator made. However often it is read, it is copied once."""
        if captured := self.captured.get(tensor.untyped_storage()):
            is_unchanged = torch.equal(flat(tensor), captured.before)
        else:
            captured, is_unchanged = _Captured(tensor, flat(tensor).clone()), True
            self.captured[tensor.untyped_storage()] = captured
        if self.leak and is_floating(tensor):
            return self.unknown(self.leak)
        if not is_unchanged:
            return self.freeze(tensor, derived=False)
        if (layout := layout_of(tensor)) not in captured.views:
            if covers_storage(tensor) and not (layout.conjugated or layout.negated):
                same = flat(captured.before, tensor.dtype).as_strided(layout.shape, layout.strides)
                captured.views[layout] = self.apply(jnp.asarray, tensor, Constant(same, copy=False))
            else:
                captured.views[layout] = self.freeze(tensor, derived=False)
        return captured.views[layout]

    def _check(self, storage: _Storage, tensor: Any) -> None:
        """Notice a write that no operator made: that of a Triton, C or NumPy kernel."""
        if torch.equal(now := fingerprint(tensor), storage.fingerprint):
            return
        elements = flat(tensor, storage.layout.dtype)
        if tensor.untyped_storage() in self.literals:
            storage.whole = self.freeze(elements, derived=False)
        elif is_floating(elements):
            text = f"a kernel outside PyTorch wrote the tensor that is used{where()}"
            storage.whole = self.unknown(Obstacle(text, opaque=True))
        else:
            storage.whole = self.freeze(elements, derived=True)  # Integers lose no gradient.
        storage.layout, storage.fingerprint = layout_of(elements), now
        storage.views = {storage.layout: storage.whole}

    def _reinterpreted(self, storage: _Storage, tensor: Any) -> Value | None:
        """A stand-in for a tensor that reads a storage's bits as another dtype."""
        if storage.layout.dtype.to_real() == tensor.dtype.to_real():
            return None
        text = f"the bits of {storage.layout.dtype} are viewed as {tensor.dtype}{where()}"
        return self.unknown(Obstacle(text, opaque=True))
