"""Put a model's parameters and gradients together from its shards and from the other ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradoracle._core import memory
from gradoracle._torch.modules import listed
from gradoracle._watch import models, ranks


class Whole(NamedTuple):
    """The whole model, as one rank sees it. Tied parameters share one tensor."""

    values: dict[str, Any]
    """Every parameter and buffer of the plain model, by name."""
    gradients: dict[str, Any]
    """The `.grad` of each trained parameter that this rank holds, under its first name."""


def _state(model: Any) -> dict[str, Any]:
    """The parameters and buffers."""
    tables = {id(t) for each in model.modules() for t in (each._parameters, each._buffers)}
    return {name: table[key] for name, table, key in models.places(model) if id(table) in tables}


def _own(model: Any, plain: Any) -> dict[str, Any]:
    """What this rank holds, if there is room for all of it twice: as values and as gradients."""
    own, wanted = _state(model), _state(plain)
    if extra := [name for name, x in own.items() if x.requires_grad and name not in wanted]:
        raise ValueError(
            f"parameters are matched by name, and the reference has no {listed(extra)}; it has "
            f"{listed(list(wanted)) or 'none'}"
        )
    # After a forward with no backward, FSDP leaves gathered copies in the parameters' places.
    shards = models.shards_of(model)
    own = {name: shards.get(id(x), x) for name, x in own.items()}
    if ranks.count() > 1:
        size = sum(x.numel() * x.element_size() for x in set(wanted.values()))
        device = next((str(x.device) for x in own.values() if not x.is_cpu), None)
        memory.require(2 * size, device, "gathering the parameters and their gradients")
    return {name: x for name, x in own.items() if name in wanted}


def _full(tensor: Any) -> Any:
    tensor = tensor.detach()
    return ranks.local(tensor.full_tensor() if ranks.is_distributed(tensor) else tensor)


def _joined(gather: Callable[[str, Any], Any], name: str, shard: Any) -> Any:
    with ranks.before_collectives(ranks.check_in):
        whole = gather(name, shard.clone())  # It may well reduce in place.
    if not torch.is_tensor(whole):
        raise TypeError(f"gather must return a tensor, and for {name} it gave {whole!r:.80}")
    return _full(whole)


def _require_shapes(values: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Return the names that this rank has values for. A buffer of another shape does not count."""
    for name, x in list(values.items()):
        if x.shape != wanted[name].shape and isinstance(wanted[name], torch.nn.Parameter):
            raise ValueError(
                f"{name} has the shape {list(x.shape)} in the model, but "
                f"{list(wanted[name].shape)} in the reference; gather= joins shards made by hand"
            )
        if x.shape != wanted[name].shape:
            del values[name]
    return list(values)


@torch.no_grad()
def gathered(model: Any, plain: Any, gather: Callable[[str, Any], Any] | None) -> Whole:
    """Gather a model. Each stage that may raise ends with all ranks knowing whether one did."""
    own: dict[str, Any] = {}
    ranks.together(lambda: own.update(_own(model, plain)))
    firsts = {id(x): name for name, x in reversed(own.items())}
    values = {name: _full(x) for name, x in own.items() if firsts[id(x)] == name}
    gradients = {
        name: _full(torch.zeros_like(x) if x.grad is None else x.grad)
        for name, x in own.items()
        if name in values and x.requires_grad
    }

    def join() -> list[str]:
        for table in values, gradients:
            for name, shard in table.items():
                if gather and isinstance(own[name], torch.nn.Parameter):
                    table[name] = _joined(gather, name, shard)
        values.update({name: values[firsts[id(x)]] for name, x in own.items()})
        return _require_shapes(values, wanted)

    wanted = _state(plain)
    held, missing = ranks.together(join), []
    device = next((x.device for x in values.values()), "cpu")
    for name, x in wanted.items():
        ties = [name, *(other for other, y in wanted.items() if y is x)]
        sources = [next((tie for tie in ties if tie in names), None) for names in held]
        if any(sources):
            value = values.get(sources[ranks.own()] or "")
            if not all(sources):  # It belongs to another stage of a pipeline.
                shared = ranks.shared_by(list(map(bool, sources)).index(True), value)
                value = shared.to(device) if value is None else value
            values[name] = value
        elif isinstance(x, torch.nn.Parameter):
            missing.append(name)
        else:
            values[name] = x
    if missing:
        raise ValueError(f"parameters are matched by name, and the model has no {listed(missing)}")
    return Whole(values, gradients)
