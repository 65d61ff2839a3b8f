"""TVM Relax. A candidate takes Relax variables and returns an expression, or several.

Nothing runs eagerly: each order is a Relax function, made from the one below by the `Gradient`
pass and compiled for LLVM.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from ._tables import (
    Operator,
    named,
)
from .base import Adapter, Data, Job, Unsupported

_BUILDS_KEPT = 64
_BUILDING = threading.Lock()  # TVM keeps one stack of block builders for the whole process.


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(int, x.ty.shape))


def _like(x: Any, value: float) -> Any:
    return relax.const(value, str(x.ty.dtype))


def _pair(value: Any) -> list[int]:
    return np.broadcast_to(value, 2).tolist()


def _emit(expression: Any) -> Any:
    return relax.BlockBuilder.current().emit(expression)


def _var(x: Any, axis: Any, keepdims: bool, correction: float) -> Any:
    y = _emit(op.variance(x, axis, keepdims))
    count = math.prod(_shape(x)) // max(math.prod(_shape(y)), 1)
    return y * _like(x, count) / _like(x, max(count - correction, 0)) if correction else y


def _cumsum(x: Any, axis: int | None, exclusive: bool, reverse: bool) -> Any:
    if reverse:
        raise Unsupported("Relax's cumsum has no reverse")
    return op.cumsum(x, axis, exclusive=exclusive)


def _take(x: Any, indices: Any, axis: int | None) -> Any:
    """Relax's gradient reads and writes out of bounds unless axis and indices count from 0."""
    if axis is None:
        x, axis = _emit(op.reshape(x, (math.prod(_shape(x)),))), 0
    shape, axis = _shape(x), axis % x.ty.ndim
    rows = op.take(x, op.floor_mod(op.flatten(indices), _like(indices, shape[axis])), axis, "clip")
    full = (*shape[:axis], *_shape(indices), *shape[axis + 1 :])
    return rows if indices.ty.ndim == 1 else op.reshape(rows, full)


def _embedding(indices: Any, weight: Any, padding_idx: int | None) -> Any:
    if padding_idx is not None:
        raise Unsupported("Relax's take has no padding_idx")
    return _take(weight, indices, 0)


def _cross_entropy(x: Any, target: Any, *weight: Any, label_smoothing: float, **rest: Any) -> Any:
    logs = op.nn.log_softmax(x, min(1, x.ty.ndim - 1))
    if label_smoothing:
        raise Unsupported("Relax has no label smoothing")
    if "int" in str(target.ty.dtype):
        return op.nn.nll_loss(logs, target, *weight, **rest)
    if weight or rest["reduction"] != "mean" or x.ty.ndim > 2:
        raise Unsupported("Relax's cross entropy of probabilities is a plain mean over rows")
    return op.nn.cross_entropy_with_logits(logs, target)


def _batched(function: Operator) -> Operator:
    """Relax's images have exactly four axes, and the catalogue's any number of leading ones."""

    def call(x: Any, *arrays: Any, **params: Any) -> Any:
        shape = _shape(x)
        if len(shape) == 4:
            return function(x, *arrays, **params)
        images = _emit(op.reshape(x, (math.prod(shape[:-3]), *(1, *shape)[-3:])))
        y = _emit(function(images, *arrays, **params))
        return op.reshape(y, (*shape[:-3], *_shape(y)[1:][-len(shape) :]))

    return call


def _conv2d(
    x: Any, weight: Any, bias: Any = None, *, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    if padding == "same":
        sizes = zip(_shape(x)[2:], _shape(weight)[2:], _pair(stride), _pair(dilation))
        totals = [max(d * (k - 1) - (n - 1) % s, 0) for n, k, s, d in sizes]
        pads = [t // 2 for t in totals] + [t - t // 2 for t in totals]
    else:
        pads = _pair(0 if padding == "valid" else padding)
    y = op.nn.conv2d(x, weight, _pair(stride), pads, _pair(dilation), groups)
    return y if bias is None else y + op.reshape(bias, (*_shape(bias), 1, 1))


def _pool(function: Operator) -> Operator:
    def pool(
        x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1, **rest: Any
    ) -> Any:
        sizes = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
        return function(x, *sizes, **rest)

    return _batched(pool)


OPERATORS: dict[str, Operator] = {
    # Elementwise
    **named(op, "abs cos exp log negative sigmoid sin sqrt tanh add subtract multiply"),
    **named(op, "divide power maximum minimum where astype full_like"),
    **named(op.nn, "relu silu"),
    "masked_fill": lambda x, mask, value: op.where(mask, op.full_like(x, _like(x, value)), x),
    # Reductions
    **named(op, "mean sum"),
    "cumsum": _cumsum,
    "var": _var,
    # Shapes and indexing
    **named(op, "broadcast_to expand_dims split triu"),
    "concatenate": lambda *arrays, axis: op.concat(arrays, axis),
    "embedding": _embedding,
    "reshape": lambda x, shape: op.reshape(x, np.ravel(shape).tolist()),
    "take": _take,
    "transpose": op.permute_dims,
    # Layers and losses
    **named(op, "linear matmul"),
    **named(op.nn, "softmax log_softmax nll_loss"),
    "avg_pool2d": _pool(op.nn.avg_pool2d),
    "conv2d": _batched(_conv2d),
    "cross_entropy": _cross_entropy,
    "dot": op.matmul,
    "max_pool2d": _pool(op.nn.max_pool2d),
}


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
    variable = _emit(result)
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
