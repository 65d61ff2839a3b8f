"""A model's modules and tensors under their plain names, whatever has been wrapped around them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradoracle._torch.modules import ModuleState
from gradoracle._torch.randomness import LOCK, random_state, set_random_state
from gradoracle._watch import ranks
from gradoracle._watch.results import ModuleResult

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


def layers(module: Any) -> list[Any]:
    """The wrappers around a module from the outermost, and last the module itself."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"a model must be a torch.nn.Module, not {type(module).__name__}")
    keys = ["module"] if isinstance(module, DataParallel | DistributedDataParallel) else _WRAPPED
    inner = [module._modules[key] for key in keys if key in module._modules]
    return [module, *(layers(inner[0]) if inner else ())]


def unwrapped(module: Any) -> Any:
    return layers(module)[-1]


def modules(model: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each module by its path, with its wrappers. One that has two parents comes twice."""
    yield path, model
    for name, child in unwrapped(model)._modules.items():
        if child is not None:
            yield from modules(child, f"{path}.{name}".lstrip("."))


def places(model: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield (name, table, key) for each parameter, buffer and tensor attribute, `table[key]`."""
    for path, module in modules(model):
        owner = unwrapped(module)
        for table in (owner._parameters, owner._buffers, vars(owner)):
            for key, x in list(table.items()):
                if isinstance(x, torch.Tensor):
                    yield f"{path}.{key}".lstrip("."), table, key


def empty_results(by_path: Iterable[tuple[str, Any]]) -> dict[str, ModuleResult]:
    return {path: ModuleResult(path, type(unwrapped(x)).__name__) for path, x in by_path}


def is_compiled(module: Any) -> bool:
    """Whether this very layer hides the calls of its children."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    return is_script or "_orig_mod" in module._modules or bool(module._compiled_call_impl)


def sharded_parameters(model: Any) -> Iterator[tuple[Any, Any]]:
    """FSDP's own records of each parameter that it has sharded: of its group, and of itself."""
    for module in model.modules():
        if state := hasattr(module, "_get_fsdp_state") and module._get_fsdp_state():
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from ((group, x) for group in groups if group for x in group.fsdp_params)


def shards_of(model: Any) -> dict[int, Any]:
    """The sharded parameter for the id of each gathered copy that FSDP has made."""
    records = (record for _, record in sharded_parameters(model))
    return {id(getattr(x, "_unsharded_param", x)): x.sharded_param for x in records}


@contextmanager
def alone(model: Any) -> Iterator[None]:
    """Let a model run on this rank alone, and afterwards restore it and the random state."""
    with LOCK, ExitStack() as stack:
        stack.callback(set_random_state, random_state())
        stack.callback(ModuleState(model).restore)
        for module in model.modules():
            # FSDP and tensor parallelism gather and split tensors in hooks.
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in list(hooks.items()):
                    if str(getattr(hook, "__module__", "")).startswith("torch.distributed"):
                        del hooks[key]
        stack.enter_context(ranks.before_collectives(ranks.refuse))
        yield
