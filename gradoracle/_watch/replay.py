"""Run a recorded call again as a function of tensors, with its children's results filled in."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradoracle._torch.modules import ModuleState, places
from gradoracle._torch.randomness import LOCK, random_state, set_random_state
from gradoracle._watch.calls import Call, Place, Saved, attributes, mapped, tensors
from gradoracle._watch.results import Unchecked


class Reads(TorchFunctionMode):
    """Notes which tensors are computed with, and the 16-bit dtype that results have, if any."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Any] = {}
        self.half: str | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("__get__", "size", "dim"):
            self.seen.update((id(x), x) for x in tree_leaves((args, kwargs)))
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.half = str(result.dtype).removeprefix("torch.")
        return result


def replay(call: Call, modules: Mapping[str, Any], values: Mapping[Saved, Any]) -> dict[Place, Any]:
    """Run the module at a call's path, leave it as it was, and return its `Call.outputs`."""
    outputs: dict[Place, Any] = {}
    waiting = dict(enumerate(call.children, 1))
    module = modules[call.own.path]

    def load(nest: Any) -> Any:
        return mapped(lambda _, saved: values[saved], nest)

    def stand_in(path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        number = next((k for k, found in waiting.items() if found.path == path), None)
        if number is None:  # A fused module may skip a child that its reference calls.
            return forward(*args, **kwargs)
        found, given = waiting.pop(number), tensors((args, kwargs, attributes(modules[path])))
        outputs.update({(number, *place): x for place, x in given.items()})
        set_random_state(found.random)

        def result(place: Place, saved: Saved) -> Any:
            if (source := found.returned.get(place)) not in given:
                return values[saved]
            if tensors(found.given)[source] is not saved:  # The child works in place.
                outputs[number, *source] = given[source].clone()
                given[source].copy_(values[saved])
            return given[source]

        return mapped(result, found.result)

    with LOCK, ExitStack() as stack:
        stack.callback(set_random_state, random_state())
        stack.callback(ModuleState(module).restore)
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The real call gave them.
        for name, _, table, key in list(places(module)):
            if name in call.state:
                table[key] = values[call.state[name]]
            elif isinstance(table[key], torch.nn.Parameter):
                raise Unchecked(f"its reference has the parameter {name}, which it lacks")
        if module.training != call.training:
            module.train(call.training)
        forward = getattr(module, "_orig_mod", module).forward
        for path in {found.path for found in call.children} & modules.keys():
            child = modules[path]
            stack.enter_context(
                patch.dict(vars(child), forward=partial(stand_in, path, child.forward))
            )
        for kind in {"cpu", *call.autocast}:
            dtype = call.autocast.get(kind)
            stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        set_random_state(call.random)
        args, kwargs, _ = load(call.own.given)
        result = forward(*args, **kwargs)
    if waiting:
        raise Unchecked(f"it calls {waiting.popitem()[1].path}, and its definition does not")
    return {(0, *place): y for place, y in tensors(result).items()} | outputs
