"""Helpers for pytest: a test for each dtype, shape and order, and Triton without a GPU."""

import os
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import gradoracle
from gradoracle import fixtures
from gradoracle._api.arguments import MAX_ORDER, read_seed, read_whole
from gradoracle._api.binding import as_op
from gradoracle._core.domains import Integers, Sample
from gradoracle._core.formats import parse_dtype
from gradoracle._core.op import Op, define
from gradoracle._core.report import GradientError, Report, Verdict
from gradoracle._core.samples import describe, draw_sample
from gradoracle.adapters.base import Adapter
from gradoracle.fixtures._plan import samples

__all__ = ["SweepCase", "interpret_triton", "sweep", "sweep_fixtures", "sweep_search"]

_SKIPPABLE = (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE)


@dataclass(frozen=True, eq=False)
class SweepCase:
    """The `case` argument of a test under `sweep`, `sweep_search` or `sweep_fixtures`.

    Its `op`, `dtype`, `order` and `params` say which case it is.
    """

    op: str
    dtype: str
    order: int
    params: Mapping[str, Any]
    _run: Callable[..., Report] = field(repr=False)

    def check(
        self,
        candidate: Any = None,
        *,
        framework: str | Adapter,
        skip: str | Collection[str] = (),
        **options: Any,
    ) -> Report:
        """Check a kernel, and fail the test with the diagnosis unless the verdict is `pass`.

        Args:
            candidate: The function under test, as in `compare`. Default: the framework's own.
            framework: A name or an `Adapter`. It cannot be inferred, as the inputs are NumPy's.
            skip: Verdicts that skip the test instead: "unsupported", "inconclusive" or both.
            **options: Further arguments of `compare`, or of `fixtures.verify` for a fixture.

        Returns:
            The passing `Report`.
        """
        __tracebackhide__ = True
        skipped = _as_list(skip)
        if not all(verdict in _SKIPPABLE for verdict in skipped):
            raise ValueError(f"skip takes 'unsupported' and 'inconclusive', not {skip!r}")
        report = self._run(candidate=candidate, framework=framework, **options)
        if report.verdict in skipped:
            pytest.skip(f"{report.verdict}: {'; '.join(report.notes)}")
        if not report.ok:
            raise GradientError(report)
        return report


def sweep(
    op: str | Op | Callable[..., Any],
    *,
    dtypes: Any = "float32",
    shapes: Sequence[Any] | None = None,
    orders: int | Iterable[int] = 1,
    params: Mapping[str, Any] | None = None,
) -> pytest.MarkDecorator:
    """Run a test once for each dtype, shape and order, with a `SweepCase` as its `case`.

    Inputs are drawn from the operator's domain when the test runs, and depend only on the seed.

    Args:
        op: The definition, as in `compare`. A function's inputs lie between −3 and 3, unless
            `define` gives it a domain.
        dtypes: One dtype or several, in any common spelling.
        shapes: Each entry is one shape for all arguments, or a list of one shape per argument.
            Default: the operator's own samples. Some of those set parameters or leave out optional
            inputs, which the kernel must accept.
        orders: One order or several. Each test checks every order up to its own.
        params: Keyword arguments for the operator and the candidate.

    Returns:
        A decorator for the test.

    Example:
        >>> import torch
        >>> from gradoracle.testing import sweep
        >>> @sweep("tanh", dtypes=["bfloat16", "float32"], shapes=[(4, 67)])
        ... def test_tanh(case):
        ...     case.check(torch.tanh, framework="torch")
    """
    operator = as_op(op)
    # A bare function gets the default domain, but `compare` still traces it anew for each call.
    source = operator if operator.domain else define(operator.function)
    chosen = [parse_dtype(dtype) for dtype in _one_or_more("dtypes", dtypes)]
    depths = [read_whole("orders", order, 1, MAX_ORDER) for order in _one_or_more("orders", orders)]
    cases, ids = [], []
    for dtype in chosen:
        for label, (own, draw) in _input_sources(source, dtype, shapes, params or {}).items():
            merged = {**own, **(params or {})}
            for order in depths:
                run = partial(_compare_drawn, operator, draw, merged, order)
                cases.append(SweepCase(operator.name, dtype.name, order, merged, run))
                ids.append(f"{operator.name}-{dtype.name}-{label}-order{order}")
    return pytest.mark.parametrize("case", cases, ids=ids)


def sweep_search(
    op: str | Op | Callable[..., Any],
    *,
    shapes: Sequence[str],
    dtypes: Any = "float32",
    orders: int | Iterable[int] = 1,
    params: Mapping[str, Any] | None = None,
    **options: Any,
) -> pytest.MarkDecorator:
    """Run a test once for each dtype and order, with a `SweepCase` whose `check` is a search.

    Args:
        op: The definition, as in `compare`.
        shapes: One string per argument, such as `["n d", "d"]`.
        dtypes: One dtype or several, in any common spelling.
        orders: One order or several. Each test checks every order up to its own.
        params: Keyword arguments for the operator and the candidate.
        **options: Further arguments of `gradoracle.search`, such as `sizes` and `examples`.

    Returns:
        A decorator for the test.

    Example:
        >>> import torch
        >>> from gradoracle.testing import sweep_search
        >>> @sweep_search("tanh", shapes=["n d"], examples=10)
        ... def test_tanh(case):
        ...     case.check(torch.tanh, framework="torch")
    """
    name, cases = as_op(op).name, []
    for dtype in map(parse_dtype, _one_or_more("dtypes", dtypes)):
        for order in _one_or_more("orders", orders):
            order = read_whole("orders", order, 1, MAX_ORDER)
            own = {"shapes": shapes, "dtypes": dtype, "order": order, "params": params, **options}
            run = partial(gradoracle.search, op, **own)
            cases.append(SweepCase(name, dtype.name, order, params or {}, run))
    ids = [f"{name}-{case.dtype}-search-order{case.order}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def sweep_fixtures(
    folder: str | os.PathLike[str], *, ops: str | Iterable[str] | None = None, dtypes: Any = None
) -> pytest.MarkDecorator:
    """Run a test once for each fixture in a folder, with a `SweepCase` as its `case`.

    This imports no JAX. A file that cannot be read is an error, and so is a selection that no
    file matches.

    Args:
        folder: Where `fixtures.find` looks.
        ops: Take only these operators, under the names in the files. Default: all.
        dtypes: Take only these dtypes. Default: all.

    Returns:
        A decorator for the test.

    Example:
        >>> from gradoracle import fixtures, testing
        >>> path = fixtures.write("golden/sin.safetensors", "sin", [[0.5, 2.0]])
        >>> @testing.sweep_fixtures("golden")
        ... def test_golden(case):
        ...     case.check(framework="torch")
    """
    names = [] if ops is None else _one_or_more("ops", ops)
    chosen = [] if dtypes is None else [parse_dtype(d).name for d in _one_or_more("dtypes", dtypes)]
    cases, ids = [], []
    for path in fixtures.find(folder):
        fixture = fixtures.load(path)
        if (not names or fixture.op in names) and (not chosen or fixture.dtype in chosen):
            run = partial(fixtures.verify, path.absolute())
            cases.append(SweepCase(fixture.op, fixture.dtype, fixture.order, fixture.params, run))
            ids.append(path.relative_to(Path(folder)).with_suffix("").as_posix())
    found = {name for case in cases for name in (case.op, case.dtype)}
    if absent := [name for name in (*names, *chosen) if name not in found]:
        raise FileNotFoundError(f"{folder} holds no fixture for {absent[0]!r} in this selection")
    return pytest.mark.parametrize("case", cases, ids=ids)


def interpret_triton() -> None:
    """Make Triton kernels run on CPU tensors, bfloat16 included, for the rest of this process.

    Triton's own interpreter does arithmetic on the bits of bfloat16, lacks libdevice and cannot
    autotune, so most real kernels fail in it or return nonsense. Call this once, in conftest.py,
    before the kernels are imported. Autotuned kernels take their first configuration, and `tl.dot`
    never uses TF32.

    Raises:
        RuntimeError: If the installed Triton is not from 3.2 to 3.9, whose private names this uses.

    Example:
        >>> import gradoracle.testing, torch
        >>> if not torch.cuda.is_available():
        ...     gradoracle.testing.interpret_triton()
    """
    from gradoracle._torch.triton_interpreter import interpret

    interpret()


def _as_list(given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [given]


def _one_or_more(name: str, given: Any) -> list[Any]:
    """A non-empty list. A set is sorted, since all xdist workers must collect the same order."""
    if not (listed := _as_list(given)):
        raise ValueError(f"{name} is empty, so nothing would be checked")
    return sorted(listed, key=str) if isinstance(given, set | frozenset) else listed


_DrawInputs = Callable[[int], list[np.ndarray]]
"""A function that draws a test's inputs from a seed."""


def _input_sources(
    op: Op, dtype: np.dtype, shapes: Sequence[Any] | None, params: Mapping[str, Any]
) -> dict[str, tuple[Mapping[str, Any], _DrawInputs]]:
    """For each sample's label, its parameters and a function that draws its inputs."""

    def own(label: str, seed: int) -> list[np.ndarray]:
        return samples(op, dtype, seed)[label].inputs

    def shaped(sample: Sample, seed: int) -> list[np.ndarray]:
        known = {**op._defaults, **params}
        domain = [
            d.whole(sample.shapes, known) if isinstance(d, Integers) else d for d in op.domain
        ]
        whole = replace(op, domain=tuple(domain))
        return draw_sample(whole, sample, dtype, [seed, zlib.crc32(describe(sample).encode())])

    if shapes is None:
        drawn = samples(op, dtype, 0)
        return {label: (each.params, partial(own, label)) for label, each in drawn.items()}
    given = [_sample(op, entry) for entry in _one_or_more("shapes", shapes)]
    return {describe(sample): ({}, partial(shaped, sample)) for sample in given}


def _sample(op: Op, entry: Any) -> Sample:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, list | tuple) and all(
            isinstance(size, int | np.integer) and size >= 0 for size in shape
        )

    if is_shape(entry):
        entry = [entry] * len(op.domain)
    if not isinstance(entry, list | tuple) or not all(map(is_shape, entry)):
        raise ValueError(
            "each entry of shapes must be a shape, such as (4, 64), or a list with one shape an "
            f"argument, such as [(4, 64), (64,)]; got {entry!r}"
        )
    # Where a domain cannot describe valid inputs (a definite matrix), the first sample makes them.
    alike = op.samples and len(op.samples[0].shapes) == len(entry)
    return Sample(*entry, prepare=op.samples[0].prepare if alike else None)


def _compare_drawn(
    op: Op,
    draw: _DrawInputs,
    params: Mapping[str, Any],
    order: int,
    seed: Any = None,
    **options: Any,
) -> Report:
    seed = read_seed(seed)
    return gradoracle.compare(op, draw(seed), params=params, order=order, seed=seed, **options)
