"""JAX's caches stay bounded under ever new shapes, and the caller's own stay whole."""

import gc
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

import gradoracle
from gradoracle._graph import caches, evaluate, jax_compat


def visit(sizes):
    for size in sizes:
        gradoracle.reference(lambda x: jnp.sin(x).sum(), [np.ones(size)])


def traces_of(sizes):
    gc.collect()
    jaxprs = [found for found in gc.get_objects() if type(found) is Jaxpr]
    return sum(any(v.aval.shape in [(n,) for n in sizes] for v in j.invars) for j in jaxprs)


def test_old_shapes_are_forgotten_and_the_callers_function_is_not(monkeypatch):
    traced = []
    own = jax.jit(lambda x: traced.append(x) or jnp.sin(x))
    own(1.0)
    early = range(7001, 7006)
    monkeypatch.setattr(caches, "LIMIT", 10**6)
    visit(early)
    assert traces_of(early) >= len(early)

    monkeypatch.setattr(caches, "LIMIT", 8)
    visit(range(7101, 7111))
    assert traces_of(early) == 0
    own(2.0)
    assert len(traced) == 1


def test_nothing_keeps_a_shape_that_only_the_bounded_caches_held(monkeypatch):
    monkeypatch.setattr(caches, "LIMIT", 8)
    sizes = range(7201, 7206)
    visit(sizes)
    visit(range(7301, 7311))
    jax.clear_caches()
    evaluate._vectorised.cache_clear()
    gc.collect()
    shapes = {found.shape for found in gc.get_objects() if type(found) is jax.core.ShapedArray}
    assert shapes and not shapes & {(n,) for n in sizes}


def test_a_tuple_that_is_being_built_is_left_alone(monkeypatch):
    """Python raises if anything holds such a tuple when it grows, as another thread may let it."""
    monkeypatch.setattr(caches, "LIMIT", 0)
    entered, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (sys.settrace(pause), caches.limit_caches(object())))

    def pause(frame, event, _):
        if frame.f_code.co_filename != jax_compat.__file__:
            return None
        if event == "line" and "found" in frame.f_locals:  # The search has begun to give results.
            entered.set()
            release.wait(60)
        return pause

    def items():
        thread.start()
        assert entered.wait(60)
        yield from range(100)

    try:
        assert tuple(items()) == tuple(range(100))
    finally:
        release.set()
        thread.join()
