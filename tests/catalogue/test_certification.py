"""The quick tier. `python -m tests.catalogue` runs the full one."""

import pytest

from gradoracle._catalogue import catalogue
from tests.catalogue import certifiers


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue())
def test_reference_agrees_with_mpmath(name):
    assert name in certifiers(), f"{name} has no certification; see docs/contributing.md"
    certifiers()[name](name, False)


def test_only_catalogue_operators_are_certified():
    assert set(certifiers()) <= set(catalogue())
