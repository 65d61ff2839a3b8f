"""Run a recorded call again, as a function of tensors.

A call is its own definition if its operations are repeated, which runs none of the model's code but
that of its custom functions. A reference, or a call that is not complete, runs a module's forward.
"""

import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradoracle._torch.randomness import LOCK, set_random_state
from gradoracle._watch import models, ranks
from gradoracle._watch.calls import (
    EXPORTS,
    Boundary,
    ModuleCall,
    Operation,
    Place,
    Saved,
    mapped,
    tensors,
    touched,
)
from gradoracle._watch.results import Unchecked


class Reads(TorchFunctionMode):
    """Notes which tensors are computed with, and after how many others each is first."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, tuple[int, Any]] = {}
        self.has_exports = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, count = func(*args, **(kwargs or {})), len(self.seen)
        name = getattr(func, "__name__", "")
        self.has_exports |= name in EXPORTS and args[0].is_floating_point()
        is_question = name in ("__get__", "size", "dim", "numel")
        for x in () if is_question and not torch.is_tensor(result) else tree_leaves((args, kwargs)):
            if isinstance(x, torch.Tensor):
                self.seen.setdefault(id(x), (count, x))
        return result


def needed(call: ModuleCall, wanted: Collection[Saved]) -> list[Operation]:
    """The operations that some of a call's own tensors may depend on."""
    left, kept = set(wanted), list[Operation]()
    for operation in reversed(call.operations):
        if not left.isdisjoint(operation.results.values()) or (kept and operation.writes):
            left.update(tensors(operation.given).values())
            kept.append(operation)
    return kept[::-1]


def repeat(call: ModuleCall, wanted: list[Saved], values: Mapping[Saved, Any]) -> list[Any]:
    """Compute some of a call's own tensors from the values of those that it has read."""
    known, computed, operations = dict(values), {}, needed(call, wanted)
    with LOCK, ranks.before_collectives(ranks.refuse), warnings.catch_warnings(action="ignore"):
        for k, (function, given, settings, results, _) in enumerate(operations):
            args, kwargs = mapped(lambda _, saved: known[saved], given)
            function = getattr(function, "apply", function)
            with settings.restored():
                made = touched(function(*args, **kwargs), args, kwargs)
            for place, saved in results.items():
                known[saved] = computed[saved] = made[place]
                if saved in wanted and any(later.writes for later in operations[k + 1 :]):
                    computed[saved] = made[place].clone()
    return [computed[saved] for saved in wanted]


def _require_same_grad_mode(child: Boundary, module: Any, given: Mapping[Place, Any]) -> None:
    """A child's recorded result would hand its missing gradient on to the definition."""
    had_gradient = child.settings.grad or any(y.edge for y in tensors(child.result).values())
    read = [*given.values(), *(table[key] for _, table, key in models.places(module))]
    if not had_gradient and torch.is_grad_enabled() and any(x.requires_grad for x in read):
        raise Unchecked(f"it calls {child.path} without gradients, and its definition with them")


def forward(
    call: ModuleCall, modules: Mapping[str, Any], values: Mapping[Saved, Any]
) -> dict[Place, Any]:
    """Run the module at a call's path on its children's results. See `ModuleCall.outputs`."""
    assert call.own
    outputs: dict[Place, Any] = {}
    waiting = dict(enumerate(call.children, 1))
    module = models.unwrapped(modules[call.path])

    def stand_in(path: str, /, *args: Any, **kwargs: Any) -> Any:
        number = next((k for k, child in waiting.items() if child.path == path), None)
        if number is None:  # A fused module may skip a child that its reference calls.
            return modules[path]._call_impl(*args, **kwargs)
        child, given = waiting.pop(number), tensors((args, kwargs))
        _require_same_grad_mode(child, modules[path], given)
        outputs.update({(number, *place): x for place, x in given.items()})
        set_random_state(child.settings.random)
        below = dict(models.modules(modules[path]))
        for name, saved in child.stored.items():
            owner, _, key = name.rpartition(".")
            if owner in below:
                vars(models.unwrapped(below[owner]))[key] = values[saved]

        def result(place: Place, saved: Saved) -> Any:
            if (source := child.returned.get(place)) not in given:
                return values[saved]
            if tensors(child.given)[source] is not saved:  # The child works in place.
                outputs[number, *source] = given[source].clone()
                given[source].copy_(values[saved])
            return given[source]

        return mapped(result, child.result)

    with ExitStack() as stack:
        for each in module, *(modules[x.path] for x in call.children if x.path in modules):
            stack.enter_context(models.alone(each))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The real call gave them.
        for name, table, key in list(models.places(module)):
            if name in call.state:
                table[key] = values[call.state[name]]
            elif isinstance(table[key], torch.nn.Parameter):
                raise Unchecked(f"its reference has the parameter {name}, which it lacks")
        if module.training != call.training:
            module.train(call.training)
        for path in {child.path for child in call.children} & modules.keys():
            vars(modules[path])["_compiled_call_impl"] = partial(stand_in, path)
        args, kwargs = mapped(lambda _, saved: values[saved], call.own.given)
        # The call of a compiled module has included the hooks of the plain one.
        outer, run = modules[call.path], module.forward
        if models.is_compiled(call.module):
            run = outer.forward if "_orig_mod" in outer._modules else module
        with call.own.settings.restored():
            result = run(*args, **kwargs)
        stored = {name: table[key] for name, table, key in models.places(module)}
    if waiting:
        raise Unchecked(f"it calls {waiting.popitem()[1].path}, and its definition does not")
    return {(0, *place): y for place, y in tensors((result, stored)).items()} | outputs
