"""Lowerings: what each ATen operator is in jax.numpy. Each module here holds one family.

A lowering's required parameters get, by position, the leading arguments that all overloads of the
operator share. Every other argument goes by its name in the ATen schema, and only if it is not None
and differs from its default. So an argument that a lowering does not declare is never ignored or
taken for another: the lowering is passed over. It may also declare these keywords:

- `out`: the shape and dtype of the first result.
- `recorded`: the results that PyTorch gave, as NumPy arrays, to settle a choice such as a sign.
  If it sets `outputs`, those that it gives itself are None.
- `op`: the ATen operator itself.
- `order`: for a ranking, the order in which PyTorch took tied elements. See `ties`.

Results are cast and reshaped to PyTorch's, so a lowering may leave out axes of length 1.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, wraps
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp

from gradoracle._core.op import Op
from gradoracle._torch.operators import AtenCall

Function = Callable[..., Any]

_SUPPLIED = {"out", "recorded", "op", "order"}


class Lowering:
    """One way to compute an operator.

    Args:
        function: A jax.numpy function, or an operator of the catalogue.
        formulas: Other functions with the same value, whose rounding a kernel may also show.
        outputs: How many of the operator's results it gives, if not all. The others become
            constants where they need no gradient.
        concrete: The names of the tensors that it needs as NumPy arrays, or a test for them.
        exact: Whether it only moves or selects numbers, and so rounds nothing.
        when: A test of the call's arguments by name, if it does not hold for all their values.
    """

    def __init__(
        self,
        function: Function,
        formulas: Sequence[Function] = (),
        outputs: int | None = None,
        concrete: str | Callable[[str, Any], bool] = "",
        exact: bool = False,
        when: Callable[[Mapping[str, Any]], bool] = lambda _: True,
    ) -> None:
        self.functions = (function.function if isinstance(function, Op) else function, *formulas)
        self.outputs, self.exact, self.when = outputs, exact, when
        self.concrete = concrete if callable(concrete) else lambda n, _: n in concrete.split()

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.functions[0])

    @cached_property
    def keywords(self) -> set[str]:
        """Which of the keywords that the recorder supplies it declares."""
        parameters = self.signature.parameters.values()
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} & _SUPPLIED

    @cached_property
    def positions(self) -> float:
        """How many arguments it takes by position. An optional one is only ever given by name."""
        parameters = self.signature.parameters.values()
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return math.inf
        return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)

    def accepts(self, call: AtenCall) -> bool:
        """Whether it takes all of a call's arguments into account."""
        args, kwargs = call.arguments(self.positions)
        return _binds(self, len(args), (*kwargs, *self.keywords)) and self.when(call.named)


@cache
def _binds(lowering: Lowering, count: int, names: tuple[str, ...]) -> bool:
    try:
        lowering.signature.bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


_TABLE: dict[str, list[Lowering]] = {}


def lowers(names: str, **options: Any) -> Callable[[Function], Function]:
    """Register a lowering for some operators. Of several for one name, the first that fits wins."""

    def register(function: Function) -> Function:
        for name in names.split():
            _TABLE.setdefault(name, []).append(Lowering(function, **options))
        return function

    return register


def lower_all(functions: Mapping[str, Function], **options: Any) -> None:
    for names, function in functions.items():
        lowers(names, **options)(function)


@cache
def lowerings() -> dict[str, list[Lowering]]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return _TABLE


def find(call: AtenCall) -> Lowering | None:
    """The first lowering that accepts a call."""
    return next((x for x in lowerings().get(call.name, ()) if x.accepts(call)), None)


def along_dim(function: Function) -> Function:
    """A lowering that works along `dim`, for which PyTorch takes a 0-d tensor as a vector."""

    def vector(x: Any) -> Any:
        return x.reshape(1) if getattr(x, "shape", None) == () else x

    @wraps(function)
    def lowering(*args: Any, **kwargs: Any) -> Any:
        return function(*map(vector, args), **{name: vector(x) for name, x in kwargs.items()})

    return lowering


@jax.custom_jvp
def straight_through(slope: Any, value: Any) -> Any:
    """`value`, with the derivative of `slope`."""
    return value


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), ts[0]))

COPY = Lowering(lambda x, *, out: jnp.broadcast_to(x, out.shape), exact=True)
