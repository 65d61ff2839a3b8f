"""Judge one call: on the gradients of the real pass, and on a rerun where those say too little."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gradoracle._core.case import Part
from gradoracle._core.op import Untraceable
from gradoracle._core.report import FAILURES, Verdict
from gradoracle._torch.higher_order import uncompiled
from gradoracle._watch import ranks
from gradoracle._watch.backward import Segment
from gradoracle._watch.judge import Defined, Judged, define, judge
from gradoracle._watch.plan import Plan, drawn, fresh, plan_for
from gradoracle._watch.results import ModuleResult, Unchecked

_LARGE_TABLE = 2**20
"""An embedding with this many elements is cut down to the rows that were looked up."""
_ALONE = (
    "it passes when it is run alone, so look for a hook inside it, a checkpoint that does not "
    "repeat, or a custom backward that overwrites what it has saved"
)
_UNSHOWN = (
    "it reads or hands on a tensor in a way that its definition does not show: through a global, "
    "by changing a view in place, or in a reentrant checkpoint of several steps"
)


@torch.enable_grad()
def check(
    segment: Segment, references: Mapping[str, Any] | None, precision: Any, result: ModuleResult
) -> None:
    """Add a call's reports to `result`, or raise `Unchecked`. `references` are modules by path."""
    is_own = not (segment.call.own and references)
    try:
        _CallCheck(segment, plan_for(segment, references), result, precision).run(is_own=is_own)
    except Untraceable as error:
        hint = "pass a plain model as reference=" if is_own else "it must be plain PyTorch"
        hint = hint if segment.call.own else "move it into a module, and pass reference="
        raise Unchecked(f"{error.problem or error}; {hint}") from None


def _gradient(position: int, order: int = 1) -> Part:
    return Part(order, "reverse", "input", position)


def _pull(outputs: list[Any], cotangents: list[Any], inputs: list[Any], **options: Any) -> Any:
    pairs = [(y, v) for y, v in zip(outputs, cotangents) if y is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ys, vs = zip(*pairs)
    with ranks.before_collectives(ranks.refuse):
        gradients = torch.autograd.grad(ys, inputs, vs, allow_unused=True, **options)
    return [g if g is None else g.to_dense() for g in gradients]


class _CallCheck:
    def __init__(self, segment: Segment, plan: Plan, result: ModuleResult, precision: Any) -> None:
        self.segment, self.plan, self.result, self.precision = segment, plan, result, precision
        self.names, values = list(plan.inputs.values()), plan.values.items()
        self.edges: dict[int, Any] = {
            k: x.edge for k, (x, v) in enumerate(values) if x.edge and v.numel()
        }
        """Those of the inputs that have a gradient, by position."""
        # Another definition may depend on an input that the real graph has not reached. So may a
        # custom function, since autograd overlooks a tensor that it gets in a list.
        is_other = plan.definition is not plan.real or bool(segment.custom)
        self.wanted = [k for k, edge in self.edges.items() if segment.entries.get(edge, is_other)]

    def _is_accounted_for(self) -> bool:
        """Whether the plan covers all that went in and out. If not, a rerun may still do so."""
        segment, plan = self.segment, self.plan
        for x, name in plan.inputs.items():
            is_stale = isinstance(x.value, torch.nn.Parameter) and x.value._version != x.version
            if is_stale or list(self.edges.values()).count(x.edge) > 1:
                raise Unchecked(f"{name} was changed in place after the call began")
        # Second-order nodes send gradients to tensors inside an operation.
        stray = segment.exits.keys() - {y.edge for y in plan.outputs}
        unread = segment.entries.keys() - {x.edge for x in plan.inputs}
        if not all(map(segment.exits.get, stray)) or (
            any(map(segment.entries.get, unread)) and not stray
        ):
            raise Unchecked(_UNSHOWN)
        return not stray

    def run(self, *, is_own: bool) -> None:
        segment, is_accounted_for = self.segment, self._is_accounted_for()
        gradients = {k: segment.gradients[self.edges[k]].value for k in self.wanted}
        given = list(segment.cotangents.values())
        sent = [g for g in gradients.values() if g is not None]
        if not all(v.isfinite().all() for v in given):
            raise Unchecked("its cotangent is not finite, so look at the code that follows it")
        is_zero = not any(x.any() for x in (*given, *sent))
        is_empty = is_zero and given and not any(v.numel() for v in given)
        if is_empty or not self.plan.outputs or not self.wanted:
            return  # As for an expert that was sent no token.
        if segment.custom and ranks.count() > 1:
            self._run_alone(order=1)  # This raises if its backward needs the other ranks.
        judged = None
        if is_accounted_for and not is_zero:
            judged = self._looked_up(gradients) or self._real(gradients, is_own=is_own)
        if not judged or judged.report.verdict is Verdict.INCONCLUSIVE:
            # The cotangent is 0, or makes a gradient cancel, and would hide a fault.
            judged = judge(self._define(self.wanted), self.names, *self._run_alone(order=1))
        elif judged.report.verdict is Verdict.WRONG and is_own and not segment.custom:
            alone = judge(self._define(self.wanted), self.names, *self._run_alone(order=1))
            if alone.report.ok:
                judged = judged._replace(report=judged.report._with_notes(_ALONE))
        self._add(judged)
        if judged.report.ok and not all(g.isfinite().all() for g in sent):
            raise Unchecked("its gradient overflows, or is not finite at a singular point")
        if segment.is_differentiable:
            defined = self._define(list(self.edges), order=2)
            self._add(judge(defined, self.names, *self._run_alone(order=2)))

    def _add(self, judged: Judged) -> None:
        call, notes = self.segment.call, [f"the inputs are, in order: {', '.join(self.names)}"]
        if not call.own:
            notes.append(f"this is code outside a module's forward, which begins{call.line}")
        if self.segment.custom:
            notes.append(f"its custom backward passes are {', '.join(sorted(self.segment.custom))}")
        if judged.report.verdict in FAILURES:
            judged = judged._replace(report=judged.report._with_notes(*notes))
        judged.add_to(self.result)

    def _define(self, wrt: list[int], order: int = 1) -> Defined:
        def function(*given: Any) -> list[Any]:
            return self.plan.definition(dict(zip(self.plan.inputs, given)))

        dtypes = [v.dtype for v in self.segment.cotangents.values()]
        options = {"wrt": wrt, "order": order, "precision": self.precision}
        return define(function, self.result.kind, [*self.plan.values.values()], dtypes, **options)

    def _real(self, gradients: dict[int, Any], *, is_own: bool) -> Judged:
        defined, outputs = self._define(self.wanted), self.plan.outputs
        like = list(self.plan.values.values())[self.wanted[0]]
        cotangents, got = [], {}
        for k, (y, kind) in enumerate(zip(outputs, defined.call.definition.outputs)):
            given = self.segment.cotangents.get(y.edge or 0)
            cotangents.append(like.new_zeros(kind.shape) if given is None else given)
            if y.value is not None:
                got[Part(0, "reverse", "value", output=k)] = y.value
        got |= {_gradient(k): gradient for k, gradient in gradients.items()}
        judged = judge(defined, self.names, [cotangents], got)
        if any(not found.order for found in judged.report.findings) and not self._repeats():
            if is_own:
                raise Unchecked("it gives other values when it is run again")
            if defined.is_random:
                raise Unchecked("it may draw other numbers than its reference; turn dropout off")
        return judged

    def _repeats(self) -> bool:
        """Whether the definition gives the very values that the call did."""
        with uncompiled():
            pairs = zip(self.plan.definition(fresh(self.plan.values)[1]), self.plan.outputs)
        return all(y.value is None or torch.equal(x, y.value) for x, y in pairs)

    def _run_alone(self, order: int) -> tuple[list[list[Any]], dict[Part, Any]]:
        """Run the call's own code with drawn cotangents. Return those, and the last gradients."""
        (inputs, given), wrt = fresh(self.plan.values), list(self.edges)
        outputs = self.plan.real(given)
        first = [drawn(y, k) for k, y in enumerate(outputs)]
        for v, y in zip(first, self.plan.outputs):
            v.mul_(y.edge in self.segment.exits).requires_grad_(order > 1)
        pulled = _pull(outputs, first, [inputs[k] for k in self.wanted], create_graph=order > 1)
        if order == 1:
            return [first], dict(zip(map(_gradient, self.wanted), pulled))
        gradients = dict(zip(self.wanted, pulled))
        second = [drawn(inputs[k], -k - 1).mul_(k in gradients) for k in wrt]
        pulled = _pull(list(map(gradients.get, wrt)), second, [*(inputs[k] for k in wrt), *first])
        parts = [_gradient(k, order=2) for k in wrt]
        parts += [Part(2, "reverse", "cotangent", output=k) for k in range(len(first))]
        return [first, second], dict(zip(parts, pulled))

    def _looked_up(self, gradients: dict[int, Any]) -> Judged | None:
        """Pass a large embedding without the rows that were not read, if their gradient is 0."""
        call, gradient = self.segment.call, gradients.get(1)
        functions = [operation.function for operation in call.operations]
        is_own = self.plan.real is self.plan.definition
        if not is_own or functions != [torch.nn.functional.embedding]:
            return None
        (tokens, table), options = self.plan.values.values(), call.operations[0].given[1]
        rows, numbers = tokens.unique(return_inverse=True)
        if table.numel() < _LARGE_TABLE or gradient is None or options["max_norm"] is not None:
            return None
        if gradient.count_nonzero() != gradient[rows].count_nonzero():
            return None
        padding = {row: k for k, row in enumerate(rows.tolist())}.get(options["padding_idx"])
        function = partial(functions[0], **options | {"padding_idx": padding})
        defined = define(function, "Embedding", [numbers, table[rows]], precision=self.precision)
        cotangents = list(self.segment.cotangents.values())
        judged = judge(defined, self.names, [cotangents], {_gradient(1): gradient[rows]})
        return judged if judged.report.ok else None
