"""The table in docs/frameworks.md says what the adapters do."""

import re
from pathlib import Path

import pytest

from tests.adapters.adapters import BUILT_IN, load

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "mxnet-1.6.0"])
def test_the_row_is_true(name):
    adapter = load(name)
    row = re.search(rf"^\| `{adapter.name}` \|.*", PAGE.read_text(encoding="utf-8"), re.M)[0]
    count, _, modes, *dtypes = row.split("|")[3:-1]
    assert int(count) == len(adapter.operators)
    assert ("forward" in modes) == BUILT_IN[name].forward
    assert re.findall(r"\w+", " ".join(dtypes)) == list(adapter.dtypes)
