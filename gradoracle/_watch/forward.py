"""Note what each module call computes, and give each new autograd node its owner."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gradoracle._core.report import first_line
from gradoracle._torch.lines import where
from gradoracle._watch import calls, models, ranks
from gradoracle._watch.calls import Boundary, Link, ModuleCall, Saved, Surroundings, mapped, tensors
from gradoracle._watch.cuts import CUT, Cuts
from gradoracle._watch.grads import Grads
from gradoracle._watch.intercept import Interceptor, swapped, unobserved
from gradoracle._watch.results import OUTSIDE, ModuleResult, Unchecked

_CONVERSIONS = {"BackwardHookFunction", "Redistribute", "RegisterPostBackwardFunction"}
_CONVERSIONS |= {"_DDPSink", "_FromTorchTensor", "_ToTorchTensor"}
"""PyTorch's own functions that hand a gradient on as it is, or lay it out anew across the ranks."""
_QUESTIONS = {"__len__", "__set__", "dim", "numel", "register_hook", "size", "stride"}
_VIEWS = [getattr(torch.Tensor, name) for name in ("H", "T", "data", "imag", "mH", "mT", "real")]
"""The properties that are operations."""


def _by_name(function: Any, nest: Any) -> dict[Saved, str]:
    """Name the tensors in a pair of arguments and keyword arguments as a function does."""
    args, kwargs = nest
    named = {"args": args, **kwargs}
    with suppress(TypeError, ValueError):
        if isinstance(function, type):  # An `autograd.Function`, which may take a context first.
            takes_context = function.setup_context is torch.autograd.Function.setup_context  # type: ignore[attr-defined]
            function = partial(function.forward, *[None] if takes_context else [])  # type: ignore[attr-defined]
        elif not inspect.isfunction(function) and not inspect.ismethod(function):
            function = torch.overrides.get_testing_overrides().get(function, function)
        bound = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        named = {key: x for key, x in bound.items() if key != "kwargs"} | kwargs
    found = reversed(tensors(named).items())
    return dict(reversed([(x, key + _indexed(place)) for (key, *place), x in found]))


def _require_no_import(name: str, args: Any) -> None:
    """Raise `Unchecked` if an operation takes floats from NumPy, where values have gone before."""
    for x in () if name in calls.EXPORTS else args:
        is_plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.requires_grad
        is_foreign = is_plain and x.is_floating_point() and not x.untyped_storage().resizable()
        if is_foreign or (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
            raise Unchecked(f"values leave PyTorch, and come back without a gradient{where()}")


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _holders(view: Any) -> list[int]:
    """How many references Python and PyTorch have to a view, its base and their memory."""
    counts = [torch._C._storage_Use_Count(view.untyped_storage()._cdata)]
    return counts + [n for x in (view, view._base) for n in (sys.getrefcount(x), x._use_count())]


def _indexed(place: Iterable[Any]) -> str:
    return "".join(f"[{key!r}]" for key in place)


class ForwardRecorder(Interceptor):
    """The forward half of `watch`. A node's owner is a `ModuleCall` or a `Link`."""

    def __init__(self, model: Any, modules: dict[str, Any]) -> None:
        super().__init__()
        self.modules, self.is_whole, self.grads = modules, "" in modules, Grads(model)
        self.results = models.empty_results(modules.items())
        self.results[OUTSIDE] = ModuleResult(OUTSIDE, "the loss and other code")
        self.paths = {id(x): path for path, m in modules.items() for x in models.layers(m)}
        self.parameters = WeakIdKeyDictionary()
        """The name of each parameter that the model had at the start."""
        self.stack: list[ModuleCall | None] = [ModuleCall(OUTSIDE)]
        """The unfinished calls. None stands for code that is part of one node."""
        self.saved = WeakIdKeyDictionary()
        self.calls: WeakSet[ModuleCall] = WeakSet()
        self.key, self.cuts = object(), Cuts()

    def ended(self, call: ModuleCall) -> None:
        """A module's call has returned."""

    @contextmanager
    def aside(self, path: str) -> Iterator[None]:
        """Do our own work unseen. The training step must go on whatever happens in it."""
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                yield
        except Unchecked as error:
            self.leave_unchecked(path, str(error))
        except Exception as error:
            reason = f"checking it raised {type(error).__name__}: {first_line(error)}"
            self.leave_unchecked(path, reason)

    def leave_unchecked(self, path: str, reason: str) -> None:
        pointer = "; gradoracle.check_step judges a whole step across ranks"
        self.results[path].reason = reason + pointer if ranks.count() > 1 else reason

    @contextmanager
    def inside(self, call: ModuleCall | None) -> Iterator[None]:
        depth = len(self.stack)
        self.stack.append(call)
        try:
            yield
        finally:
            del self.stack[depth:]
            if (outer := self.stack[-1]) and not outer.own and call is not None:
                self.stack[-1] = ModuleCall(outer.path)  # A stretch ends where a module is called.

    def owner(self, node: Any) -> ModuleCall | Link | None:
        return None if node is None or calls.is_leaf(node) else node.metadata.get(self.key)

    def claim(
        self, owner: ModuleCall | Link, made: Iterable[Any], start: int, old: Any = ()
    ) -> bool:
        """Give an owner the free nodes behind some tensors, from `start` on and not `old`."""
        waiting, has_claimed = [x.grad_fn for x in made if x is not None], False
        while waiting:
            node = waiting.pop()
            is_free = node is not None and not calls.is_leaf(node) and not self.owner(node)
            if is_free and node._sequence_nr() >= start and node not in old:
                node.metadata[self.key], has_claimed = owner, True
                following = (each for each, _ in node.next_functions if each is not None)
                waiting += [each for each in following if calls.cast_leaf(each) is None]
        return has_claimed

    def save(self, _: Any, tensor: Any) -> Saved:
        """Copy a tensor, unless its last copy is still right. A raw kernel may have changed it."""
        edge, old = calls.edge_of(tensor), self.saved.get(tensor)
        version = _version(tensor)
        is_same = old is not None and (old.edge, old.version) == (edge, version)
        if not is_same or not (old.value is tensor or ranks.is_copy(old.value, tensor)):
            value = tensor if tensor in self.parameters else ranks.copy(tensor)
            self.saved[tensor] = old = Saved(value, edge, version)
        return old

    def _hand_over(self, call: ModuleCall, nest: Any) -> Any:
        """Save what a module's code hands on. Compiled code or an extension may have made it."""
        if call.own and self.claim(call, tensors(nest).values(), call.start):
            call.is_complete = False
        return mapped(self.save, nest)

    def _stored(self, module: Any, start: int) -> dict[str, Any]:
        found = ((name, table[key]) for name, table, key in models.places(module))
        return {name: x for name, x in found if x.grad_fn and x.grad_fn._sequence_nr() >= start}

    def module(self, module: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        parent, path = self.stack[-1], self.paths.get(id(module))
        if parent is None or torch._C._are_functorch_transforms_active():
            with unobserved():
                return run()
        hooks, boundary = ModuleCall(parent.path if path is None else path), None
        with self.aside(hooks.path):
            self.grads.meet(module)
            if parent.own and path is not None:
                given = self._hand_over(parent, (args, kwargs))
                boundary = Boundary(path, given, Surroundings.now())
        with ExitStack() as stack, ExitStack() as until_forward:
            if path is not None or not parent.own:
                stack.enter_context(self.inside(hooks))
            is_wrapper = len(models.layers(module)) > 1
            if not torch.is_grad_enabled() or (path is None and models.is_compiled(module)):
                stack.enter_context(unobserved())
            elif models.is_compiled(module) and not is_wrapper:
                run = partial(self._forward, hooks.path, module, run, args, kwargs)
            elif path is not None and (not is_wrapper or "_orig_mod" in module._modules):
                original = module.forward

                def forward(*args: Any, **kwargs: Any) -> Any:
                    until_forward.close()
                    run = partial(original, *args, **kwargs)
                    return self._forward(path, module, run, args, kwargs)

                until_forward.enter_context(swapped(module, "forward", forward))
            result = run()
        if boundary:
            with self.aside(parent.path):
                self._returned(parent, boundary, hooks, (args, kwargs), result)
        return result

    def _returned(
        self, parent: ModuleCall, child: Boundary, hooks: ModuleCall, given: Any, result: Any
    ) -> None:
        stored, results = self._stored(self.modules[child.path], hooks.start), tensors(result)
        self.claim(Link(child.path, calls.UNSEEN), results.values(), hooks.start)
        child.result, child.stored = mapped(self.save, (result, stored))
        arguments = {id(x): place for place, x in tensors(given).items()}
        child.returned = {p: arguments[id(y)] for p, y in results.items() if id(y) in arguments}
        child.settings = Surroundings.now()
        parent.children.append(child)
        for place, y in tensors(child.result).items():
            parent.names.setdefault(y, f"the result{_indexed(place)} of {child.path}")
        for name, y in child.stored.items():
            parent.names.setdefault(y, f"{child.path}.{name}")

    def _forward(self, path: str, module: Any, run: Any, args: Any, kwargs: Any) -> Any:
        call = ModuleCall(path, module, training=module.training)
        with self.aside(path):
            call.own = Boundary(path, mapped(self.save, (args, kwargs)), Surroundings.now())
            call.names = _by_name(models.unwrapped(module).forward, call.own.given)
            for name, table, key in models.places(module):
                call.state[name] = self.save((), table[key])
                call.names.setdefault(call.state[name], name)
            self.calls.add(call)
        with self.inside(call), ExitStack() as stack:
            if models.is_compiled(module):
                stack.enter_context(unobserved())
            result = run()
        with self.aside(path):
            assert call.own
            is_view = type(result) is torch.Tensor and result._is_view() and torch.is_grad_enabled()
            unshared = torch.empty(1, device="cpu")[:]
            is_view = is_view and _holders(result) == _holders(unshared)
            if is_view and self.owner(result._base.grad_fn) is call:
                # A later in-place step would reroute the graph around the view. This alias shares
                # its memory, but is no view to autograd. Only another holder could tell.
                alias = torch.ops.aten._unsafe_view
                run = partial(alias, result, result.shape)
                result = self._record(call, alias, run, (result, result.shape), {})
            stored = self._stored(module, call.start)
            call.own.result, call.own.stored = self._hand_over(call, (result, stored))
            floats = [y for y in tensors(result).values() if y.is_floating_point()]
            call.may_be_cut |= not all(y.requires_grad for y in floats)
            call.has_ended = True
            self.ended(call)
        return result

    def operation(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        call, name = self.stack[-1], getattr(function, "__name__", "")
        if call is None or torch._C._are_functorch_transforms_active():
            return run()
        if name in _QUESTIONS or (name == "__get__" and function.__self__ not in _VIEWS):
            return run()
        result = self._operation(call, function, run, args, kwargs)
        if self.cuts.tensors:
            with self.aside(call.path):
                if self.cuts.joins_graph(function, (args, kwargs), result):
                    raise Unchecked(CUT.format(where()))
        return result

    def _operation(self, call: ModuleCall, function: Any, run: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if call.may_be_cut and not call.own:  # A module's forward is recorded to find this out.
            with self.aside(call.path):
                _require_no_import(name, args)
        call.may_be_cut |= name in (calls.EXPORTS if call.own else ("__array__", "numpy"))
        if not isinstance(function, type):
            return self._record(call, function, run, args, kwargs)
        start = torch.autograd._get_sequence_nr()
        if name.endswith("CheckpointFunction"):  # Its code is judged when the pass reruns it.
            with self.cuts:
                result, link = run(), Link(call.path, calls.CHECKPOINT)
        else:
            with self.inside(None):
                if name != "CompiledFunction" and name not in _CONVERSIONS:
                    return self._record(call, function, run, args, kwargs)
                result, link = run(), Link(call.path, calls.CONVERSION)
        if name != "CompiledFunction":
            with self.aside(call.path):
                self._link(call, link, result, (args, kwargs), start)
        return result

    def _link(self, call: ModuleCall, link: Link, result: Any, given: Any, start: int) -> None:
        results = list(tensors(result).values())
        for y in results:
            if calls.is_custom(y.grad_fn) and y.grad_fn._sequence_nr() >= start:
                y.grad_fn.metadata[self.key] = link
            if link.kind == calls.CHECKPOINT:
                if y in self.saved:  # A child has returned it before it had a node.
                    self.saved[y].edge = calls.edge_of(y)
                link.results.append(self.save((), y))
            elif ranks.is_distributed(y):
                link.placements = y.placements
        if call.own and self.claim(call, tensors(given).values(), call.start):
            call.is_complete = False

    def _read(self, call: ModuleCall, tensor: Any) -> Saved:
        """Find the `Saved` that stands for an operation's argument in a replay."""
        known, owner = call.known.get(tensor), self.owner(tensor.grad_fn)
        is_new_leaf = tensor.is_leaf and tensor.requires_grad
        if known and (owner is call or (known.value is None and not owner and not is_new_leaf)):
            self.claim(call, [tensor], call.start)  # A view gets a new node if its base changes.
            return known
        call.is_complete &= owner is not call
        call.known[tensor] = self._hand_over(call, tensor)
        return call.known[tensor]

    def _record(self, call: ModuleCall, function: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """Run an operation, and keep it if autograd or an earlier operation has a part in it."""
        given = None
        with self.aside(call.path):
            before = list(tensors((args, kwargs)).values())
            is_traced = torch.is_grad_enabled() and any(x.requires_grad for x in before)
            is_own = any(x in call.known and call.known[x].value is None for x in before)
            if (is_traced or is_own) and (self.is_whole or call.path != OUTSIDE):
                versions = list(map(_version, before))
                settings = Surroundings.now(kwargs.get("generator"))
                given = mapped(lambda _, x: self._read(call, x), (args, kwargs))
        start = torch.autograd._get_sequence_nr()
        result = run()
        if given is None:
            return result
        with self.aside(call.path):
            written = {k for k, x in enumerate(before) if _version(x) != versions[k]}
            made = {
                place: y
                for place, y in calls.touched(result, args, kwargs).items()
                if y.is_floating_point() or y.is_complex()
                if place[0] == 0 or (place[1] in written and (place[0] == 1 or y in call.known))
            }
            has_nodes = self.claim(call, made.values(), start)
            if made and (has_nodes or is_own):
                results = {place: Saved(None, calls.edge_of(y)) for place, y in made.items()}
                call.known.update({y: results[place] for place, y in made.items()})
                operation = calls.Operation(function, given, settings, results, bool(written))
                call.operations.append(operation)
                self._name(call, function, given)
                call.line = call.line or where()
                self.calls.add(call)
        return result

    def _name(self, call: ModuleCall, function: Any, given: Any) -> None:
        new = [x for x in tensors(given).values() if x.value is not None and x not in call.reads]
        unnamed = [x for x in new if x not in call.names and x.value not in self.parameters]
        names = _by_name(function, given) if unnamed else {}
        for x in new:
            own = f"{names.get(x)} of {getattr(function, '__name__', 'an operation')}"
            call.reads[x] = call.names.get(x) or self.parameters.get(x.value, own)
