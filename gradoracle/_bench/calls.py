"""The functions that are timed. Each returns NumPy arrays, so the time includes a GPU's work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import gradoracle
from gradoracle._bench.plan import load_op, own_frameworks
from gradoracle._bench.rows import JITTED, ORACLE, Row, Work
from gradoracle._core.arrays import to_data
from gradoracle.adapters._load import load_candidate
from gradoracle.adapters.base import Job, Unsupported

Call = Callable[[], list[np.ndarray]]


def make_call(row: Row, work: Work, device: str | None) -> Call:
    """A function that gives the gradients of the row's order, for each input in `wrt`."""
    if row.framework == ORACLE:
        return partial(_oracle, load_op(work.op), work, row.order, device)
    adapter = _adapter(row, device)
    ones = (np.ones(work.inputs[0].shape),)
    vectors = (work.cotangents or (ones, *[ones * len(work.wrt)] * (row.order - 1)))[: row.order]
    job = Job(
        _function(row, work) or work.op,
        list(map(to_data, _in_dtype(work, work.inputs))),
        _params(row, work),
        work.wrt,
        [list(map(to_data, _in_dtype(work, entry))) for entry in vectors],
    )
    if row.framework == JITTED:
        return _jitted(adapter, job)

    def call() -> list[np.ndarray]:
        return [
            np.zeros(work.inputs[i].shape) if gradient is None else gradient.values
            for i, gradient in zip(work.wrt, adapter.evaluate(job))
        ]

    return call


def judge(row: Row, work: Work, device: str | None) -> gradoracle.Report:
    """Check what a row times, on the same inputs and cotangents."""
    adapter, candidate = _adapter(row, device), _function(row, work)
    if row.framework == JITTED:
        import jax

        compiled = jax.jit(partial(candidate or adapter.operators[work.op], **_params(row, work)))
        candidate = lambda *inputs, **_: compiled(*inputs)  # noqa: E731
    return gradoracle.compare(
        load_op(work.op),
        _in_dtype(work, work.inputs),
        candidate=candidate,
        framework=adapter,
        order=row.order,
        params=work.params,
        cotangents=work.cotangents and work.cotangents[: row.order],
        seed=0,
        in_place=work.in_place,
    )


def _function(row: Row, work: Work) -> Any:
    """The user's kernel or definition. None stands for the framework's own operator."""
    if row.candidate or ":" not in work.op:
        return load_candidate(row.candidate)
    if row.framework not in own_frameworks(op := load_op(work.op)):
        raise Unsupported(f"the definition is not written in {row.framework}")
    return op.function


def _adapter(row: Row, device: str | None) -> gradoracle.Adapter:
    try:
        name = "jax" if row.framework == JITTED else row.framework
        return gradoracle.adapter(name, device=device)
    except ValueError as error:
        raise Unsupported(str(error)) from error


def _params(row: Row, work: Work) -> dict[str, Any]:
    """As in `compare`, only a framework's own operator is given the definition's defaults."""
    return work.params if row.candidate else {**(work.defaults or {}), **work.params}


def _in_dtype(work: Work, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [x.astype(work.dtype, copy=False) if x.dtype == np.float64 else x for x in arrays]


def _oracle(op: gradoracle.Op, work: Work, order: int, device: str | None) -> list[np.ndarray]:
    try:
        found = gradoracle.reference(
            op,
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
    """A job's function under nested `jax.vjp`, compiled as a whole."""
    import jax

    if isinstance(job.function, str) and job.function not in adapter.operators:
        raise Unsupported(f"jax has no operator for {job.function}")
    operator = adapter._caller(job)

    @jax.jit
    def gradients(inputs: list[Any], vectors: list[list[Any]]) -> list[Any]:
        def pulled(lower: Any, vector: Sequence[Any], varied: list[Any]) -> list[Any]:
            return list(adapter.vjp(lower, varied, list(vector), False))

        function: Any = adapter._varying(job, operator, inputs)
        for vector in vectors:
            function = partial(pulled, function, vector)
        return function([inputs[i] for i in job.wrt])

    def call() -> list[np.ndarray]:
        with adapter.context(job):
            arrays = [list(map(adapter.array, entry)) for entry in (job.inputs, *job.vectors)]
            return [np.asarray(gradient) for gradient in gradients(arrays[0], arrays[1:])]

    return call
