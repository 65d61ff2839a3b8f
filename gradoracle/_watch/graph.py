"""Find a call's own steps in the autograd graph, and read the gradients that pass through them.

A *step* is a node of that graph. The graph gets hooks only. An added step would change the order
in which gradients are summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradoracle._watch.calls import Call, Edge, Saved

_LEAK = (
    "a tensor inside it gets a gradient from elsewhere: it is stored instead of returned, has a "
    "hook, or is changed in place through a view"
)
_FOREIGN = (
    "it uses a tensor that requires grad, and that is neither an argument, a parameter nor the "
    "result of a child; a view that is changed in place counts as one"
)
_CHECKPOINT = (
    "a reentrant checkpoint in it wraps more than one module call; use_reentrant=False avoids that"
)


def is_checkpoint(step: Any) -> bool:
    return step is not None and step.name() == "CheckpointFunctionBackward"


def _will_run(step: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(step))
    except RuntimeError:  # PyTorch refuses to answer for a leaf that `autograd.grad` asks for.
        return True


class Segment:
    """The steps that a call made outside its children, and the gradients on their edges."""

    def __init__(self, call: Call) -> None:
        self.call, self.problem = call, ""
        self.inputs, self.outputs = call.inputs(), call.outputs()
        self.steps: dict[Any, list[Edge | None]] = {}
        """For each step, the edge that each of its gradients goes to."""
        self.touched: dict[Edge, Any] = {}
        """The edges of the inputs that the steps read, each with the step that follows."""
        self.gradients: dict[Edge, Any] = {}
        """The sum of what the steps have sent to each edge."""
        self.cotangents: dict[Edge, Any] = {}
        self.unwanted: set[Edge] = set()
        """The inputs whose gradient this backward pass was not asked for."""
        self.task: int | None = None
        """The backward pass that reached the call."""
        self.handles: list[Any] = []
        self.left = 0
        self._entries = {x.edge for x in self.inputs}
        self._exits = {x.edge for x in self.outputs.values() if self.owns(x)}
        self._walk()

    def owns(self, saved: Saved) -> bool:
        """Whether one of the call's own steps made a tensor."""
        edge = saved.edge
        return isinstance(edge, tuple) and edge not in self._entries and self._is_own(edge[0])

    def _is_own(self, step: Any) -> bool:
        calls = self.call.own, *self.call.children
        inside, *in_child = (c.start <= step._sequence_nr() < c.stop for c in calls)
        return inside and not any(in_child)

    def _edge(self, step: Any, number: int) -> Edge:
        known = (step, number) in self._entries or (step, number) in self._exits
        if step.name() == "ToCopyBackward0" and not known:
            # Autocast casts a parameter once for all calls, so the cast belongs to none of them.
            source = step.next_functions[0][0]
            step = source if source.name().endswith("AccumulateGrad") else step
        return id(step.variable) if step.name().endswith("AccumulateGrad") else (step, number)

    def _walk(self) -> None:
        waiting = [edge[0] for edge in self._exits if isinstance(edge, tuple)]
        while waiting:
            if (step := waiting.pop()) in self.steps:
                continue
            if is_checkpoint(step):
                self.problem = _CHECKPOINT
            self.steps[step] = []
            for following, number in step.next_functions:
                edge = None if following is None else self._edge(following, number)
                self.steps[step].append(edge)
                if edge is None:
                    continue
                if edge in self._entries:
                    self.touched[edge] = following
                elif isinstance(edge, tuple) and self._is_own(following):
                    waiting.append(following)
                else:
                    self.problem = self.problem or _FOREIGN

    def listen(self, started: Callable[[], None], ended: Callable[["Segment"], None]) -> None:
        """Hook the steps. `started` is called before the first runs, and `ended` after the last."""
        self.left = len(self.steps)
        for step in self.steps:
            self.handles.append(step.register_prehook(partial(self._before, step, started)))
            self.handles.append(step.register_hook(partial(self._after, step, ended)))

    def release(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def _before(self, step: Any, started: Callable[[], None], totals: tuple[Any, ...]) -> None:
        if self.task is None:
            self.task = torch._C._current_graph_task_id()
            self.unwanted = {edge for edge, to in self.touched.items() if not _will_run(to)}
            started()
        for number, total in enumerate(totals):
            edge, inner = (step, number), self.gradients.pop((step, number), None)
            if total is None or self.problem:
                continue
            total = total.detach().to_dense()
            if edge in self._exits:
                # This is a copy, since the step may overwrite what it receives.
                self.cotangents[edge] = total.clone() if inner is None else total - inner
            elif inner is None:
                self.problem = _LEAK if total.any() else ""
            elif not (torch.equal(total, inner) or total.isnan().any()):
                self.problem = _LEAK

    def _after(
        self, step: Any, ended: Callable[["Segment"], None], sent: tuple[Any, ...], _: Any
    ) -> None:
        self.left -= 1
        for edge, gradient in zip(self.steps[step], sent):
            if edge is None or gradient is None or self.problem:
                continue
            gradient = gradient.detach().to_dense()
            if edge in self.gradients:
                self.gradients[edge] = self.gradients[edge] + gradient
            else:  # After the last step the call is judged at once, so no copy is needed.
                self.gradients[edge] = gradient.clone() if self.left else gradient
        if not self.left:
            ended(self)
