"""Work with the other ranks of a process group. Without one, this process is the only rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradoracle._core.report import first_line
from gradoracle._torch.operators import OperatorMode
from gradoracle._watch.results import Unchecked

T = TypeVar("T")
_PATIENCE = timedelta(seconds=20)
"""How long `watch` waits for the other ranks to enter their own block."""


def count() -> int:
    """The number of ranks."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    """This process's rank."""
    return dist.get_rank() if count() > 1 else 0


def is_distributed(tensor: Any) -> bool:
    """Whether a tensor is a DTensor."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "full_tensor")


class _Collectives(OperatorMode):
    def __init__(self, before: Callable[[Any], None]) -> None:
        super().__init__()
        self.before = before

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace and "wait" not in op.name() and "wrap" not in op.name():
            self.before(op)
        return op(*args, **(kwargs or {}))


def before_collectives(before: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """In this block, call `before` with each operator that is about to communicate."""
    return _Collectives(before) if count() > 1 else nullcontext()


def refuse(op: Any) -> None:
    raise Unchecked(f"it communicates with other ranks, in {op.name()}")


class _PeerFailed(RuntimeError):
    """Another rank has raised an exception."""


def _exchange(kind: str, content: Any = None) -> list[tuple[str, Any]]:
    states: list[Any] = [None] * count()
    dist.all_gather_object(states, (kind, content))
    for rank, (state, text) in enumerate(states):
        if state == "failed" and kind != "failed":
            raise _PeerFailed(f"check_step failed on rank {rank}, with {text}")
    return states


def together(work: Callable[[], T]) -> list[T]:
    """Return each rank's result of some work. If it raises on one rank, it raises on all."""
    if count() == 1:
        return [work()]
    try:
        result = work()
    except _PeerFailed:
        raise
    except Exception as error:
        _exchange("failed", f"{type(error).__name__}: {first_line(error)}")
        raise
    while True:
        states = _exchange("done", result)
        if all(state == "done" for state, _ in states):
            return [content for _, content in states]


def check_in(op: Any) -> None:
    """Inside `together`, make sure that no rank has failed before waiting in a collective."""
    if "send" not in op.name() and "recv" not in op.name():
        _exchange("working")


def shared_by(rank: int, tensor: Any) -> Any:
    """One rank's tensor, on the CPU of every rank."""
    box = [tensor.to("cpu", copy=True) if rank == own() else None]
    dist.broadcast_object_list(box, rank)
    return box[0]


@contextmanager
def watching() -> Iterator[None]:
    """Let the other ranks see that this one takes part in the collectives of `watch`."""
    if count() == 1:
        yield
        return
    store, key = dist.distributed_c10d._get_default_store(), f"gradoracle/watching/{own()}"
    _all_watch.cache_clear()
    store.set(key, "yes")
    try:
        yield
    finally:
        with suppress(RuntimeError):  # The rank that holds the store may have finished.
            store.delete_key(key)


@cache
def _all_watch(group: Any, *, have_met: bool) -> bool:
    keys = [f"gradoracle/watching/{rank}" for rank in dist.get_process_group_ranks(group)]
    store = dist.distributed_c10d._get_default_store()
    with suppress(RuntimeError):
        store.wait([] if have_met else keys, _PATIENCE)
    return count() == 1 or bool(store.check(keys))


def require_all_watch(groups: list[Any], *, have_met: bool = False) -> None:
    """Raise `Unchecked` unless the groups' ranks all watch. Ranks that `have_met` are not late."""
    if not all(_all_watch(group, have_met=have_met) for group in groups):
        raise Unchecked("its tensors are spread over ranks of which some are not watching")


def whole(tensor: Any) -> Any:
    """A tensor's value as a plain dense tensor. For a DTensor, every rank must ask."""
    if is_distributed(tensor):
        require_all_watch(tensor.device_mesh.get_all_groups())
        tensor = tensor.detach().full_tensor()
    return local(tensor)


def local(tensor: Any) -> Any:
    """What this rank holds of a tensor, as a plain dense tensor."""
    tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_nested or _is_freed(tensor):
        raise Unchecked(f"gradoracle cannot read the elements of a {type(tensor).__name__}")
    return tensor.detach().to_dense().as_subclass(torch.Tensor)


def _is_freed(tensor: Any) -> bool:
    """FSDP frees a parameter's memory between its uses, and reading it then is a crash."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def copy(tensor: Any) -> Any:
    """A copy of any kind of tensor, made without communicating."""
    if is_distributed(tensor):
        own, layout = copy(tensor._local_tensor), (tensor.device_mesh, tensor.placements)
        return type(tensor).from_local(own, *layout, shape=tensor.shape, stride=tensor.stride())
    return torch.empty_like(tensor) if _is_freed(tensor) else tensor.detach().clone()


def is_copy(copied: Any, tensor: Any) -> bool:
    """Whether a tensor still has the values of its copy, as far as that can be told."""
    with suppress(Unchecked, RuntimeError):
        return torch.equal(local(copied), local(tensor))
    return True
