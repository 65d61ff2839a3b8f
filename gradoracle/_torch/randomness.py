"""Save, seed and restore PyTorch's random generators, so that a function can be run again."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

RandomState = list[tuple[Any, Any]]
"""Random generators, each with a state that it had."""

LOCK = threading.RLock()
"""Held while something that belongs to the whole process, such as the random state, is changed."""


def random_state() -> RandomState:
    """The present state of PyTorch's default generators."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    return [(generator, generator.get_state()) for generator in generators]


def set_random_state(states: RandomState) -> None:
    """Put generators back, unseen by any recorder. One listed twice gets its first state."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for generator, state in reversed(states):
            generator.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Start PyTorch's random numbers from a seed, and leave the caller's as they were."""
    with LOCK:
        before = random_state()
        try:
            for generator, _ in before:
                generator.manual_seed(seed % 2**63)
            yield
        finally:
            set_random_state(before)
