"""Turn the segment of a call into a function, its inputs and its results, and have those judged."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gradoracle._core.case import Part
from gradoracle._core.op import Untraceable
from gradoracle._core.report import FAILURES, Verdict
from gradoracle._torch.higher_order import uncompiled
from gradoracle._watch import ranks, replay
from gradoracle._watch.backward import Segment
from gradoracle._watch.calls import Call, Edge, Place, Saved, tensors
from gradoracle._watch.judge import Judged, define, judge
from gradoracle._watch.results import Result, Unchecked

_LARGE_TABLE = 2**20
"""An embedding with this many elements is cut down to the rows that were looked up."""

Function = Callable[[Mapping[Saved, Any]], list[Any]]


class _Plan(NamedTuple):
    """What to compare. Both functions take a value for each input, and give the outputs."""

    definition: Function
    real: Function
    inputs: dict[Saved, str]
    outputs: list[Saved]
    """Each with the value that the call gave, if that is known."""


def _drawn(like: Any, seed: int) -> Any:
    """A cotangent with random signs, and sizes from 0.5 to 0.9."""
    v = (
        0.8 * torch.rand(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        - 0.4
    )
    return (v + 0.5 * v.sign()).to(like)


def _leaves(values: Mapping[Saved, Any]) -> dict[Saved, Any]:
    return {x: value.detach().requires_grad_(bool(x.edge)) for x, value in values.items()}


def _copies(values: Mapping[Saved, Any]) -> dict[Saved, Any]:
    """A forward may change its inputs in place, which a leaf does not allow."""
    return {x: value.clone() for x, value in values.items()}


def _own_tensors(call: Call) -> dict[Edge | None, Saved]:
    results = (y for operation in reversed(call.operations) for y in operation.results.values())
    return {y.edge: y for y in results}


def _plan_operations(segment: Segment, known: Mapping[Edge, Any]) -> _Plan:
    call, own = segment.call, _own_tensors(segment.call)
    wanted = [own[edge] for edge in segment.exits if edge in own]
    wanted.sort(key=lambda y: y.edge or 0)
    read = {x for each in replay.needed(call, wanted) for x in tensors(each.given).values()}
    inputs = {x: name for x, name in (call.names | call.reads).items() if x in read}
    function = partial(replay.repeat, call, wanted)
    return _Plan(
        function, function, inputs, [Saved(known.get(y.edge or 0), y.edge) for y in wanted]
    )


def _plan_forward(segment: Segment, modules: Mapping[str, Any], values: dict[Saved, Any]) -> _Plan:
    """Run the definition once, to see which inputs it reads and which outputs it computes."""
    call, given = segment.call, _copies(_leaves(values))
    with uncompiled(), replay.Reads() as reads:
        found = replay.forward(call, modules, given)
    outputs: dict[Any, tuple[Place, Saved]] = {}
    handed, entries = call.outputs(), {x.edge for x in call.names}
    is_cut = not any(saved.edge for saved in handed.values())
    for place, saved in handed.items():
        if (y := found.get(place)) is None or not (y.is_floating_point() or y.is_complex()):
            continue
        if is_cut and y.requires_grad and not place[0]:
            # No cotangent reaches this result, and any will show the missing gradient.
            saved = Saved(saved.value, (-1, len(outputs)))
            segment.cotangents[saved.edge or 0] = _drawn(y, 0)
        elif y.requires_grad != bool(saved.edge) and saved.edge not in segment.exits:
            raise Unchecked("it and its definition differ in whether a tensor is detached")
        is_passed_on = saved.edge in entries and torch.equal(y, values[saved])
        if saved.edge and not is_passed_on:
            outputs.setdefault(
                saved.edge, (place, Saved(values.get(saved, saved.value), saved.edge))
            )
    places, results = [place for place, _ in outputs.values()], [y for _, y in outputs.values()]
    read = reads.seen.keys() | {id(found[place]) for place in places}
    inputs = {
        x: n for x, n in call.names.items() if id(given[x]) in read or x.edge in segment.entries
    }

    def run(modules: Mapping[str, Any], given: Mapping[Saved, Any]) -> list[Any]:
        found = replay.forward(call, modules, {**values, **given})
        return [found[place] for place in places]

    def real(given: Mapping[Saved, Any]) -> list[Any]:
        if not call.is_complete:
            return run(segment.modules, given)
        own, known = _own_tensors(call), {**values, **given}
        made = iter(replay.repeat(call, [own[y.edge] for y in results if y.edge in own], known))
        return [next(made) if y.edge in own else y.value for y in results]

    return _Plan(partial(run, modules), real, inputs, results)


def _require_no_cut(call: Call, modules: Mapping[str, Any], values: dict[Saved, Any]) -> None:
    """Raise `Untraceable` if something that a module hands on was computed outside PyTorch."""
    inputs = [x for x in call.names if x.edge or values[x].is_floating_point()]

    def function(*given: Any) -> list[Any]:
        found = replay.forward(call, modules, values | dict(zip(inputs, given)))
        return [found[place] for place in call.outputs() if place in found] or [given[0]]

    wrt = [k for k, x in enumerate(inputs) if x.edge]
    define(function, "a module", [values[x] for x in inputs], wrt=wrt)


@torch.enable_grad()
def check(segment: Segment, references: Any, precision: Any, result: Result) -> None:
    """Add a call's reports to `result`, or raise `Unchecked`. `references` are modules by path."""
    call = segment.call
    by_forward = call.own is not None and (references is not None or not call.is_complete)
    look_for_cut = call.own is not None and call.may_be_cut and references is None
    # Every rank gathers the same DTensors, before anything can go wrong on one of them alone.
    saved = [*call.reads]
    if by_forward or look_for_cut:
        saved += [*call.names, *(y for y in call.outputs().values() if not _is_partial(y.value))]
    values = {x: ranks.whole(x.value) for x in saved}
    known = {edge: segment.values.get(edge) for edge in segment.exits}
    known = {e: ranks.whole(y) for e, y in known.items() if y is not None and not _is_partial(y)}
    if segment.problem:
        raise Unchecked(segment.problem)
    if by_forward and call.path not in (references or segment.modules):
        raise Unchecked("the reference has no module at this path")
    if by_forward and not call.has_ended:
        raise Unchecked("it runs a backward pass before it returns, so its forward cannot be rerun")
    try:
        if look_for_cut and call.has_ended and any(x.edge for x in call.names):
            _require_no_cut(call, segment.modules, values)
        if by_forward:
            plan = _plan_forward(segment, references or segment.modules, values)
        else:
            plan = _plan_operations(segment, known)
        _Check(segment, plan, values, result, precision).run(is_own=not (by_forward and references))
    except Untraceable as error:
        hint = "pass a plain model as reference=" if call.own else "check it with gradcheck"
        hint = "the reference must be plain PyTorch" if by_forward and references else hint
        raise Unchecked(f"{error.problem or error}; {hint}") from None
    except ranks.Communicates as error:
        raise Unchecked(str(error)) from None


def _is_partial(tensor: Any) -> bool:
    """A result that is yet to be summed over the ranks may need a mask that only serves once."""
    return ranks.is_distributed(tensor) and any(own.is_partial() for own in tensor.placements)


class _Check:
    """The checks of one segment: on its real gradients, and on a rerun where those say too little."""

    def __init__(
        self,
        segment: Segment,
        plan: _Plan,
        values: dict[Saved, Any],
        result: Result,
        precision: Any,
    ) -> None:
        self.segment, self.plan, self.result, self.precision = segment, plan, result, precision
        self.values = {x: values[x] for x in plan.inputs}
        self.inputs, self.names = list(plan.inputs), list(plan.inputs.values())
        firsts = {x.edge: k for k, x in reversed(list(enumerate(self.inputs)))}
        self.differentiable = sorted(
            k for edge, k in firsts.items() if edge and values[self.inputs[k]].numel()
        )
        is_forward = plan.definition is not plan.real
        self.wanted = [
            k
            for k in self.differentiable
            if segment.entries.get(self.inputs[k].edge or 0, is_forward)
        ]

    def run(self, *, is_own: bool) -> None:
        segment, plan = self.segment, self.plan
        edges = {y.edge for y in plan.outputs}
        stray = [is_second for edge, is_second in segment.exits.items() if edge not in edges]
        unread = segment.entries.keys() - {x.edge for x in self.inputs}
        if not all(stray) or (unread and not stray):
            raise Unchecked(
                "it reads or hands on a tensor in a way that its definition does not show: through "
                "a global, by changing a view in place, or in a reentrant checkpoint of several steps"
            )
        for x, name in plan.inputs.items():
            if isinstance(x.value, torch.nn.Parameter) and x.value._version != x.version:
                raise Unchecked(f"{name} was changed in place after the call began")
        cotangents = [segment.cotangents.get(y.edge or 0) for y in plan.outputs]
        gradients = {k: segment.gradients[self.inputs[k].edge or 0].value for k in self.wanted}
        given = [v for v in cotangents if v is not None]
        sent = [g for g in gradients.values() if g is not None]
        if not all(v.isfinite().all() for v in given):
            raise Unchecked("its cotangent is not finite, so look at the code that follows it")
        is_zero = not any(x.any() for x in (*given, *sent))
        if (
            not plan.outputs
            or not self.wanted
            or (is_zero and given and not any(map(torch.numel, given)))
        ):
            return  # As for an expert that was sent no token.
        if segment.custom and ranks.count() > 1:
            self._run_alone(order=1)  # This raises if its backward needs the other ranks.
        judged = None if is_zero or stray else self._first_order(cotangents, gradients)
        if judged and any(not found.order for found in judged.report.findings):
            self._require_same_values(is_own=is_own)
        if not judged or judged.report.verdict is Verdict.INCONCLUSIVE:
            # The cotangent is 0, or makes a gradient cancel, and would hide a fault.
            judged = self._rerun(order=1)
        self._add(judged)
        if judged.report.ok and not all(g.isfinite().all() for g in sent):
            raise Unchecked("its gradient overflows, or is not finite at a singular point")
        if segment.is_differentiable:
            self._add(self._rerun(order=2))

    def _add(self, judged: Judged) -> None:
        call, notes = self.segment.call, [f"the inputs are, in order: {', '.join(self.names)}"]
        if not call.own:
            notes.append(f"this is code outside a module's forward, which begins{call.line}")
        if self.segment.custom:
            notes.append(f"its custom backward passes are {', '.join(sorted(self.segment.custom))}")
        if judged.report.verdict in FAILURES:
            judged = judged._replace(report=judged.report._with_notes(*notes))
        judged.add_to(self.result)

    def _define(self, wrt: list[int], order: int = 1) -> Any:
        def function(*given: Any) -> list[Any]:
            return self.plan.definition(dict(zip(self.inputs, given)))

        dtypes = [v.dtype for v in self.segment.cotangents.values()]
        options = {"wrt": wrt, "order": order, "precision": self.precision}
        self.defined = define(
            function, self.result.kind, list(self.values.values()), dtypes, **options
        )
        return self.defined

    def _first_order(self, cotangents: list[Any], gradients: dict[int, Any]) -> Judged:
        if (smaller := self._looked_up(cotangents, gradients)) and smaller.report.ok:
            return smaller
        defined, outputs = self._define(self.wanted), self.plan.outputs
        got = {
            Part(0, "reverse", "value", output=k): y.value
            for k, y in enumerate(outputs)
            if y.value is not None
        }
        got |= {Part(1, "reverse", "input", k): g for k, g in gradients.items()}
        like = self.values[self.inputs[self.wanted[0]]]
        types = defined.call.definition.outputs
        shapes = [like.shape if defined.call.case.elementwise else y.shape for y in types]
        filled = [like.new_zeros(shape) if v is None else v for v, shape in zip(cotangents, shapes)]
        return judge(defined, self.names, [filled], got)

    def _require_same_values(self, *, is_own: bool) -> None:
        """A value that fails is the call's fault only if the definition could have repeated it."""
        with uncompiled():
            again = self.plan.definition(_copies(_leaves(self.values)))
        if all(
            y.value is None or torch.equal(x, y.value) for x, y in zip(again, self.plan.outputs)
        ):
            return
        if is_own:
            raise Unchecked("it gives other values when it is run again")
        if self.defined.is_random:
            raise Unchecked("it may draw other random numbers than its reference; turn dropout off")

    def _run_alone(self, order: int) -> tuple[list[list[Any]], dict[Part, Any]]:
        """Run the call's own code with drawn cotangents. Return those, and the last gradients."""
        leaves, wrt = _leaves(self.values), self.differentiable
        outputs, inputs = self.plan.real(_copies(leaves)), list(leaves.values())
        first = [_drawn(y, k) for k, y in enumerate(outputs)]
        for v, y in zip(first, self.plan.outputs):
            v.mul_(y.edge in self.segment.exits).requires_grad_(order > 1)
        found = _pull(outputs, first, [inputs[k] for k in self.wanted], create_graph=order > 1)
        gradients = dict(zip(self.wanted, found))
        if order == 1:
            return [first], {Part(1, "reverse", "input", k): g for k, g in gradients.items()}
        second = [_drawn(inputs[k], -k - 1) * (k in gradients) for k in wrt]
        found = _pull(list(map(gradients.get, wrt)), second, [*(inputs[k] for k in wrt), *first])
        parts = [Part(2, "reverse", "input", k) for k in wrt]
        parts += [Part(2, "reverse", "cotangent", output=k) for k in range(len(first))]
        return [first, second], dict(zip(parts, found))

    def _rerun(self, order: int) -> Judged:
        defined = self._define(self.wanted if order == 1 else self.differentiable, order)
        return judge(defined, self.names, *self._run_alone(order))

    def _looked_up(self, cotangents: list[Any], gradients: dict[int, Any]) -> Judged | None:
        """Judge a large embedding without the rows that were not read, if their gradient is 0."""
        module = self.segment.call.module
        plain = getattr(getattr(module, "forward", None), "__func__", None) is torch.nn.Embedding.forward
        if not plain or module.max_norm is not None or self.names != ["input", "weight"]:
            return None
        (tokens, table), gradient = self.values.values(), gradients.get(1)
        rows, numbers = tokens.unique(return_inverse=True)
        if (
            table.numel() < _LARGE_TABLE
            or gradient is None
            or self.plan.real is not self.plan.definition
        ):
            return None
        if gradient.count_nonzero() != gradient[rows].count_nonzero():
            return None
        padding = next(
            (k for k, row in enumerate(rows.tolist()) if row == module.padding_idx), None
        )
        options = {"padding_idx": padding, "scale_grad_by_freq": module.scale_grad_by_freq}
        function = partial(torch.nn.functional.embedding, **options)
        defined = define(function, "Embedding", [numbers, table[rows]], precision=self.precision)
        return judge(
            defined, self.names, [cotangents], {Part(1, "reverse", "input", 1): gradient[rows]}
        )


def _pull(outputs: list[Any], cotangents: list[Any], inputs: list[Any], **options: Any) -> Any:
    pairs = [(y, v) for y, v in zip(outputs, cotangents) if y is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ys, vs = zip(*pairs)
    with ranks.before_collectives(ranks.refuse):
        found = torch.autograd.grad(ys, inputs, vs, allow_unused=True, **options)
    return [g if g is None else g.to_dense() for g in found]
