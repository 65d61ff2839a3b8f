"""Reduce a call with modules or pytrees to one on a flat list of arrays, which the rest expects."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from gradoracle._api.arguments import read_whole
from gradoracle._api.inputs import as_list, is_floating_array, is_special_constant
from gradoracle._api.pytrees import Arguments, is_array, stands_for_array
from gradoracle._candidate.frameworks import owner
from gradoracle._catalogue import is_listed, resolve
from gradoracle._core.op import Op
from gradoracle._core.report import Report
from gradoracle._torch import from_torch


@dataclass
class Binding:
    """An operator and a candidate that both take `inputs`, a list of arrays."""

    op: Op
    inputs: list[Any]
    candidate: Any
    wrt: Any
    names: list[str] = field(default_factory=list)
    """What the caller calls each input. Empty if the inputs are as the caller gave them."""
    notes: list[str] = field(default_factory=list)
    """Remarks for a report that does not pass."""
    tracked: list[int] = field(default_factory=list)
    """The inputs that are PyTorch tensors, and require grad as the caller has them."""
    unmatched: list[str] = field(default_factory=list)
    """The candidate's trained parameters that the definition lacks."""

    def labelled(self, report: Report) -> Report:
        """A report in the caller's terms."""
        report = report if report.ok else report._with_notes(*self.notes)
        if not self.names:
            return report
        # The printed call of `compare` cannot repeat a call that had another form.
        advice = report.reproducer and f"# Repeat the same call with seed={report.seed}."
        return replace(report, reproducer=advice)._with_names(self.names)


def is_module(item: Any) -> bool:
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].nn.Module)


def as_op(op: Any) -> Op:
    """The operator that a catalogue name, an `Op`, a jax.numpy function or a module stands for."""
    return from_torch(op) if is_module(op) else resolve(op)


@contextmanager
def bind(
    op: Any, inputs: Any, wrt: Any, candidate: Any = None, lent: Sequence[int] = ()
) -> Iterator[Binding]:
    """Flatten a call. Modules hold other tensors until the context ends.

    So do the inputs that are parameters or are `lent`, which a function may read from outside.
    """
    with _flattened(op, inputs, wrt, candidate) as bound, ExitStack() as stack:
        tensors = {k: x for k, x in enumerate(bound.inputs) if owner(x) == "torch"}
        bound.tracked += [k for k, x in tensors.items() if x.requires_grad]
        if own := {k: x for k, x in tensors.items() if k in lent or _is_more_than_numbers(x)}:
            from gradoracle._torch.as_given import lending

            wrap = stack.enter_context(lending(own))
            if bound.op._specialize:
                bound.op = replace(bound.op, function=wrap(bound.op.function))
            if callable(bound.candidate):
                bound.candidate = wrap(bound.candidate)
        yield bound


def _is_more_than_numbers(tensor: Any) -> bool:
    """Whether a copy would not do: for a parameter, a subclass with methods, or one with hooks."""
    plain, kind = sys.modules["torch"].Tensor, type(tensor)
    if kind.__torch_dispatch__ is not plain.__torch_dispatch__:
        return False  # It has no memory of its own to exchange.
    return kind is not plain or bool(tensor._backward_hooks)


@contextmanager
def _flattened(op: Any, inputs: Any, wrt: Any, candidate: Any) -> Iterator[Binding]:
    operator = as_op(op)
    if not isinstance(arguments := inputs, Arguments):
        arguments = _arguments(operator, as_list(inputs), candidate)
    has_module = operator._module is not None or is_module(candidate)
    if arguments.is_flat and not has_module:
        varied = arguments.varied if wrt is None else wrt
        yield Binding(operator, arguments.arrays, candidate, varied)
        return
    if isinstance(candidate, str | tuple) and not arguments.is_flat:
        raise TypeError("a NumPy pair or another interpreter takes only arrays; use params=")
    with ExitStack() as stack:
        varied = _varied(arguments, wrt)
        installers: tuple[Any, Any] = None, None
        bound = Binding(operator, list(arguments.arrays), candidate, varied, list(arguments.names))
        if has_module:
            from gradoracle._torch.modules import pair

            modules = stack.enter_context(pair(operator._module, candidate))
            bound.tracked = [len(bound.inputs) + k for k in modules.trained]
            bound.wrt, bound.unmatched = varied + bound.tracked, modules.unmatched
            bound.inputs += modules.parameters.values()
            bound.names += [f"parameter {name}" for name in modules.parameters]
            bound.notes += modules.notes
            installers = modules.install_definition, modules.install_candidate

        def flat(function: Any, install: Any = None) -> Callable[..., Any]:
            def call(*arrays: Any, **params: Any) -> Any:
                target = install(arrays[len(arguments.arrays) :]) if install else function
                return arguments.call(target, arrays, params)

            return call

        if operator._module is not None or not arguments.is_flat:
            function = flat(operator.function, installers[0])
            formulas = tuple(map(flat, operator.formulas))
            bound.op = replace(operator, function=function, formulas=formulas)
            bound.op = replace(bound.op, domain=(), elementwise=False, _pure=False)
        if callable(candidate):
            bound.candidate = flat(candidate, installers[1])
        yield bound


def _arguments(op: Op, given: list[Any], candidate: Any) -> Arguments:
    """Decide which entries of `inputs` are arrays, which are pytrees, and which are passed on."""
    if is_listed(op):  # It takes arrays, of which some may be absent, and refuses anything else.
        optional = [k for k, p in enumerate(op._parameters) if p.default is None]
        while not callable(candidate) and len(given) - 1 in optional and given[-1] is None:
            given = given[:-1]
        absent = {k for k, x in enumerate(given) if x is None}
        passes_none = callable(candidate) and absent.issubset(optional)
        return Arguments(given, whole=lambda x: x is not None or not passes_none)
    if op._module is not None:
        return Arguments(given, leaf=_is_input)
    if op._specialize and Arguments(given).arrays:
        # Beside tensors, a PyTorch function takes whole numbers and lists as sizes and axes.
        return Arguments(
            given, {}, _is_input, lambda x: _is_input(x) or isinstance(x, float | complex)
        )
    return Arguments(given, whole=stands_for_array)


def _is_input(item: Any) -> bool:
    return is_array(item) and not is_special_constant(item)


def _varied(arguments: Arguments, wrt: Any) -> list[int]:
    """The arrays to differentiate. A position in `wrt` stands for every floating array in it."""
    if wrt is None and arguments.varied is not None:
        return arguments.varied
    named = zip(arguments.arrays, arguments.names)
    floating = [k for k, (x, name) in enumerate(named) if is_floating_array(x, name)]
    if wrt is None:
        return floating
    listed: Sequence[Any] = list(wrt) if isinstance(wrt, list | tuple | range | set) else [wrt]
    places = [x if isinstance(x, str) else read_whole("wrt", x, 0, None) for x in listed]
    for place in places:
        if not any(arguments.places[k] == place for k in floating):
            raise ValueError(f"wrt names input {place!r}, which holds no floating-point array")
    return [k for place in places for k in floating if arguments.places[k] == place]
