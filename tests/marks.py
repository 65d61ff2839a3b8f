"""Keep CI short: it runs some of a test's cases, and `-m exhaustive` runs the rest."""

import pytest


def one_in(count, values, first=0):
    """The values as parameters, of which all but every `count`-th are exhaustive."""
    return [
        x if k % count == first else pytest.param(x, marks=pytest.mark.exhaustive)
        for k, x in enumerate(values)
    ]
