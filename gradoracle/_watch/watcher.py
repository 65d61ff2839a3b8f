"""`Watcher`: the state of one `watch` block. It joins the forward calls to the backward passes."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from tqdm import tqdm

from gradoracle._core.case import Part
from gradoracle._core.report import Cause, Finding, Report, Verdict
from gradoracle._watch import calls, models, ranks
from gradoracle._watch.backward import BackwardPass, Segment
from gradoracle._watch.calls import Link, ModuleCall
from gradoracle._watch.check import check
from gradoracle._watch.forward import ForwardRecorder
from gradoracle._watch.intercept import unobserved
from gradoracle._watch.results import OUTSIDE
from gradoracle._watch.sums import Sum


def _is_below(path: str, parents: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{parent}.".lstrip(".")) for parent in parents)


def _by_path(model: Any) -> dict[str, Any]:
    """Each module once. One that is compiled counts as a whole."""
    firsts: dict[int, tuple[str, Any]] = {}
    closed: list[str] = []
    for path, module in models.modules(model):
        if not _is_below(path, closed):
            firsts.setdefault(id(module), (path, module))
            if any(map(models.is_compiled, models.layers(module))):
                closed.append(path)
    return dict(firsts.values())


def _chosen(modules: dict[str, Any], only: Sequence[Any]) -> dict[str, Any]:
    """The modules that match a pattern or a type, and all those below them."""
    parents: list[str] = []
    for wanted in only:
        if isinstance(wanted, str):
            paths = [path for path in modules if fnmatchcase(path, wanted)]
        else:
            paths = [p for p, x in modules.items() if isinstance(models.unwrapped(x), wanted)]
        if not paths:
            raise ValueError(f"only={wanted!r} matches no module of the model")
        parents += paths
    return {path: x for path, x in modules.items() if _is_below(path, parents)}


class Watcher(ForwardRecorder):
    """Everything that is watched, and the results so far."""

    def __init__(self, model: Any, reference: Any, only: Sequence[Any], precision: Any) -> None:
        super().__init__(model, _chosen(_by_path(model), only))
        self.references = None if reference is None else dict(models.modules(reference))
        self.model, self.precision, self.lock = model, precision, threading.RLock()
        self.passes: list[BackwardPass] = []
        self.waiting: list[ModuleCall] = []
        """Calls that a pass may not reach, though their definitions would have it do so."""
        self.positions = itertools.count()
        shards = models.shards_of(model)
        for name, table, key in models.places(model):
            if isinstance(x := table[key], torch.nn.Parameter):
                self.parameters.setdefault(shards.get(id(x), x), name)

    @contextmanager
    def watching(self, progress: bool | None) -> Iterator[None]:
        hidden = None if progress is None else not progress
        self.bar = tqdm(total=0, unit="call", leave=False, disable=hidden, desc="gradoracle")
        try:
            with self.bar, ranks.watching(), self.installed():
                yield
        finally:
            for key, (_, record) in self.grads.sharded.items():
                if self.grads.sent.get(key, Sum()).terms:
                    reason = "FSDP had not yet reduced its gradient when the block ended"
                    self.leave_unchecked(self.path_of(record.sharded_param), reason)
            for call in self.calls:  # A graph that lives on must not keep our copies.
                vars(call).update(vars(ModuleCall(call.path)))
            self.saved.clear()
            self.results[OUTSIDE].position = next(self.positions)

    def ended(self, call: ModuleCall) -> None:
        if self.results[call.path].position is None:
            self.results[call.path].position = next(self.positions)
        if (self.references or call.may_be_cut) and any(x.edge for x in call.names):
            entries = {None, *(x.edge for x in call.names)}
            if call.may_be_cut or all(y.edge in entries for y in call.outputs().values()):
                self.waiting.append(call)

    def path_of(self, tensor: Any) -> str:
        """The module that a parameter or a computed tensor belongs to."""
        if not torch.is_tensor(tensor):
            return OUTSIDE
        if owner := self.owner(tensor.grad_fn):
            return owner.path
        path = self.parameters.get(tensor, f"{OUTSIDE}.").rpartition(".")[0]
        while path and path not in self.results:
            path = path.rpartition(".")[0]
        return path if path in self.results else OUTSIDE

    def why_unseen(self, node: Any) -> str:
        if not self.is_whole:
            return "only= leaves out the rest of the backward pass"
        return (
            f"the pass ran {node.name()}, which was made before the block, in another thread, or "
            "outside a module by compiled code, an extension or torch.func"
        )

    def blame(self, path: str, name: str, cause: Cause, detail: str, factor: Any = None) -> None:
        """Report a gradient that has changed between two nodes."""
        part: Any = Part(1, "reverse", "input", 0)._asdict() | {"verdict": Verdict.WRONG}
        finding = Finding(**part, name=name, cause=cause, detail=detail, factor=factor)
        report = Report(verdict=finding.verdict, op=self.results[path].kind, framework="torch")
        self.results[path].add(replace(report, findings=(finding,)))

    def blame_hook(self, path: str, name: str, expected: Sum, got: Any) -> None:
        detail, ratio = "a hook changes the gradient", expected.factor_of(got)
        if ranks.count() > 1:  # It may be a reduction.
            self.leave_unchecked(path, f"a hook or a reduction changes the gradient for {name}")
        elif ratio:
            self.blame(path, name, Cause.SCALE, f"{detail} by a factor of {ratio:.4g}", ratio)
        else:
            self.blame(path, name, Cause.MISSING if got is None else Cause.UNKNOWN, detail)

    def judge(self, segment: Segment) -> None:
        call = segment.call
        with self.lock, self.aside(call.path), torch._C._EnableTorchFunction(), unobserved():
            self.waiting = [other for other in self.waiting if other is not call]
            self.bar.set_postfix_str(call.path)
            self.bar.update()
            check(segment, self.references, self.precision, self.results[call.path])

    def backward(self, roots: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if (caller := self.stack[-1]) is None:
            return run()  # The custom node or function that starts this pass is judged as a whole.
        followed, accumulates = None, kwargs.get("accumulate_grad")
        with self.aside(caller.path):
            followed = BackwardPass(self, roots, *args)
            self.bar.total += len(followed.segments)
            holders = self._holders(followed)
            if self.passes:  # A checkpoint's own leaves stand for its arguments.
                self.passes[-1].nested.append(followed)
                holders = [x for x in holders if isinstance(x, torch.nn.Parameter)]
            for x in [*self.parameters, *holders] if accumulates else ():
                if x.requires_grad:
                    self.grads.open(x)
        with ExitStack() as stack:
            if not self.passes:
                stack.callback(self.grads.accounts.clear)
            with self.inside(None), ExitStack() as running:
                if followed:
                    running.enter_context(followed.hooks)
                    self.passes.append(followed)
                    running.callback(self.passes.pop)
                result = run()
            if followed:
                with self.aside(caller.path):
                    followed.finish(result)
                    self._settle(followed)
        if not caller.own:
            self.stack[-1] = ModuleCall(caller.path)
        return result

    def _holders(self, followed: BackwardPass) -> list[Any]:
        """For each leaf of a pass, the tensor whose `.grad` gets its gradient in the end."""
        shards = models.shards_of(self.model) if self.grads.sharded else {}
        return [shards.get(key, leaf) for key, leaf in followed.leaves.items()]

    def _settle(self, followed: BackwardPass) -> None:
        for key, holder in zip(followed.leaves, self._holders(followed)):
            if id(holder) in self.grads.accounts and key in followed.outer:
                self.grads.add(holder, followed.outer.pop(key))
        if self.passes:
            return
        while self.waiting:
            self.bar.total += 1
            self.judge(Segment(self.waiting[0], self.modules))
        synchronized = self.grads.synchronized()
        for account in self.grads.accounts.values():
            x, sent = account.holder, self.grads.sent.get(id(account.holder), Sum())
            path, name = self.path_of(x), self.parameters.get(x, "a leaf")
            with self.aside(path):
                followed.claim_second_order(Link(path, calls.SECOND_ORDER), [x.grad])
                if self.grads.is_settled(account, synchronized):
                    continue
                if x._backward_hooks or x._post_accumulate_grad_hooks:
                    got, name = Sum.of(x.grad).value, name.removeprefix(f"{path}.")
                    self.blame_hook(path, name, account.before.plus(sent), got)
                else:
                    self.leave_unchecked(path, f"the .grad of {name} is not what the pass sent it")
