"""TVM Relax. A candidate takes Relax variables and returns an expression, or several.

Nothing runs eagerly: each order is a Relax function, made from the one below by the `Gradient`
pass and compiled for LLVM.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from ._tvm_operators import OPERATORS, emit
from .base import Adapter, Data, Job, Unsupported

_BUILDS_KEPT = 64
_BUILDING = threading.Lock()  # TVM keeps one stack of block builders for the whole process.


class _Program:
    """A Relax function, equal to any other with the same structure and constants."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __hash__(self) -> int:
        return tvm_ffi.structural_hash(self.function)

    def __eq__(self, other: Any) -> bool:
        return tvm_ffi.structural_equal(self.function, other.function)


def _floating(result: Any) -> list[Any]:
    """A variable for each floating tensor in a candidate's result."""
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in _floating(item)]
    if not isinstance(result, relax.Expr):
        raise TypeError(f"a candidate for TVM returns Relax expressions, not {result!r:.60}")
    variable = emit(result)
    if isinstance(variable.ty, relax.TupleType):
        return _floating([relax.TupleGetItem(variable, k) for k in range(len(variable.ty.fields))])
    return [variable] if "float" in str(variable.ty.dtype) else []


def _function(parameters: Sequence[Any], body: Callable[[], Any], below: Any = None) -> Any:
    """The function that runs the bindings of `below`, and returns what `body` makes."""
    builder = relax.BlockBuilder()
    with builder.function("main", list(parameters)):
        with builder.dataflow():
            for block in below.body.blocks if below else ():
                for binding in block.bindings:
                    builder.emit_normalized(binding)
            made = body()
            listed = isinstance(made, list)
            result = [*map(builder.emit_output, made)] if listed else builder.emit_output(made)
        builder.emit_func_output(result)
    return builder.get()["main"]


def _adjoint(below: Any, outputs: Sequence[Any], vectors: range, wrt: Sequence[int]) -> Any:
    """The gradient of the scalar Σ ⟨outputs, vectors⟩. `vectors` and `wrt` index the parameters."""

    def total() -> Any:
        terms = [op.sum(y * below.params[k]) for y, k in zip(outputs, vectors)]
        if len({str(y.ty.dtype) for y in outputs[: len(vectors)]}) > 1:
            terms = [op.astype(term, "float64") for term in terms]
        return functools.reduce(op.add, terms)

    scalar = _function(below.params, total, below)
    gradient = relax.transform.Gradient("main", [scalar.params[k] for k in wrt])
    return gradient(tvm.IRModule({"main": scalar}))["main_adjoint"]


@functools.lru_cache(_BUILDS_KEPT)
def _build(program: _Program, wrt: tuple[int, ...], vectors: tuple[range, ...]) -> Any:
    """The compiled derivative. `vectors` has, for each order, the positions of its cotangents."""
    function = program.function
    outputs = list(function.body.body.fields)
    for order, positions in enumerate(vectors, 1):
        heads = vectors[0] if order == len(vectors) > 1 else ()
        function = _adjoint(function, outputs, positions, [*wrt, *heads])
        outputs = list(function.body.body.fields[1].fields)
    module = tvm.IRModule({"main": _function(function.params, lambda: outputs, function)})
    executable = tvm.compile(relax.transform.DeadCodeElimination()(module), "llvm")
    return relax.VirtualMachine(executable, tvm.cpu())


class Tvm(Adapter):
    name = "tvm"
    operators = OPERATORS
    dtypes = ("float16", "float32", "float64")
    usages = frozenset({"aliased", "frozen"})
    declines = (
        r"FPrimalGradient has not been registered|CodeGenVM cannot handle this intrinsic"
        r"|only support \w+ \w+ layout"
    )

    def array(self, data: Data) -> Any:
        return tvm.runtime.tensor(np.array(data.values, order="C"))

    def data(self, array: Any) -> Data:
        return Data(array.numpy(), str(array.dtype))

    def _derive(self, job: Job) -> Sequence[Any]:
        if job.forward is not None:
            raise Unsupported("tvm has no forward mode")
        call = self.operators[job.function] if isinstance(job.function, str) else job.function
        arrays, vectors = list(job.inputs), []
        for entry in job.vectors:
            vectors.append(range(len(arrays), len(arrays) + len(entry)))
            arrays += entry
        variables = [
            relax.Var(f"x{k}", relax.TensorType(x.values.shape, x.dtype))
            for k, x in enumerate(arrays)
        ]
        inputs = variables[: len(job.inputs)]
        with _BUILDING:
            forward = _function(variables, lambda: _floating(call(*inputs, **job.params)))
            machine = _build(_Program(forward), tuple(job.wrt), tuple(vectors))
            return list(machine["main"](*map(self.array, arrays)))
