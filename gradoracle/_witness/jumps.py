"""Tell from outside whether a function iterates until a tolerance is met, and estimate that.

Such a function jumps by the size of its last step wherever the number of its steps changes.
"""

from collections.abc import Callable, Sequence

import numpy as np

_POINTS, _ORDER, _ZOOMS = 41, 8, 5
_JUMP_IN_DIFFERENCES = 35
"""A jump of 1 makes the differences of order 8 at most this large."""
_SMALLEST, _LARGEST = 1e-13, 1e-4
"""A smaller jump is rounding, and a larger one is part of what the function means."""
_ERROR_PER_JUMP = 300
"""A derivative converges more slowly than a value: by about n / (1 − ρ), for n steps at rate ρ."""


def gradient_error(
    run: Callable[[Sequence[np.ndarray]], list[np.ndarray]],
    inputs: Sequence[np.ndarray],
    wrt: Sequence[int],
) -> float:
    """Scale the inputs by up to a half, and zoom in on the roughest place. 0 if it is no jump."""

    def outputs(factor: float) -> np.ndarray:
        moved = [np.asarray(x * factor) if i in wrt else x for i, x in enumerate(inputs)]
        return np.concatenate([y.ravel() for y in run(moved)])

    low, high, sizes = 0.5, 1.5, []
    for _ in range(_ZOOMS):
        factors = np.linspace(low, high, _POINTS)
        try:
            values = np.stack(list(map(outputs, factors)))
        except Exception:  # That is outside its domain, so stay nearer.
            low, high = (3 + low) / 4, (3 + high) / 4
            continue
        roughness = np.nan_to_num(abs(np.diff(values, _ORDER, 0)), posinf=0.0).max(1, initial=0.0)
        worst = int(roughness.argmax())
        sizes.append(roughness[worst] / _JUMP_IN_DIFFERENCES / np.nanmax(abs(values)))
        low, high = factors[worst], factors[worst + _ORDER]
    # Each zoom shrinks a kink fivefold, and anything smooth far more.
    if len(sizes) > 1 and sizes[-1] > sizes[-2] / 2 and _SMALLEST < sizes[-1] < _LARGEST:
        return _ERROR_PER_JUMP * sizes[-1]
    return 0.0
