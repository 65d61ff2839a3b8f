"""The faults of other libraries in docs/faults-found.toml, each shown without gradoracle."""

import pytest

from tests.search.faults import KERNEL_LIBRARIES, cases, confirm


@pytest.mark.parametrize(("library", "fault"), cases(KERNEL_LIBRARIES))
def test_the_reproducer_needs_only_its_library(library, fault):
    pytest.importorskip(library)
    confirm(library, fault)
