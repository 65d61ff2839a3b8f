"""Judge results that were recorded, with no probes and no second set of cotangents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from gradoracle import _oracle
from gradoracle._api import call
from gradoracle._api.inputs import copy_of
from gradoracle._candidate import results
from gradoracle._core.answers import Oracle, Question
from gradoracle._core.arrays import Array
from gradoracle._core.case import Part
from gradoracle._core.op import Specialized, Untraceable
from gradoracle._torch import from_torch
from gradoracle._torch.tape import dtype_name
from gradoracle._watch.judged import Judged, conclude
from gradoracle.adapters._torch_settings import SettingsReader


class Defined(NamedTuple):
    """A PyTorch function, recorded as a definition."""

    call: call.Call
    is_random: bool
    narrowings: list[tuple[str, str]]
    """The narrower arithmetic that it has run with, as in `Adapter.narrowings`."""


class _Halves(SettingsReader):
    """Also notes the 16-bit dtypes that results have."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[Any] = set()

    def read(self, operator: str, device: str, dtype: Any) -> None:
        super().read(operator, device, dtype)
        self.dtypes.add(dtype)


def define(
    function: Callable[..., Any],
    name: str,
    inputs: Sequence[Any],
    dtypes: Sequence[Any] = (),
    *,
    keeps_stops: bool = True,
    **options: Any,
) -> Defined:
    """Record a function, or raise `Untraceable`. The real run has also had these `dtypes`."""
    settings, accepted = _Halves(), list[Specialized]()

    def watched(*given: Any) -> Any:
        with settings:
            return function(*given)

    op = replace(from_torch(watched), name=name, _keeps_stops=keeps_stops)
    prepared = call.prepare(op, list(inputs), accept=accepted.append, on_device=True, **options)
    if problem := accepted[0].problem or accepted[0].hidden:
        raise Untraceable(problem)
    narrowings = settings.narrowings()
    met = {*settings.dtypes, *dtypes, *(x.dtype for x in inputs)}
    halves = [dtype_name(dtype) for dtype in (torch.bfloat16, torch.float16) if dtype in met]
    if halves and any(inputs[k].element_size() > 2 for k in prepared.case.wrt):
        # A float32 weight then gets its gradient from 16-bit activations.
        narrowings.append((halves[0], f"it computes with {halves[0]} tensors"))
    return Defined(prepared, accepted[0].random, narrowings)


def judge(
    defined: Defined,
    names: Sequence[str],
    cotangents: Sequence[Sequence[Any]],
    got: Mapping[Part, Any],
    asking: Callable[[Oracle, Question], Any] = lambda oracle, question: oracle.ask(question),
) -> Judged:
    """Judge some of a definition's parts, given the cotangents for each order. None is zeros.

    Each question goes to the oracle through `asking`.
    """
    case, definition, devices = defined.call

    def array(tensor: Any) -> Array:
        return copy_of(tensor.detach().contiguous(), "a tensor", None, case.device).array

    vectors = tuple(tuple(map(array, entry)) for entry in cotangents)
    case = replace(case, cotangents=vectors, conjugate=True)
    device = _oracle.devices.choose_device(None, devices)
    oracle = _oracle.answer.oracle(definition, case, device, second_set=False)
    ask = partial(asking, oracle)
    observed = results.Results(case, oracle.shapes, "torch", lambda: defined.narrowings)
    arrays = {part: None if y is None else array(y) for part, y in got.items()}
    judged = conclude(observed, arrays, oracle._replace(ask=ask), definition)
    return judged._replace(report=judged.report._with_names(names))
