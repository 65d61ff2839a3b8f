"""Draw an operator's inputs: points spread evenly over its domain, plus zeros, kinks and edges."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.arrays import with_strides
from gradoracle._core.domains import Domain, Reals, Sample
from gradoracle._core.op import Op

PLANE = "plane"
"""The label of the complex sample that leaves an operator's domain to reach all quadrants."""
_SPECIAL_COMBINATIONS = 64
_WHOLE_PLANE = Reals(0.05, 4.0, log=True, signed=True)
"""Where each part of that sample lies: on both sides of every cut, and beyond ±1 and ±i."""


class Drawn(NamedTuple):
    """The arguments of one call."""

    label: str
    inputs: list[np.ndarray]
    params: dict[str, Any]


def draw(op: Op, dtype: np.dtype, seed: int = 0) -> Iterator[Drawn]:
    """Inputs for each of an operator's samples. The same arguments always give the same ones."""
    for number, sample in enumerate(samples_of(op, dtype.kind == "c")):
        label = sample.label or describe(sample)
        arrays = draw_sample(op, sample, dtype, [seed, number])
        if sample.label == "strided":
            arrays = [with_strides(x, tuple(2 * np.cumprod([1, *x.shape])[:-1])) for x in arrays]
        yield Drawn(label, arrays, dict(sample.params))


def describe(sample: Sample) -> str:
    """A sample's shapes and parameters, as a short label."""
    shapes = ",".join("x".join(map(str, shape)) or "scalar" for shape in sample.shapes)
    return ",".join([shapes, *(f"{key}={value}" for key, value in sample.params.items())])


def samples_of(op: Op, complex: bool = False) -> list[Sample]:
    """List the operator's own samples, and standard ones such as a strided and an empty input."""
    samples, count = list(op.samples), len(op.domain)
    if samples and not op.elementwise:
        first = samples[0]
        strided = Sample(*first.shapes, prepare=first.prepare, label="strided", **first.params)
        return [*samples, strided]
    params = samples[0].params if samples else {}
    shapes: dict[str, list[tuple[int, ...]]] = {
        "ragged": [(3, 67)] * count,  # 67 is not a multiple of any SIMD width.
        "scalar": [()] * count,
        "empty": [(0, 3)] * count,
        "strided": [(5, 7)] * count,
    }
    if count > 1 and op.elementwise:
        shapes["broadcast"] = [(4, 1, 3), (5, 3), *[(3,)] * (count - 2)]
    if complex and any(isinstance(domain, Reals) and domain.plane for domain in op.domain):
        shapes[PLANE] = [(3, 67)] * count
    return [*samples, *(Sample(*each, label=label, **params) for label, each in shapes.items())]


def draw_sample(op: Op, sample: Sample, dtype: np.dtype, seed: Sequence[int]) -> list[np.ndarray]:
    """The inputs of one sample, rounded to `dtype`."""
    random = np.random.default_rng([*seed, zlib.crc32(op.name.encode())])
    domains = [op.domain[min(k, len(op.domain) - 1)] for k in range(len(sample.shapes))]
    arrays = [_spread(d, shape, dtype, random) for d, shape in zip(domains, sample.shapes)]
    if sample.label == PLANE and dtype.kind == "c":
        parts = _spread(_WHOLE_PLANE, (2, *sample.shapes[0]), np.dtype(float), random)
        arrays[0] = parts[0] + 1j * parts[1]
    if sample.prepare:
        arrays = [np.asarray(x) for x in sample.prepare(*arrays)]
    else:
        _add_special_points(op, domains, arrays, random)
    return rounded(arrays, dtype)


def rounded(arrays: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
    """Round the floating ones among some arrays to the precision of `dtype`."""

    def one(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind not in "fc":
            return x
        # A real array stays real and a complex one complex. Only the precision comes from `dtype`.
        real = np.zeros(0, dtype).real.dtype
        return x.astype(np.result_type(real, np.complex64) if x.dtype.kind == "c" else real)

    with np.errstate(over="ignore"):
        return [one(np.asarray(x)) for x in arrays]


def _spread(
    domain: Domain, shape: tuple[int, ...], dtype: np.dtype, random: np.random.Generator
) -> np.ndarray:
    from scipy.stats import qmc

    size = int(np.prod(shape))
    unit = qmc.LatinHypercube(2, rng=random).random(size) if size else np.zeros((0, 2))
    points = domain.place(unit[:, 0])
    if dtype.kind == "c" and isinstance(domain, Reals):
        # Stay off the real axis, since the branch cuts of most functions lie on it.
        points = points + 1j * Reals(0.1, 1.0, signed=True).place(unit[:, 1])
    return points.reshape(shape)


def _add_special_points(
    op: Op, domains: list[Domain], arrays: list[np.ndarray], random: np.random.Generator
) -> None:
    """Write the special points into `arrays`, in every combination if `op` is elementwise."""
    real = [(d, x) for d, x in zip(domains, arrays) if isinstance(d, Reals) and x.dtype.kind == "f"]
    if op.elementwise and real and len({x.shape for x in arrays}) == 1:
        choices = [[*domain.special, None] for domain, _ in real]
        rows = list(itertools.product(*choices))[:-1][:_SPECIAL_COMBINATIONS]
        if arrays[0].size >= 3 * len(rows):
            for place, row in zip(random.permutation(arrays[0].size), rows):
                for (_, x), point in zip(real, row):
                    x.flat[place] = x.flat[place] if point is None else point
        return
    for domain, x in real:
        if x.size >= 6 * len(domain.special):
            x.flat[random.permutation(x.size)[: len(domain.special)]] = domain.special
