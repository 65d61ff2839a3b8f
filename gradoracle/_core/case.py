"""`Case`: one operator with the inputs and options under which it is differentiated.

A cotangent is PyTorch's `grad_output`. A tangent is the direction of a forward-mode derivative.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.arrays import Array, Strides, device_of, on_devices, strides_of
from gradoracle._core.bits import extent, first, is_constant, uniform
from gradoracle._core.formats import Format, coarsest, format_of, is_floating
from gradoracle._core.precision import Precision, parse_precision

Arrays = tuple[Array, ...]


class Part(NamedTuple):
    """Names one array that is compared: an output, or one of its derivatives."""

    order: int
    mode: str
    """"reverse" or "forward". Values, of order 0, count as "reverse"."""
    kind: str
    """"value", "input" or "cotangent": what the array is a derivative with respect to."""
    wrt: int | None = None
    """The position of the input, for kind "input"."""
    output: int | None = None
    """Which floating output, for values, cotangent gradients and forward mode."""

    def describe(self) -> str:
        if self.kind == "value":
            return f"value of output {self.output}"
        if self.kind == "cotangent":
            return f"order {self.order} gradient for the cotangent of output {self.output}"
        if self.mode == "forward":
            what = f"forward derivative of output {self.output}, input {self.wrt}"
            return f"order {self.order} {what}"
        return f"order {self.order} gradient for input {self.wrt}"


@dataclass(frozen=True, eq=False)
class Case:
    """An operator's name, and every number and option needed to differentiate it."""

    op: str
    inputs: Arrays
    """Copies of the caller's arrays, in their dtypes."""
    params: Mapping[str, Any]
    """The caller's keyword arguments, which a candidate receives."""
    defaults: Mapping[str, Any]
    """The definition's default arguments. A framework's built-in operator receives these too."""
    wrt: tuple[int, ...]
    order: int
    cotangents: tuple[Arrays, ...]
    """One tuple per order: an array per output for order 1, and per `wrt` input after that."""
    tangents: tuple[Arrays, ...]
    """One tuple per order of forward mode, with an array per `wrt` input."""
    outputs: int
    """How many floating outputs the operator has."""
    elementwise: bool
    """Whether all arrays share one shape, and each element depends on its own inputs alone."""
    conjugate: bool = False
    """Whether complex gradients follow PyTorch's convention, the conjugate of JAX's."""
    precision: str | None = None
    """The caller's `precision`, as its `Precision.name`."""
    strict: bool = False
    seed: int = 0
    in_place: bool = False
    """Whether a kernel may overwrite its arguments or what it saved, unknown to its framework."""
    asked: frozenset[str] = frozenset()
    """The probes that `gradcheck`'s options ask for, by the lower-case names of their `Way`."""
    integers: int = 0
    """How many integer and boolean outputs the operator has."""
    iterates: bool = False
    """Whether the backward pass stops on a tolerance, which scaled cotangents would get below."""
    narrows: bool = False
    """Whether the definition casts to float16 or float8, which limits its gradients' range."""
    aliases: tuple[tuple[int, ...], ...] = ()
    """Groups of positions at which the caller passed one and the same array."""
    device: str | None = None
    """For a large problem, where its arrays are kept as JAX's. Otherwise all are NumPy's."""
    strides: tuple[Strides, ...] = ()
    """In a large problem, the caller's strides of each input, which a JAX array cannot hold."""

    def strides_of(self, position: int) -> Strides:
        """The strides that the caller's input had."""
        return self.strides[position] if self.strides else strides_of(self.inputs[position])

    @cached_property
    def claimed(self) -> Precision:
        """The formats that `precision` names."""
        return parse_precision(self.precision)

    def parts(self) -> list[Part]:
        """List every array that is compared, lowest order first."""
        outputs = range(self.outputs)
        parts = [Part(0, "reverse", "value", output=k) for k in outputs]
        for order in range(1, self.order + 1):
            if self.cotangents:
                parts += [Part(order, "reverse", "input", wrt=i) for i in self.wrt]
            if self.cotangents and order > 1:
                parts += [Part(order, "reverse", "cotangent", output=k) for k in outputs]
            if self.tangents:
                parts += [Part(order, "forward", "input", i, k) for i in self.wrt for k in outputs]
        return parts

    def input_of(self, part: Part) -> Array | None:
        """The input that a gradient belongs to, and whose shape it has."""
        return self.inputs[part.wrt] if part.wrt is not None and part.mode == "reverse" else None

    def format_of(self, part: Part) -> Format:
        """Return the format of a gradient's own input, or else the coarsest of all inputs."""
        own = self.input_of(part)
        return self._coarsest if own is None else self.format_of_array(own)

    def format_of_array(self, array: Array) -> Format:
        """Return an input's format in a kernel. Frameworks cast a 0-d one to the arrays' dtype."""
        scalar = array.ndim == 0 and not self.claimed.compute
        if scalar and any(x.ndim and is_floating(x.dtype) for x in self.inputs):
            return self._coarsest.computed
        return format_of(array.dtype)

    @cached_property
    def _coarsest(self) -> Format:
        return coarsest(format_of(x.dtype) for x in self.inputs if is_floating(x.dtype))

    def vectors_of(self, part: Part) -> tuple[Arrays, ...]:
        """Return the cotangents or tangents that a part depends on. It is linear in each."""
        vectors = self.tangents if part.mode == "forward" else self.cotangents
        return vectors[1 if part.kind == "cotangent" else 0 : part.order]

    def map_arrays(self, change: Callable[[Array], Array]) -> "Case":
        """The same case with `change` applied to every input, cotangent and tangent."""
        return replace(
            self,
            inputs=tuple(map(change, self.inputs)),
            cotangents=tuple(tuple(map(change, entry)) for entry in self.cotangents),
            tangents=tuple(tuple(map(change, entry)) for entry in self.tangents),
        )

    def on_host(self) -> "Case":
        """The same case in NumPy arrays."""
        return replace(self.map_arrays(np.asarray), device=None) if self.device else self

    @cached_property
    def has_uniform_cotangents(self) -> bool:
        """Whether the cotangents of some order are all equal, as those of `loss.sum()` are.

        A gradient may then vanish, as softmax's does, which would hide any fault.
        """
        return any(map(_is_uniform, self.cotangents))

    def broadcast_probe(self) -> "Case":
        """Return the same case with a second set of cotangents, to find what the first hides.

        Usually this is a constant with stride 0, as `loss.sum()` sends back. It exceeds 1 and has
        the opposite sign to the first cotangent, which exposes a backward that clips. Only order 1
        is run, unless the case's own cotangents contain zeros, which could hide a fault. If the
        case's own cotangents are all equal, the second set is random instead.
        """
        return self._broadcast_probe

    @cached_property
    def _broadcast_probe(self) -> "Case":
        if self.has_uniform_cotangents:
            cotangents = tuple(
                tuple(_varied(v, [self.seed, 2, order, k]) for k, v in enumerate(entry))
                for order, entry in enumerate(self.cotangents)
            )
            return replace(self, cotangents=cotangents, tangents=())

        def constant(v: Array) -> np.ndarray:
            value = -1.25 if v.size and first(v).real > 0 else 1.25
            return np.broadcast_to(np.array(value, v.dtype), v.shape)

        zeros = self.order > 1 and any(extent(v).has_zero for vs in self.cotangents for v in vs)
        order = self.order if zeros else 1
        cotangents = tuple(tuple(map(constant, entry)) for entry in self.cotangents[:order])
        return replace(self, order=order, cotangents=cotangents, tangents=())


def _is_uniform(entry: Arrays) -> bool:
    filled = [v for v in entry if v.size]
    if not filled or not all(map(is_constant, filled)):
        return False
    value = first(filled[0])
    alike = all(first(v) == value for v in filled)
    return alike and (value == 0 or sum(v.size for v in filled) > 1)


def _varied(like: Array, seed: list[int]) -> Array:
    """Draw values of both signs and of magnitude 0.5 to 0.9, which every dtype holds exactly."""
    if device := device_of(like):
        return drawn_on(device, like.shape, like.dtype, 7, seed)
    random = np.random.default_rng(seed)
    signs = random.permutation(np.arange(like.size) % 2 * 2 - 1)
    values = signs * random.integers(64, 116, like.size) / 128
    return values.reshape(like.shape).astype(like.dtype)


def drawn_on(device: str, shape: tuple[int, ...], dtype: np.dtype, digits: int, seed: Any) -> Array:
    """Draw a cotangent on a device: random signs, and sizes from 0.5 to 0.9 with few `digits`."""
    seeds = np.random.SeedSequence(seed).generate_state(2)
    return on_devices().call(device, _drawn, seeds, shape=shape, dtype=dtype, digits=digits)


def _drawn(xp: Any, seeds: Array, *, shape: tuple[int, ...], dtype: np.dtype, digits: int) -> Array:
    def reals(seed: Array) -> Array:
        v = np.float32(0.4) * uniform(xp, shape, seed)
        return xp.round((v + xp.copysign(np.float32(0.5), v)) * 2.0**digits) * 2.0**-digits

    v = reals(seeds[0])
    return (v + 1j * reals(seeds[1]) if dtype.kind == "c" else v).astype(dtype)
