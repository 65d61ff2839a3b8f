"""Run modules on other parameter values, from the same state every time, and then restore them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from gradoracle._torch.definition import in_order
from gradoracle._torch.randomness import LOCK
from gradoracle._torch.storages import axis_order
from gradoracle.adapters._training import leaves

Install = Callable[[Sequence[Any]], Callable[..., Any]]
"""Takes a tensor for each parameter, and returns the module's forward on them."""


def plain_name(path: str) -> str:
    """A path without what `torch.compile` and the checkpoint wrapper add to it."""
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)(\.|$)", "", path).rstrip(".")


def places(module: Any) -> Iterator[tuple[str, Any, Any, str]]:
    """Yield (name, owner, table, key) for each tensor in or below a module. It is `table[key]`."""
    for path, owner in module.named_modules(remove_duplicate=False):
        for table in (owner._parameters, owner._buffers, vars(owner)):
            for key, x in table.items():
                if isinstance(x, torch.Tensor):
                    yield plain_name(f"{path}.{key}".lstrip(".")), owner, table, key


def with_hooks(x: Any, hooks: Any) -> Any:
    """A stand-in for a parameter, whose gradient passes through the parameter's own hooks."""
    if x.requires_grad and hooks:
        x = x.view_as(x)
        for hook in hooks.values():
            x.register_hook(hook)
    return x


def before_backward(result: Any, hook: Callable[[Any], None]) -> Any:
    """Hook a result. A checkpointed block runs again in its backward, perhaps after other calls."""
    for y in leaves(result):
        if getattr(y, "grad_fn", None) is not None:
            y.register_hook(hook)
    return result


class ModuleState:
    """A module's attributes, and those of its submodules, as they were at the start.

    The module itself is changed and later restored. A copy would not do, since a hook, a patched
    method or a closure may refer to the original.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.parameters: dict[str, Any] = {}
        self.buffers: dict[str, Any] = {}
        """Those that `state_dict` holds."""
        self._places: list[tuple[str, Any, str, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        for owner in module.modules():
            mutable = [x for x in vars(owner).values() if isinstance(x, dict | list | set)]
            self._containers += [(x, x.copy()) for x in (vars(owner), *mutable)]
        for name, owner, table, key in places(module):
            self._places.append((name, table, key, table[key]))
            transient = vars(owner).get("_non_persistent_buffers_set", ())
            if table is owner._parameters:
                self.parameters[name] = table[key]
            if table is owner._buffers and key not in transient:
                self.buffers[name] = table[key]

    def restore(self) -> None:
        for container, before in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for _, table, key, x in self._places:
            table[key] = x

    def forward(self, parameters: Mapping[str, Any], buffers: Mapping[str, Any]) -> Any:
        """Reset the module and give it these tensors. It gets copies of its own for the rest."""
        self.restore()
        made: dict[int, Any] = {}
        for name, _, _, x in self._places:
            if name in parameters:
                # A module may rely on the layout of its own parameters.
                given = in_order(parameters[name], axis_order(x)).to(x.dtype)
                made.setdefault(id(x), with_hooks(given, x._backward_hooks))
            elif not x.requires_grad and id(x) not in made:
                made[id(x)] = buffers.get(name, x).to(x.device, x.dtype, copy=True)
        for _, table, key, x in self._places:
            table[key] = made.get(id(x), x)

        def reinstall(_gradient: Any) -> None:
            for name, table, key, x in self._places:
                if name in parameters:
                    table[key] = made[id(x)]

        return lambda *args, **kwargs: before_backward(self.module(*args, **kwargs), reinstall)


class Pair(NamedTuple):
    """A definition and a candidate, of which one or both are modules."""

    parameters: dict[str, Any]
    """The parameters that both get as further inputs. Tied ones appear once."""
    trained: list[int]
    """The positions of those whose gradients are checked."""
    unmatched: list[str]
    """The candidate's trained parameters that the definition lacks."""
    notes: list[str]
    install_definition: Install | None
    install_candidate: Install | None


def listed(names: Sequence[str | None]) -> str:
    """The first few of some names."""
    shown = ", ".join(map(str, names[:5]))
    return f"{shown} and {len(names) - 5} more" if len(names) > 5 else shown


@contextmanager
def pair(definition: Any, candidate: Any) -> Iterator[Pair]:
    """Match two modules' parameters by name. Without a candidate, the definition is both."""
    with LOCK, ExitStack() as stack:
        modules = definition, definition if candidate is None else candidate
        ours, theirs = states = [
            ModuleState(x) if isinstance(x, torch.nn.Module) else None for x in modules
        ]
        for state in filter(None, states):
            stack.callback(state.restore)
        if ours and theirs:
            yield _matched(ours, theirs)
            return
        (only,) = filter(None, states)
        names = [name for name, x in only.parameters.items() if x.requires_grad and theirs]
        fixed = {name: x.detach() for name, x in only.parameters.items()}

        def install(_: Sequence[Any]) -> Any:
            return only.forward({name: x.clone() for name, x in fixed.items()}, {})

        installers = (install if state else None for state in states)
        yield Pair({}, [], names, [], *installers)


def _matched(ours: ModuleState, theirs: ModuleState) -> Pair:
    if missing := [name for name in ours.parameters if name not in theirs.parameters]:
        raise ValueError(
            f"parameters are matched by name, and the candidate has no {listed(missing)}; it has "
            f"{listed(list(theirs.parameters)) or 'none'}"
        )
    first: dict[int, str] = {}
    source = {name: first.setdefault(id(x), name) for name, x in ours.parameters.items()}
    tied: dict[int, str] = {}
    for name, x in ours.parameters.items():
        twin = theirs.parameters[name]
        if twin.shape != x.shape:
            raise ValueError(
                f"the parameter {name} has the shape {list(x.shape)} in the definition, but "
                f"{list(twin.shape)} in the candidate"
            )
        if source[other := tied.setdefault(id(twin), name)] != source[name]:
            raise ValueError(f"the candidate ties {name} to {other}, but the definition does not")
    names = list(first.values())
    values = {name: ours.parameters[name].detach().to(theirs.parameters[name]) for name in names}
    extra = [name for name, x in theirs.parameters.items() if id(x) not in tied]
    unmatched, notes = [name for name in extra if theirs.parameters[name].requires_grad], []
    if ours.module.training != theirs.module.training:
        notes.append("one module is in training mode, and the other in evaluation mode")
    shapes = {name: x.shape for name, x in theirs.buffers.items()}
    buffers = {name: x for name, x in ours.buffers.items() if shapes.get(name) == x.shape}

    def installer(state: ModuleState) -> Install:
        def install(tensors: Sequence[Any]) -> Any:
            given = dict(zip(names, tensors, strict=True))
            own = {
                name: x.detach().clone() for name, x in state.parameters.items() if name in extra
            }
            return state.forward({n: given[s] for n, s in source.items()} | own, buffers)

        return install

    trained = [k for k, name in enumerate(names) if theirs.parameters[name].requires_grad]
    return Pair(values, trained, unmatched, notes, installer(ours), installer(theirs))
