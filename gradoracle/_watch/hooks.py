"""Record the calls of a model's modules, and have each judged as the backward pass leaves it."""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from tqdm import tqdm

from gradoracle._core.report import first_line
from gradoracle._torch.modules import places, plain_name
from gradoracle._torch.randomness import random_state
from gradoracle._watch.calls import Boundary, Call, Saved, attributes, edge_of, mapped, tensors
from gradoracle._watch.check import check
from gradoracle._watch.graph import Segment, is_checkpoint
from gradoracle._watch.results import Result, Unchecked


def _modules(model: Any) -> Iterator[tuple[str, Any]]:
    """The modules by path. A compiled one counts as a whole, since hooks would split its graph."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch needs a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    closed: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if not path.startswith(closed) and not re.search(r"_checkpoint_wrapped_module$", path):
            yield plain_name(path), module
        compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
        if compiled or isinstance(module, torch.jit.ScriptModule):
            closed += (f"{path}.".lstrip("."),)


def _chosen(modules: dict[str, Any], only: Sequence[Any]) -> list[str]:
    """The paths that match a pattern or a type, and all paths below those."""
    prefixes: list[str] = []
    for wanted in only:
        by_name = isinstance(wanted, str)
        found = [
            f"{path}.".lstrip(".")
            for path, module in modules.items()
            if (fnmatchcase(path, wanted) if by_name else isinstance(module, wanted))
        ]
        if not found:
            raise ValueError(f"only={wanted!r} matches no module of the model")
        prefixes += found
    return [path for path in modules if f"{path}.".startswith(tuple(prefixes))]


def _is_recomputing() -> bool:
    """Whether a checkpoint with `use_reentrant=False` is making a graph that it will discard."""
    top: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: ())(True)
    return bool(top) and "_recomputation_hook" in getattr(top[0], "__qualname__", "")


@contextmanager
def _noticed(hooks: dict[int, Any], key: int, name: str, result: Result) -> Iterator[None]:
    """Leave a module unchecked if a hook on its parameter changes the gradient that was judged."""

    def run(gradient: Any) -> Any:
        before = gradient.detach().to_dense().clone()
        changed = hook(gradient)
        after = (gradient if changed is None else changed).to_dense()
        if not torch.allclose(before, after, 0, 0, equal_nan=True):
            result.reason = f"a hook on {name} changes its gradient"
        return changed

    hook, hooks[key] = hooks[key], run
    try:
        yield
    finally:
        if key in hooks:
            hooks[key] = hook


class Watcher:
    """The hooks on one model, and the results that they have gathered."""

    def __init__(
        self, model: Any, reference: Any, only: Sequence[Any], precision: Any, progress: bool | None
    ) -> None:
        modules = dict(_modules(model))
        self.modules = {path: modules[path] for path in _chosen(modules, only)}
        self.references = None if reference is None else dict(_modules(reference))
        self.precision, self.progress = precision, progress
        self.results = {
            path: Result(path, type(getattr(module, "_orig_mod", module)).__name__)
            for path, module in self.modules.items()
        }
        self.open: dict[Segment, None] = {}
        """The calls that are not yet judged."""
        self.saved = WeakIdKeyDictionary()
        self.thread, self.lock = threading.local(), threading.RLock()
        self.cleanup, self.ended = ExitStack(), 0

    def start(self) -> None:
        eager: Callable[[Any], Any] = (
            torch.compiler.disable if "torch._dynamo" in sys.modules else lambda hook: hook
        )
        hidden = None if self.progress is None else not self.progress
        self.bar = tqdm(total=0, unit="call", leave=False, disable=hidden, desc="gradoracle")
        self.cleanup.callback(self.bar.close)
        for path, module in self.modules.items():
            result = self.results[path]
            if isinstance(module, torch.jit.ScriptModule):
                result.reason = "a TorchScript module takes no hooks"
                continue
            # These are the innermost hooks, so that a call is exactly the module's `forward`.
            before, after = eager(partial(self._enter, path)), eager(self._leave)
            self.cleanup.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self.cleanup.enter_context(
                module.register_forward_hook(after, prepend=True, always_call=True)
            )
            for name, x in module.named_parameters(recurse=False):
                for key in x._backward_hooks or ():
                    self.cleanup.enter_context(_noticed(x._backward_hooks, key, name, result))

    def stop(self) -> None:
        self.cleanup.close()
        while self.open:
            self.open.popitem()[0].release()
        self.saved.clear()

    @property
    def _stack(self) -> list[tuple[Call, dict[Any, Any]]]:
        """This thread's unfinished calls, each with the tensors that it was given."""
        return vars(self.thread).setdefault("stack", [])

    def _is_idle(self) -> bool:
        unwatched = not self._stack and not torch.is_grad_enabled()
        return unwatched or getattr(self.thread, "judging", False) or _is_recomputing()

    def _save(self, _: Any, tensor: Any) -> Saved:
        edge, old = edge_of(tensor), self.saved.get(tensor)
        version = 0 if tensor.is_inference() else tensor._version
        if old is None or (old.edge, old.version) != (edge, version):
            with torch._C._DisableTorchDispatch():
                value = (
                    tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone()
                )
            self.saved[tensor] = old = Saved(value, edge, version)
        return old

    def _enter(self, path: str, module: Any, args: Any, kwargs: Any) -> None:
        if self._is_idle():
            return
        given = args, kwargs, attributes(module)
        own = Boundary(path, mapped(self._save, given), torch.autograd._get_sequence_nr())
        state = {name: self._save((), table[key]) for name, _, table, key in places(module)}
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        call = Call(module, own, state, random_state(), autocast, module.training)
        self._stack.append((call, tensors(given)))

    def _leave(self, module: Any, _: Any, result: Any) -> Any:
        if self._is_idle() or not self._stack or self._stack[-1][0].module is not module:
            return None
        (call, given), differentiated = self._stack.pop(), torch.is_grad_enabled()
        own = call.own
        if isinstance(result, torch.Tensor) and _is_own_view(result, own.start):
            # A later in-place step would reroute the graph around the view. This alias shares its
            # memory, but autograd does not take it for a view.
            result = torch.ops.aten._unsafe_view(result, result.shape)
        for saved, tensor in call.pending:
            saved.edge = edge_of(tensor) if is_checkpoint(tensor.grad_fn) else saved.edge
        call.pending.clear()
        own.result, own.stop = mapped(self._save, result), torch.autograd._get_sequence_nr()
        own.random = random_state()
        arguments, results = {id(x): place for place, x in given.items()}, tensors(result)
        own.returned = {p: arguments[id(y)] for p, y in results.items() if id(y) in arguments}
        if self._stack:
            parent = self._stack[-1][0]
            parent.children.append(own)
            if not differentiated:
                parent.pending += zip(tensors(own.result).values(), results.values())
        if self.results[own.path].position is None:
            self.results[own.path].position, self.ended = self.ended, self.ended + 1
        if differentiated:
            self._await(Segment(call))
        return result

    def _await(self, segment: Segment) -> None:
        # A call that made no autograd step is still wrong if its reference makes one.
        if segment.steps or (self.references and any(x.edge for x in segment.inputs)):
            self.open[segment] = None
            self.bar.total = (self.bar.total or 0) + 1
            segment.listen(self._started, self._judge)

    def _started(self) -> None:
        finish = partial(self._finish, torch._C._current_graph_task_id())
        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def _finish(self, task: int) -> None:
        """Judge the calls that a backward pass ran only a part of, before an optimizer steps."""
        for segment in list(self.open):
            if segment.task == task or not segment.steps:
                self._judge(segment)

    def _judge(self, segment: Segment) -> None:
        with self.lock:
            if self.open.pop(segment, True):
                return
            segment.release()
            path, self.thread.judging = segment.call.own.path, True
            result = self.results[path]
            self.bar.set_postfix_str(path)
            try:
                check(segment, self.references or self.modules, self.precision, result)
            except Unchecked as error:
                result.reason = str(error)
            except Exception as error:  # The training step must go on whatever happens here.
                result.reason = f"checking it raised {type(error).__name__}: {first_line(error)}"
            finally:
                self.thread.judging = False
                segment.gradients.clear()
                self.bar.update()


def _is_own_view(tensor: Any, start: int) -> bool:
    """Whether a tensor is a view of one that a step from `start` on has made."""
    step = None if tensor._base is None else tensor._base.grad_fn
    return step is not None and torch.is_grad_enabled() and step._sequence_nr() >= start
