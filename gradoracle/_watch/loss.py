"""`Loss`: the plain loss of `check_step`, as a function of the model's parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradoracle._api.call import ReadFromOutside
from gradoracle._core.op import Untraceable
from gradoracle._torch.definition import in_order
from gradoracle._torch.higher_order import uncompiled
from gradoracle._torch.modules import listed
from gradoracle._torch.randomness import seeded
from gradoracle._torch.storages import axis_order
from gradoracle._watch import models
from gradoracle._watch.gather import Whole
from gradoracle._watch.intercept import swapped
from gradoracle._watch.judge import Defined, define
from gradoracle._watch.replay import Reads
from gradoracle._watch.results import Unchecked

_NOT_GIVEN = "loss must compute its result from the model that it is given, with grad enabled"
_NOT_REPEATABLE = (
    "check_step cannot repeat the step: {}. Switch that off in both models, as eval() does, or let "
    "the step and the loss each begin with the same torch.manual_seed and run the same batch."
)


class _FixedRouting(TorchFunctionMode):
    """Makes each `topk` choose what it did in PyTorch's own run, however near the others were."""

    was_needed = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_topk = func in (torch.topk, torch.Tensor.topk)
        if not (is_topk and args and args[0].is_floating_point()):
            return result
        self.was_needed, dim = True, args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        # The product tells the recorder that whatever follows from these depends on the inputs.
        indices = 0 * result[1] + result[1].new_tensor(result[1].tolist()).view_as(result[1])
        return type(result)((args[0].gather(dim, indices), indices))


def _active_dropout(model: Any) -> set[str]:
    modules = ((path, models.unwrapped(module)) for path, module in models.modules(model))
    kind = torch.nn.modules.dropout._DropoutNd
    return {path for path, x in modules if isinstance(x, kind) and x.training and x.p > 0}


class Loss:
    """Each distinct tensor among the model's parameters is one input."""

    def __init__(self, loss: Callable[[Any], Any], model: Any, plain: Any, whole: Whole) -> None:
        self.loss, self.model, self.plain, self.values = loss, model, plain, whole.values
        self.places = [place for place in models.places(plain) if place[0] in whole.values]
        self.slots = {name: table[key] for name, table, key in self.places}
        names = [name for name, x in self.slots.items() if isinstance(x, torch.nn.Parameter)]
        firsts = {id(self.values[name]): name for name in reversed([*whole.gradients, *names])}
        self.names = [name for name in names if firsts[id(self.values[name])] == name]
        self.inputs = [self.values[name] for name in self.names]
        self.routing: _FixedRouting | None = _FixedRouting()
        self.has_exports = False
        self.depths: dict[str, int] = {}
        """For each parameter, how much the loss has computed before it first reads it."""

    def _install(self, given: Sequence[Any]) -> dict[str, Any]:
        inputs, made, first = dict(zip(map(id, self.inputs), given)), dict[int, Any](), {}
        for name, x in self.slots.items():
            value = self.values[name]
            y = inputs[id(value)] if id(value) in inputs else value.clone()
            y = y.to(device=None if x.is_meta else x.device, dtype=x.dtype)
            y = in_order(y, axis_order(x))  # A module may rely on the layout of its parameters.
            if id(x) not in made:
                made[id(x)], first[id(x)] = y, value
            elif name in self.names and value is not first[id(x)]:
                # The model holds two copies of a tied parameter. Each needs the whole gradient.
                made[id(x)] = made[id(x)] + (y - y.detach())
        for name, table, key in self.places:
            table[key] = made[id(self.slots[name])]
        return {name: made[id(x)] for name, x in self.slots.items()}

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """A reentrant checkpoint can cut the graph, which the plain loss must not do too."""
        direct = staticmethod(lambda function, _, *args: function(*args))
        with models.alone(self.plain), swapped(CheckpointFunction, "apply", direct):
            yield

    def __call__(self, *given: Any) -> Any:
        with self._alone():
            installed = self._install(given)
            with self.routing or nullcontext(), Reads() as reads:
                result = self.loss(self.plain)
        if not (torch.is_tensor(result) and result.is_floating_point() and result.numel() == 1):
            shown = getattr(result, "shape", type(result).__name__)
            raise TypeError(f"loss must return a real tensor with one element, not {shown}")
        if not result.requires_grad:
            raise ValueError(_NOT_GIVEN)
        self.has_exports = reads.has_exports
        self.depths = {name: reads.seen.get(id(x), [-1])[0] for name, x in installed.items()}
        return result.reshape(())

    def define(self, wrt: list[int], precision: Any) -> Defined:
        """Record the loss, or raise `ValueError` if it cannot stand for the step."""
        # FSDP computes with copies of the parameters, in the dtypes of its policy.
        policies = [record.mp_policy for _, record in models.sharded_parameters(self.model)]
        dtypes = [dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype)]
        try:
            # Only an input that requires grad is recognised when the loss reads it from outside.
            tracked = [x.detach().requires_grad_(k in wrt) for k, x in enumerate(self.inputs)]
            defined = define(self, "step", tracked, dtypes, wrt=wrt, precision=precision, seed=0)
            if self.has_exports:  # A step in NumPy would otherwise count as a stop that is meant.
                define(self, "step", self.inputs, keeps_stops=False, wrt=wrt)
        except (Untraceable, Unchecked) as error:
            raise ValueError(
                f"the loss cannot be traced: {getattr(error, 'problem', None) or error}; pass a "
                "model of plain PyTorch, for one device, as reference="
            ) from None
        except ReadFromOutside:
            raise ValueError(_NOT_GIVEN) from None
        again = define(self, "step", self.inputs, wrt=wrt, seed=1) if defined.is_random else defined
        if again.call.definition.op is not defined.call.definition.op:
            raise ValueError(_NOT_REPEATABLE.format("it draws random numbers, as dropout does"))
        return defined

    def require_repeatable(self) -> None:
        """Before the step is blamed, raise `ValueError` if no loss could have matched it."""
        if dropout := sorted(_active_dropout(self.model) - _active_dropout(self.plain)):
            raise ValueError(_NOT_REPEATABLE.format(f"dropout was on in {listed(dropout)}"))
        modes = {path: models.unwrapped(x).training for path, x in models.modules(self.model)}
        first, second = self._values(2, {})
        if self._values(1, {}) != [first]:
            return  # It is not deterministic, so nothing more can be learned.
        if second != first:
            raise ValueError(_NOT_REPEATABLE.format("each call changes state that it reads"))
        if self.plain is not self.model and self._values(1, modes) != [first]:
            reason = "only one of the model and the reference is in training mode"
            raise ValueError(_NOT_REPEATABLE.format(reason))

    def _values(self, calls: int, modes: Mapping[str, bool]) -> list[float]:
        """The loss in successive calls. `modes` says which modules are to be in training mode."""
        given, values = [x.detach().requires_grad_(x.is_floating_point()) for x in self.inputs], []
        with uncompiled(), torch.enable_grad(), self._alone():
            self._install([x.clone() for x in given])
            for path, module in models.modules(self.plain):
                own = models.unwrapped(module)
                own.training = modes.get(path, own.training)
            for _ in range(calls):
                with seeded(0):
                    values.append(self.loss(self.plain).item())
        return values
