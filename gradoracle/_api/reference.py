"""`reference`: compute an operator's derivatives in float64, with no candidate to check."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradoracle import _oracle
from gradoracle._api.arguments import MAX_ORDER, read_whole
from gradoracle._api.binding import bind
from gradoracle._api.call import prepare
from gradoracle._core.case import Part
from gradoracle._core.op import Op

MAX_TAYLOR_ORDER = 16
_FIRST_TAYLOR_ORDER = 5
"""Below this order, nested autodiff is cheap and gives exactly the numbers that `compare` uses."""


class Reference:
    """An operator's value and gradients, as NumPy arrays in float64 or complex128.

    NaN means undetermined: outside the domain, above order 1 on a kink whose sides disagree, or
    where the definition cancels so much that fewer than four digits are sure.
    """

    def __init__(self, parts: Mapping[Part, np.ndarray]) -> None:
        self._parts = dict(parts)

    @property
    def value(self) -> Any:
        """The output, or a tuple of them if there are several."""
        values = tuple(array for part, array in self._parts.items() if part.order == 0)
        return values[0] if len(values) == 1 else values

    def grad(self, order: int = 1, wrt: int = 0) -> np.ndarray:
        """The gradient of an order, for the input at position `wrt`."""
        highest = max(part.order for part in self._parts)
        if read_whole("order", order, 1, None) > highest:
            raise ValueError(f"order {order} was not computed; call reference with order={order}")
        part = Part(order, "reverse", "input", wrt)
        if part not in self._parts:
            known = [p.wrt for p in self._parts if p[:3] == part[:3]]
            raise ValueError(f"input {wrt!r} was not differentiated; wrt can be one of {known}")
        return self._parts[part]

    def __repr__(self) -> str:
        return f"<gradoracle.Reference to order {max(part.order for part in self._parts)}>"


def reference(
    op: str | Op | Callable[..., Any],
    inputs: Any,
    *,
    order: int = 1,
    params: Mapping[str, Any] | None = None,
    wrt: int | Sequence[int] | None = None,
    cotangents: Sequence[Any] | None = None,
    device: str | None = None,
) -> Reference:
    """Compute an operator's value and gradients in float64, with no kernel to check.

    Each order is a backward pass through the one before. With the cotangents v₀, v₁, …, let
    S₁ = ⟨f(x), v₀⟩ and Sₖ₊₁ = ⟨∇ₓSₖ, vₖ⟩. The gradient of order k is ∇ₓSₖ. For an elementwise
    function and cotangents of ones, this is the k-th derivative of each element.

    Args:
        op: The definition, as in `compare`.
        inputs: As in `compare`.
        order: The highest derivative: at most 16 for an elementwise function, also of several
            inputs that broadcast, and otherwise at most 6.
        params: As in `compare`.
        wrt: As in `compare`.
        cotangents: As in `compare`, but a missing one is all ones.
        device: Where to compute. Default: where the inputs are, if JAX can compute there.

    Returns:
        A `Reference`, with the value and the gradient of every order up to `order`.

    Example:
        >>> import gradoracle
        >>> gradoracle.reference("log", [[1.0, 2.0]], order=3).grad(3)
        array([2.  , 0.25])
    """
    with bind(op, inputs, wrt) as bound:
        case, definition, devices = prepare(
            bound.op,
            bound.inputs,
            order=order,
            params=params,
            wrt=bound.wrt,
            cotangents=cotangents,
            strict=True,
            ones=True,
            max_order=MAX_TAYLOR_ORDER,
        )
    place = _oracle.devices.choose_device(device, devices)
    if case.order >= _FIRST_TAYLOR_ORDER:
        try:
            return Reference(_oracle.taylor.values(definition, case, place))
        except _oracle.taylor.Declined as reason:
            if case.order > MAX_ORDER:
                raise ValueError(
                    f"order must be at most {MAX_ORDER} for {case.op}, not {case.order}: higher "
                    f"orders need Taylor mode, which is for elementwise functions, but {reason}"
                ) from None
    return Reference(_oracle.answer.values(definition.derivatives(case), case, place))
