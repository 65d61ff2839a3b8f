"""The routes that a large problem takes, forced on small ones by lowering the sizes that choose."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from gradoracle._core import arrays, blocks
from gradoracle._oracle import constants, effort

_QUICK = [
    (constants, "QUICK_BUDGET", 0),
    (constants, "QUICK_RUNS", (2, 0)),
    (constants, "THOROUGH_RUNS", (8, 0)),
]
_IN_NUMPY = [(effort, "_compiling_pays", lambda *_: False)]
_TILES = [(blocks, "COMPILED_BLOCK", 12), (constants, "MIN_TILED_STEP", 0)]
_IN_JAX = [(arrays, "LARGE", 0), (arrays, "SMALL", 1)]

ROUTES = {
    "quick": _QUICK + _IN_NUMPY,
    "tiled": _QUICK + _IN_NUMPY + _TILES,
    "compiled": _QUICK + _IN_JAX,
    "second device": _QUICK + _IN_JAX + _TILES,
}
DEVICES = {"second device": "cpu:1"}


@contextmanager
def forced(route, **sizes):
    """Send every check down a route, and give the options that `compare` needs for it."""
    settings = [*ROUTES[route], *((blocks, name, size) for name, size in sizes.items())]
    with ExitStack() as stack:
        for module, name, value in settings:
            stack.enter_context(patch.object(module, name, value))
        yield {"device": DEVICES.get(route)}
