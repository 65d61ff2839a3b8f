"""Measure a real framework's errors in units of σ."""

from typing import NamedTuple

import numpy as np

from gradoracle._api.binding import as_op
from gradoracle._api.call import prepare
from gradoracle._api.candidate import adapter_for
from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.observe import observe
from gradoracle._core.formats import widen
from gradoracle._diagnosis.window import Window
from gradoracle._oracle.answer import oracle


class Errors(NamedTuple):
    """The checked elements of one array that are neither 0 nor on a kink."""

    in_sigmas: np.ndarray
    one_rounding: np.ndarray
    """The unit roundoff times the reference, also in units of σ."""

    @property
    def rms(self):
        return float(np.sqrt(np.mean(self.in_sigmas**2)))

    @property
    def slack(self):
        """How many times σ exceeds both the real error and a single rounding."""
        return 1 / max(self.rms, float(np.sqrt(np.mean(self.one_rounding**2))))


@np.errstate(all="ignore")
def errors(op, inputs, framework, candidate=None, **options):
    """The errors of every value and gradient that the framework supports, by part."""
    adapter = adapter_for(candidate, framework, inputs, None)
    case, definition, _ = prepare(as_op(op), inputs, adapter=adapter, **options)
    source = oracle(definition, case)
    runs = observe(case, source.shapes, Candidate(adapter, case, candidate=candidate))
    targets, found = source.whole(case.claimed).main.targets, {}
    for part, got in runs.main.items():
        if got is not None:
            format, target = case.format_of(part), targets[part]
            measured, size = (
                Window(target, widen(got), format.largest, got.shape),
                abs(target.value).ravel(),
            )
            used = measured.checked & ~np.asarray(measured.on_kink) & (size > format.floor)
            if used.any():
                unit = format.unit * size / measured.sigma
                found[part] = Errors(measured.ratio[used], unit[used])
    return found
