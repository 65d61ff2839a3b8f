"""The functions that are timed. Each returns NumPy arrays, so the time includes a GPU's work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import gradoracle
from gradoracle._bench.rows import JITTED, ORACLE, Work
from gradoracle._core.arrays import to_data
from gradoracle.adapters.base import Job, Unsupported

Call = Callable[[], list[np.ndarray]]


def make_call(framework: str, work: Work, order: int, device: str | None) -> Call:
    """A function that gives the gradients of one order, for each input in `wrt`."""
    if framework == ORACLE:
        return partial(_oracle, work, order, device)
    try:
        adapter = gradoracle.adapter("jax" if framework == JITTED else framework, device=device)
    except ValueError as error:
        raise Unsupported(str(error)) from error
    ones = (np.ones(work.inputs[0].shape),)
    vectors = (work.cotangents or (ones, *[ones * len(work.wrt)] * (order - 1)))[:order]
    job = Job(
        work.op,
        [to_data(x) for x in work.inputs],
        work.params,
        work.wrt,
        [[to_data(v) for v in entry] for entry in vectors],
    )
    if framework == JITTED:
        return _jitted(adapter, job)

    def call() -> list[np.ndarray]:
        return [
            np.zeros(work.inputs[i].shape) if gradient is None else gradient.values
            for i, gradient in zip(work.wrt, adapter.evaluate(job))
        ]

    return call


def _oracle(work: Work, order: int, device: str | None) -> list[np.ndarray]:
    try:
        found = gradoracle.reference(
            work.op,
            work.inputs,
            order=order,
            params=work.params,
            cotangents=work.cotangents and work.cotangents[:order],
            device=device,
        )
    except ValueError as error:
        raise Unsupported(str(error)) from error
    return [found.grad(order, i) for i in work.wrt]


def _jitted(adapter: gradoracle.Adapter, job: Job) -> Call:
    """JAX's own operator under nested `jax.vjp`, compiled as a whole."""
    import jax

    if not isinstance(job.function, str) or job.function not in adapter.operators:
        raise Unsupported(f"jax has no operator for {job.function}")
    operator = adapter.operators[job.function]

    @jax.jit
    def gradients(inputs: list[Any], vectors: list[list[Any]]) -> list[Any]:
        def outputs(varied: list[Any]) -> list[Any]:
            given = dict(zip(job.wrt, varied))
            result = operator(*(given.get(i, x) for i, x in enumerate(inputs)), **job.params)
            return list(filter(adapter.is_floating, jax.tree.leaves(result)))

        def pulled(lower: Any, vector: Sequence[Any], varied: list[Any]) -> list[Any]:
            return jax.vjp(lower, varied)[1](vector)[0]

        function: Any = outputs
        for vector in vectors:
            function = partial(pulled, function, vector)
        return function([inputs[i] for i in job.wrt])

    def call() -> list[np.ndarray]:
        with adapter.context(job):
            arrays = [list(map(adapter.array, entry)) for entry in (job.inputs, *job.vectors)]
            return [np.asarray(gradient) for gradient in gradients(arrays[0], arrays[1:])]

    return call
