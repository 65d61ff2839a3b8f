"""`Op` and `define`: an operator is one jax.numpy function and a description of its inputs."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, overload

from gradoracle._core.domains import Domain, Integers, Sample, as_domains


class Untraceable(ValueError):
    """A definition does something that has no counterpart in jax.numpy."""

    problem: str | None = None
    """What it does, if the message also gives advice."""


TOO_LONG = "it has too many steps to trace quickly"
"""The `problem` of a definition that exceeds its `_most_steps`."""


class Point(NamedTuple):
    """The arguments of one call."""

    inputs: tuple[Any, ...]
    """NumPy's or JAX's arrays, in the caller's dtypes."""
    params: Mapping[str, Any]
    wrt: tuple[int, ...]
    devices: tuple[str | None, ...]
    seed: int
    strides: tuple[tuple[int, ...] | None, ...] = ()
    """As in `Case`."""
    shardings: tuple[Any, ...] = ()
    """For each JAX array that is spread over a mesh its sharding, and else None."""
    order: int = 1


class Specialized(NamedTuple):
    """What an operator that must see its inputs, such as a PyTorch function, is at one `Point`."""

    op: "Op"
    """The same in jax.numpy, unless there is a `problem`."""
    outputs: Sequence[Any] = ()
    """The shape and dtype of each floating output."""
    problem: str | None = None
    differentiated: Sequence[bool] | None = None
    """As in `BlackBox`."""
    run: Callable[[Sequence[Any]], list[Any]] | None = None
    """As in `BlackBox`, if the function itself can be run so."""
    narrows: bool = False
    """Whether it casts to a narrower dtype than its inputs have."""
    hidden: str = ""
    """Says which of the constants in `op` really depend on the inputs, if any do."""
    branches: int = 0
    """How often Python has branched on the inputs' values."""
    loops: bool = False
    """Whether the inputs' values decide when a loop ends."""
    iterates: bool = False
    """Whether its backward pass has such a loop too, so that it is linear only to a tolerance."""
    is_wide: bool = False
    """Whether it is a PyTorch function in float64 throughout."""
    suits_differences: bool = False
    """Whether it is that, and has few inputs."""
    differentiates: bool = False
    """Whether it takes gradients itself, and so sees which inputs are one tensor or are frozen."""
    tolerance: Callable[[], float] | None = None
    most_tolerance: float = 0.0
    """As in `BlackBox`, if it has its own way to estimate that."""
    stops: Sequence[str] = ()
    """The lines that stop a gradient, if `op` ignores that."""
    values: Sequence[Any] = ()
    """The floating outputs as the framework's arrays, if there are such lines."""
    captured: Mapping[Any, bool] = MappingProxyType({})
    """For the `place_of` each tensor that it reads from outside, whether that requires grad."""
    random: bool = False
    matching: Callable[[Any], Any] = lambda function: function
    """Makes a function of the same framework run as this one did, with the same random numbers."""
    framework: str = "jax"


@dataclass(frozen=True, eq=False)
class Op:
    """A definition that gradoracle can differentiate and draw inputs for.

    Make one with `define` or `from_torch`. Calling it calls the function.
    """

    name: str
    function: Callable[..., Any]
    domain: tuple[Domain, ...] = ()
    samples: tuple[Sample, ...] = ()
    aliases: tuple[str, ...] = ()
    formulas: tuple[Callable[..., Any], ...] = ()
    elementwise: bool = False
    complex: bool = False
    _pure: bool = True  # False for a bare function, whose closure may change between calls.
    _specialize: Callable[["Op", Point], Specialized] | None = None
    _module: Any = None  # The `torch.nn.Module` that `function` runs, if there is one.
    _forward_only: bool = False  # Whether it is a candidate's own forward, less any custom rules.
    _keeps_stops: bool = True  # Whether `detach` and `stop_gradient` are part of the definition.
    _most_steps: float = math.inf  # With more steps, it is left to differences if it suits them.
    _tolerance: float = 0.0  # The least relative error that a solver in it is allowed.

    def __call__(self, *inputs: Any, **params: Any) -> Any:
        return self.function(*inputs, **params)

    def __repr__(self) -> str:
        return f"<gradoracle.Op {self.name}>"

    @cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.function)
        except (TypeError, ValueError):
            return None

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(self._signature.parameters.values()) if self._signature else []

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        keywords = [p for p in self._parameters if p.kind is p.KEYWORD_ONLY]
        return {p.name: p.default for p in keywords if p.default is not p.empty}

    def _takes_integers(self, position: int) -> bool:
        return position < len(self.domain) and isinstance(self.domain[position], Integers)


@overload
def define(function: Callable[..., Any], /) -> Op: ...
@overload
def define(
    *,
    name: str | None = ...,
    domain: Any = ...,
    samples: Sequence[Any] = ...,
    aliases: Sequence[str] = ...,
    formulas: Sequence[Callable[..., Any]] = ...,
    elementwise: bool = ...,
    complex: bool = ...,
) -> Callable[[Callable[..., Any]], Op]: ...
def define(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    domain: Any = None,
    samples: Sequence[Any] = (),
    aliases: Sequence[str] = (),
    formulas: Sequence[Callable[..., Any]] = (),
    elementwise: bool = False,
    complex: bool = False,
) -> Any:
    """Turn a jax.numpy function into an `Op`, which is traced once and knows its valid inputs.

    Arrays are the function's positional arguments, and `params` its keyword-only ones. As with
    `jax.jit`, the function must be pure: its derivatives are traced once for each set of shapes.

    Args:
        function: The definition, or an `Op` from `from_torch`. Leave it out to get a decorator.
        name: The name in reports and fixtures. Default: the function's.
        domain: Where inputs are drawn from: `(low, high)` for all arguments, or a list that has
            for each argument `(low, high)`, a `range` for integers, or `bool`.
        samples: The shapes of the inputs to draw. Each sample is a list of one shape per argument.
        aliases: Other names of the operator.
        formulas: Other ways to compute the function. A kernel may have the rounding error of any.
        elementwise: Promise that the function treats every element alike, whatever the shape,
            so that one trace serves all shapes.
        complex: Whether inputs may be drawn complex.

    Returns:
        The `Op`, or a decorator that makes one.

    Example:
        >>> import gradoracle, jax.numpy as jnp
        >>> @gradoracle.define(domain=(-4, 4), elementwise=True)
        ... def snake(x, *, alpha=1.0):
        ...     return x + jnp.sin(alpha * x) ** 2 / alpha
        >>> gradoracle.reference(snake, [[0.0]], params={"alpha": 2.0}).grad()
        array([1.])
    """

    def decorate(function: Callable[..., Any]) -> Op:
        if not callable(function):
            raise TypeError(f"define needs a jax.numpy function, not {function!r}")
        inner = function if isinstance(function, Op) and function._specialize else None
        function = inner.function if inner else function
        return Op(
            name=name or str(getattr(function, "__name__", type(function).__name__)),
            function=function,
            domain=as_domains(domain, _count_arrays(function)),
            samples=tuple(s if isinstance(s, Sample) else Sample(*s) for s in samples),
            aliases=tuple(aliases),
            formulas=tuple(formulas),
            elementwise=elementwise,
            complex=complex,
            _specialize=inner._specialize if inner else None,
            _module=inner._module if inner else None,
        )

    return decorate if function is None else decorate(function)


def _count_arrays(function: Callable[..., Any]) -> int:
    parameters = Op("", function)._parameters
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return max(1, sum(p.default is p.empty or p.default is None for p in positional))
