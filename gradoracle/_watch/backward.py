"""Follow one backward pass, and account for each of its nodes and for each edge between.

The graph gets hooks only. An added node would change the order in which gradients are summed.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any

import torch

from gradoracle._core.report import Cause
from gradoracle._watch import calls, ranks
from gradoracle._watch.calls import Edge, Link, ModuleCall
from gradoracle._watch.results import OUTSIDE, Unchecked
from gradoracle._watch.sums import Sum, converted

if TYPE_CHECKING:
    from gradoracle._watch.watcher import Watcher

_OVERWRITES = "its backward overwrites its cotangent, which another path still needs"
_RERUN_TERMS = 64
"""A checkpoint's second run may differ from its first as much as a sum this long, reordered."""


@dataclass(eq=False)
class Segment:
    """The part of a pass that runs through one call's nodes."""

    call: ModuleCall
    modules: dict[str, Any]
    """The watched modules by their paths."""
    values: dict[Edge, Any] = field(default_factory=dict)
    """The tensor that each edge of the pass belongs to, if a copy was kept."""
    is_differentiable: bool = False
    """Whether the pass has `create_graph=True`."""
    exits: dict[Edge, bool] = field(default_factory=dict)
    """The edges by which gradients come in, each with whether only second-order nodes send any."""
    entries: dict[Edge, bool] = field(default_factory=dict)
    """The edges by which they leave, each with whether the pass was asked for it."""
    cotangents: dict[Edge, Any] = field(default_factory=dict)
    gradients: dict[Edge, Sum] = field(default_factory=lambda: defaultdict(Sum))
    custom: set[str] = field(default_factory=set)
    """The names of its custom nodes."""
    problem: str = ""
    left: int = 0
    """How many of its nodes have yet to run."""


def _root(root: Any) -> tuple[Any, int]:
    edge = torch.autograd.graph.get_gradient_edge(root) if torch.is_tensor(root) else root
    return edge[0], edge[1]


def _grad_versions(node: Any) -> list[Any]:
    leaves = [each.variable for each, _ in node.next_functions if each and calls.is_leaf(each)]
    return [None if x.grad is None else (id(x.grad), x.grad._version) for x in leaves]


class BackwardPass:
    """The hooks on one graph, and the gradients that are on their way through it."""

    def __init__(self, watcher: "Watcher", roots: Sequence[Any], *options: Any) -> None:
        cotangents, self.is_retained, self.is_differentiable, self.asked, *_ = options
        self.watcher, self.hooks = watcher, ExitStack()
        self.roots = [x.detach() for x in roots if torch.is_tensor(x)]
        self.following: dict[Any, list[tuple[Any, Edge | None]]] = {}
        """For each node, the node and the edge that each of its gradients goes to."""
        heads = [(node, calls.edge_to(node, k)) for node, k in map(_root, roots)]
        waiting = [node for node, _ in heads]
        while waiting:
            if (node := waiting.pop()) not in self.following:
                pairs = node.next_functions
                self.following[node] = [(n, n and calls.edge_to(n, k)) for n, k in pairs]
                waiting += [n for n, _ in pairs if n is not None]
        self.leaves = {id(n.variable): n.variable for n in self.following if calls.is_leaf(n)}
        self.targets = [calls.edge_to(*_root(x)) for x in self.asked]
        self.running = self._running()
        unseen = Link(OUTSIDE, calls.UNSEEN)
        watcher.claim(unseen, cotangents, 0, self.following)
        self.owners = {n: self._owner(n, unseen) for n in self.following if not calls.is_leaf(n)}

        self.outer: dict[Edge, Sum] = defaultdict(Sum)
        self.inner: dict[Edge, Sum] = defaultdict(Sum)
        """What other owners have sent to each edge, and what the edge's own has."""
        self.crossing = {edge for _, edge in heads}
        self.memory: dict[Edge, set[int]] = defaultdict(set)
        """The addresses of the tensors that are waiting at each edge."""
        self.lent: dict[Edge, str] = {}
        """The path of the last custom node that has received one of those tensors too."""
        self.nested: list[BackwardPass] = []
        self.versions: dict[Any, Any] = {}
        self.cotangents = list(map(Sum.of, cotangents))
        for (_, edge), given, term in zip(heads, cotangents, self.cotangents):
            self._send(edge, given, term)
        self.segments: dict[ModuleCall | Link | None, Segment] = {}
        self._find_segments(heads, {e: x for (_, e), x in zip(heads, roots) if torch.is_tensor(x)})
        for node in self.running & self.owners.keys():
            self.hooks.enter_context(node.register_prehook(partial(self._before, node)))
            self.hooks.enter_context(node.register_hook(partial(self._after, node)))

    def _running(self) -> set[Any]:
        """The nodes that lead to what the pass was asked for."""
        if not self.targets:
            return set(self.following)
        running, targets = set(), set(self.targets)
        needs = {node: [n for n, _ in pairs if n] for node, pairs in self.following.items()}
        for node in TopologicalSorter(needs).static_order():
            if any(n in running or edge in targets for n, edge in self.following[node]):
                running.add(node)
        return running

    def _owner(self, node: Any, unseen: Link) -> ModuleCall | Link:
        if owner := self.watcher.owner(node):
            return owner
        leaf = calls.cast_leaf(node)
        return unseen if leaf is None else Link(self.watcher.path_of(leaf), calls.CONVERSION)

    def _entry(self, node: Any, edge: Edge) -> Edge:
        """The edge of the tensor that a call has read. It does not see autocast's copy."""
        leaf = None if self.watcher.owner(node) else calls.cast_leaf(node)
        return edge if leaf is None else id(leaf)

    def _is_wanted(self, node: Any, edge: Edge | None) -> bool:
        return node in self.running or edge in self.targets

    def _find_segments(self, heads: list[tuple[Any, Edge]], values: dict[Edge, Any]) -> None:
        for node, owner in self.owners.items():
            if isinstance(owner, ModuleCall) and node in self.running:
                if owner not in self.segments:
                    segment = Segment(owner, self.watcher.modules, values, self.is_differentiable)
                    self.segments[owner] = segment
                    saved = *owner.reads, *owner.names, *owner.outputs().values()
                    values.update({x.edge: x.value for x in saved if x.edge})
                self.segments[owner].left += 1
        crossings: list[Any] = [(None, *head) for head in heads]
        crossings += [(o, *pair) for n, o in self.owners.items() for pair in self.following[n]]
        for owner, following, edge in crossings:
            other, is_wanted = self.owners.get(following), self._is_wanted(following, edge)
            if edge is None or (owner and other is owner and edge not in self.targets):
                continue
            self.crossing.add(edge)
            if owner in self.segments:
                self.segments[owner].entries[self._entry(following, edge)] = is_wanted
            if other in self.segments and other is not owner and following in self.running:
                exits = self.segments[other].exits
                is_second = isinstance(owner, Link) and owner.kind == calls.SECOND_ORDER
                exits[edge] = exits.get(edge, True) and is_second

    def _send(self, edge: Edge, gradient: Any, term: Sum) -> None:
        self.outer[edge] = self.outer[edge].plus(term)
        if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
            self.memory[edge].add(gradient.untyped_storage().data_ptr())

    def _arrived(self, edge: Edge, got: Any, path: str) -> Any:
        """Compare what is found at an edge with what was sent. Return what came from outside."""
        outer, inner = self.outer.pop(edge, Sum()), self.inner.pop(edge, Sum())
        self.memory.pop(edge, None)
        expected, got = outer.plus(inner), None if got is None else ranks.whole(got)
        if expected.matches(got):
            return outer.value
        if edge in self.lent:
            self.watcher.blame(self.lent[edge], "its cotangent", Cause.IN_PLACE, _OVERWRITES)
        else:
            self.watcher.blame_hook(path, "a tensor that it computes", expected, got)
        return got if got is None else got.clone() if inner.value is None else got - inner.value

    def _before(self, node: Any, received: tuple[Any, ...]) -> None:
        owner, watcher = self.owners[node], self.watcher
        with watcher.lock, watcher.aside(owner.path):
            segment = self.segments.get(owner)
            if segment:  # This stands if anything below fails.
                problem, segment.problem = segment.problem, "its cotangent could not be read"
            self.claim_second_order(owner, received)
            for k, got in enumerate(received):
                if (edge := calls.edge_to(node, k)) in self.crossing:
                    cotangent = self._arrived(edge, got, owner.path)
                    if segment and cotangent is not None:
                        segment.cotangents[edge] = cotangent
            if calls.is_custom(node):
                plain = [x for x in received if type(x) is torch.Tensor and not x.is_sparse]
                addresses = {x.untyped_storage().data_ptr() for x in plain}
                self.lent |= {e: owner.path for e, own in self.memory.items() if own & addresses}
                self.versions[node] = _grad_versions(node)
            if segment:
                segment.problem = problem
        if isinstance(owner, Link) and owner.kind == calls.CHECKPOINT:
            watcher.stack.append(ModuleCall(owner.path))

    def _after(self, node: Any, sent: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        owner, watcher = self.owners[node], self.watcher
        if isinstance(owner, Link) and owner.kind == calls.CHECKPOINT:
            watcher.stack.pop()
        with watcher.lock, watcher.aside(owner.path):
            self.claim_second_order(owner, sent)
            if segment := self.segments.get(owner):
                segment.left -= 1
                problem, segment.problem = segment.problem, "its gradient could not be read"
                if calls.is_custom(node):
                    segment.custom.add(node.name())
                    if self.versions.pop(node) != _grad_versions(node):
                        problem = f"{node.name()} writes to a .grad, which check_step can judge"
            for (following, edge), gradient in zip(self.following[node], sent):
                if edge in self.crossing and self._is_wanted(following, edge):
                    assert edge
                    term, is_inner = Sum.of(gradient), self.owners.get(following) is owner
                    if is_inner:
                        self.inner[edge] = self.inner[edge].plus(term)
                        continue
                    self._send(edge, gradient, term)
                    if segment:
                        entry = self._entry(following, edge)
                        segment.gradients[entry] = segment.gradients[entry].plus(term)
            if segment:
                segment.problem = problem
            elif isinstance(owner, Link):
                self._check_link(owner, node, sent, received)
        if segment and not segment.left:
            watcher.judge(self.segments.pop(owner))

    def claim_second_order(self, owner: ModuleCall | Link, gradients: Sequence[Any]) -> None:
        """The nodes that a pass makes are judged when the call is run again to the second order."""
        if self.is_differentiable:
            self.watcher.claim(Link(owner.path, calls.SECOND_ORDER), gradients, 0, self.following)

    def _check_link(self, link: Link, node: Any, sent: Sequence[Any], received: Any) -> None:
        if link.kind == calls.UNSEEN:
            raise Unchecked(self.watcher.why_unseen(node))
        if link.kind == calls.SECOND_ORDER and self.is_differentiable:
            raise Unchecked("it is differentiated a third time")
        if link.kind == calls.CHECKPOINT:
            self._check_checkpoint(link, sent, received)
        for (following, edge), x, y in zip(self.following[node], sent, received):
            if link.kind == calls.CONVERSION and self._is_wanted(following, edge):
                expected, got = converted(y, x, link.placements)
                if not expected.matches(got):
                    self.watcher.blame_hook(link.path, "an argument or a result", expected, got)

    def _check_checkpoint(self, link: Link, sent: Sequence[Any], received: Any) -> None:
        """The pass inside it must start from its results and its cotangents, and give it back."""
        nested, self.nested = self.nested, []
        first = [Sum.of(x.value)._replace(terms=_RERUN_TERMS) for x in link.results]
        roots = [ranks.whole(x) for each in nested for x in each.roots]
        if not nested or not all(any(y.matches(x) for y in first) for x in roots):
            raise Unchecked("a checkpoint in it computes other values the second time")
        starts = [v for each in nested for v in each.cotangents]
        ends = [each.outer[key] for each in nested for key in each.leaves if key in each.outer]
        for sums, gradients in (starts, received), (ends, sent):
            given = [ranks.whole(x) for x in gradients if x is not None]
            if not all(any(map(total.matches, [None, *given])) for total in sums):
                raise Unchecked("a checkpoint in it does not hand its gradients on as they are")

    def finish(self, captured: Sequence[Any] | None) -> None:
        """Judge what is left, and compare what `autograd.grad` returns with what was sent."""
        for segment in self.segments.values():
            self.watcher.judge(segment)
        for edge, x, got in zip(self.targets, self.asked, captured or ()):
            path = self.watcher.path_of(x)
            with self.watcher.aside(path):
                self.claim_second_order(Link(path, calls.SECOND_ORDER), [got])
                if edge in self.outer or edge in self.inner:
                    self._arrived(edge, got, path)
        for node in () if self.is_retained else self.running & self.owners.keys():
            node.metadata.pop(self.watcher.key, None)  # This frees the calls' copies.
