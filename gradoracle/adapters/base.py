"""What an adapter provides, and how any order is built from its one VJP and JVP.

This file also runs in interpreters that have only Python 3.9, an old NumPy and one framework.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ._load import load_candidate, load_object
from ._refusals import refusal, wrong_result
from ._training import MIXED, Outcome, Usage, leaves, train_by_evaluating

Function = Callable[[list[Any]], list[Any]]

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FLOATING = re.compile("float|complex|half|double")


class Unsupported(Exception):
    """The framework declines this operator, order, mode or dtype."""


class Data(NamedTuple):
    """An array on its way into or out of a framework."""

    values: Any
    """The elements in NumPy. For bfloat16, which NumPy lacks, the same numbers as float32. An
    adapter with the usage "dlpack" may instead get a JAX array, and give one of its own."""
    dtype: str
    strides: tuple[int, ...] | None = None
    """The layout, counted in elements. None is row-major."""
    device: str | None = None
    """None is the adapter's device."""

    @property
    def floating(self) -> bool:
        """Whether the dtype is real or complex floating point."""
        return "float" in self.dtype or "complex" in self.dtype


class Job(NamedTuple):
    """A request for one derivative, of one order, at given inputs."""

    function: str | Callable[..., Any]
    """A catalogue name, for the framework's own operator, or a candidate, or "module:function"."""
    inputs: Sequence[Data]
    params: Mapping[str, Any]
    wrt: Sequence[int] = ()
    vectors: Sequence[Sequence[Data]] = ()
    """The cotangents or tangents, as one list for each order. In reverse mode the first list has
    one array per output. Every other list has one array per input in `wrt`."""
    forward: int | None = None
    """None for reverse mode. In forward mode, the input that the first order is taken along."""
    conjugate: bool = False
    """Whether complex gradients are wanted in PyTorch's convention rather than JAX's."""
    shared: tuple[int, str] | None = None
    """A number of elements and a device. Larger results are wanted there, as `share` gives them."""


class Adapter:
    """A framework, as gradoracle sees it. Subclasses give `array`, `data` and `vjp`."""

    name: str
    device: str | None = None
    python: str | None = None
    """The other interpreter that the framework runs in, if any."""
    operators: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    """The framework's own operators by catalogue name, called as `operator(*inputs, **params)`."""
    compositions: ClassVar[frozenset[str]] = frozenset()
    """Those of `operators` that the framework lacks, and that the adapter composes of others."""
    dtypes: Sequence[str] = ("bfloat16", "float16", "float32", "float64")
    conjugate = False
    """Whether the framework's complex VJPs are the conjugates of JAX's."""
    strided = False
    """Whether `array` honours `Data.strides`."""
    eager = False
    """Whether `data` can read the outputs that `vjp` got from its function, afterwards."""
    declines: str | None = None
    """A regular expression for the framework's error messages that mean "not supported"."""
    lacks_derivative: str | None = None
    """The same for messages that mean so only above order 1 or in forward mode."""
    usages: frozenset[str] = frozenset({"aliased", "frozen", "interleaved", "mixed", "unused"})
    """The ways of calling that this adapter serves. With "bits", bfloat16 may come as 2 bytes.
    With "dlpack", it has `share`, and `array` also takes a JAX array."""
    _array_types: ClassVar[tuple[type, ...]] = (object,)
    """What a candidate may return, alone or in containers."""

    def __init_subclass__(cls) -> None:
        # An inherited `train` would bypass the methods that a subclass replaces.
        replaced = {"array", "data", "vjp", "evaluate", "_derive"} & set(vars(cls))
        if replaced and "train" not in vars(cls):
            cls.train, cls.raw = Adapter.train, Adapter.raw  # type: ignore[method-assign]
            cls.eager = vars(cls).get("eager", False)
            cls._array_types = vars(cls).get("_array_types", (object,))
            cls.usages &= Adapter.usages - ({"mixed"} if "evaluate" in replaced else set())

    def __init__(self, device: str | None = None) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"the {self.name} adapter runs on the CPU only, not on {device!r}")
        self.device = device

    def __repr__(self) -> str:
        return f"<gradoracle.Adapter {self.name}>"

    def array(self, data: Data) -> Any:
        """A new array of the framework's, which shares no memory with `data`."""
        raise NotImplementedError

    def data(self, array: Any) -> Data:
        """The elements of one of the framework's arrays."""
        raise NotImplementedError

    def raw(self, array: Any) -> Data:
        """As `data`, but bfloat16 may stay as its bits in uint16, which saves converting it."""
        return self.data(array)

    def share(self, array: Any, device: str) -> Data:
        """A contiguous copy of an array that JAX can take by DLPack, for use on JAX's `device`."""
        raise NotImplementedError

    def is_floating(self, array: Any) -> bool:
        """Whether an output, which may be a tracer, is differentiated."""
        return bool(_FLOATING.search(str(array.dtype)))

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        """The gradient of Σ ⟨function(primals), cotangents⟩ for each primal, or None for zero.

        With `nested`, an outer call will differentiate the result.
        """
        raise NotImplementedError

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        """The derivative of each output along `tangents`. `nested` is set from order 2 up."""
        raise Unsupported(f"{self.name} has no forward mode")

    def conj(self, array: Any) -> Any:
        """The differentiable complex conjugate."""
        return array.conj()

    def context(self, job: Job) -> AbstractContextManager[Any]:
        """A context manager for the settings that a job needs. It restores them afterwards."""
        return nullcontext()

    def notes(self) -> list[str]:
        """Settings of the framework that a report should name."""
        return []

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        """The narrower arithmetic that the framework's settings allow a job, mildest first.

        Each entry is a `precision` as text, such as "matmul=tf32", and a clause that says why.
        A check assumes all of them.
        """
        return []

    def evaluate(self, job: Job) -> list[Data | None]:
        """Run a job, and return its highest order alone.

        Order 0 and forward mode give one array for each floating output. Reverse mode gives one
        for each of `wrt` and, from order 2, one more for each output's cotangent.
        """
        with self._running(job) as job:
            return [
                None if y is None else self._shared(job, y) or self.data(y)
                for y in self._derive(job)
            ]

    def _shared(self, job: Job, array: Any) -> Data | None:
        """A result as `share` gives it, if the job wants it so."""
        if job.shared and math.prod(array.shape) > job.shared[0]:
            return self.share(array, job.shared[1])
        return None

    def train(self, job: Job, usage: Usage) -> list[Outcome]:
        """Run the first order in the ways that `usages` lists, and return each step's outcome."""
        loaded = load_candidate(job.function)
        return train_by_evaluating(self, job._replace(function=loaded), usage)

    @contextmanager
    def _running(self, job: Job) -> Iterator[Job]:
        """Load a job's function, enter its context, and turn a refusal into `Unsupported`."""
        job = job._replace(function=load_candidate(job.function))
        for x in job.inputs:
            if x.floating and x.dtype not in self.dtypes:
                raise Unsupported(f"{self.name} has no {x.dtype}")
        if isinstance(job.function, str) and job.function not in self.operators:
            raise Unsupported(f"{self.name} has no operator for {job.function}")
        try:
            with self.context(job):
                yield job
        except Exception as error:
            if reason := refusal(self, job, error):
                raise Unsupported(reason) from error
            raise

    def _caller(self, job: Job) -> Callable[[Sequence[Any]], list[Any]]:
        """A job's function, from a list of all inputs to a list of all outputs."""
        call = self.operators[job.function] if isinstance(job.function, str) else job.function

        def outputs(inputs: Sequence[Any]) -> list[Any]:
            found = leaves(result := call(*inputs, **job.params))
            strangers = [y for y in found if not isinstance(y, self._array_types)]
            if strangers or not found:
                raise TypeError(wrong_result(self.name, strangers[0] if strangers else result))
            return found

        return outputs

    def _derive(self, job: Job) -> Sequence[Any]:
        call, inputs = self._caller(job), [self.array(x) for x in job.inputs]
        vectors = [[self.array(v) for v in entry] for entry in job.vectors]

        def function(varied: list[Any]) -> list[Any]:
            given = dict(zip(job.wrt, varied))
            outputs = call([given.get(i, x) for i, x in enumerate(inputs)])
            return [y for y in outputs if self.is_floating(y)]

        varied = [inputs[i] for i in job.wrt]
        if not vectors:
            return function(varied)
        if job.forward not in (None, MIXED):
            return self._forward(job, function, vectors, varied)
        return self._reverse(job, function, vectors, [*varied, *vectors[0]])

    def _reverse(self, job: Job, function: Function, vectors: list, primals: list) -> list[Any]:
        """Order k is the VJP of order k − 1. `primals` ends with the first cotangents."""
        count = len(job.wrt)

        def previous_order(primals: list[Any]) -> list[Any]:
            gradients = self._reverse(job, function, vectors[:-1], primals)[:count]
            return [
                self._zeros(job.inputs[i]) if g is None else g for i, g in zip(job.wrt, gradients)
            ]

        def to_convention(arrays: Sequence[Any]) -> list[Any]:
            if job.conjugate == self.conjugate:
                return list(arrays)
            return [
                self.conj(x) if x is not None and "complex" in str(x.dtype) else x for x in arrays
            ]

        nested = len(vectors) < len(job.vectors)
        if job.forward == MIXED and not nested:
            heads = primals[count:]
            return list(
                self.jvp(lambda x: previous_order(x + heads), primals[:count], vectors[-1], False)
            )
        if len(vectors) == 1:
            return to_convention(
                self.vjp(function, primals[:count], to_convention(primals[count:]), nested)
            )
        return to_convention(self.vjp(previous_order, primals, to_convention(vectors[-1]), nested))

    def _forward(self, job: Job, function: Function, vectors: list, varied: list) -> list[Any]:
        nested = len(job.vectors) > 1
        if len(vectors) > 1:

            def previous_order(varied: list[Any]) -> list[Any]:
                return self._forward(job, function, vectors[:-1], varied)

            return list(self.jvp(previous_order, varied, vectors[-1], nested))
        k = list(job.wrt).index(job.forward)  # type: ignore[arg-type]

        def along(moved: list[Any]) -> list[Any]:
            return function([*varied[:k], *moved, *varied[k + 1 :]])

        return list(self.jvp(along, [varied[k]], [vectors[0][k]], nested))

    def _zeros(self, like: Data) -> Any:
        return self.array(
            Data(np.zeros(like.values.shape, like.values.dtype), like.dtype, device=like.device)
        )


def make_adapter(target: str, device: str | None) -> Adapter:
    """An instance of the adapter class named "module:Class"."""
    cls = load_object(target)
    if not (isinstance(cls, type) and issubclass(cls, Adapter)):
        raise TypeError(f"{target} is not a subclass of gradoracle.Adapter")
    if not isinstance(getattr(made := cls(device), "name", None), str):
        raise TypeError(f"the adapter {target} has no name")
    return made


def storage(data: Data) -> np.ndarray:
    """A flat buffer that holds the elements at `data.strides`.

    It is as long as a dense array, and its gaps hold other numbers, so a kernel that ignores the
    strides reads wrong values, always the same ones, and never runs off the end.
    """
    values, strides = data.values, data.strides
    assert strides is not None
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    buffer = np.full(max(span, values.size), 3 if data.floating else 0, values.dtype)
    if values.size:
        _strided(buffer, values.shape, strides)[...] = values
    return buffer


def _strided(buffer: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    steps = [stride * buffer.itemsize for stride in strides]
    return np.ndarray(shape, buffer.dtype, buffer.view(np.uint8).data, strides=steps)


def as_numpy(data: Data, dtype: np.dtype) -> np.ndarray:
    """Copy `data` into a NumPy array of this dtype, laid out with `data.strides`."""
    if not data.strides:
        return np.array(data.values, dtype, order="C")
    return _strided(storage(data).astype(dtype, copy=False), data.values.shape, data.strides)


def as_data(values: np.ndarray, device: str | None = None) -> Data:
    """Wrap a NumPy array, which may be in the bfloat16 or a float8 of `ml_dtypes`."""
    dtype = dtype_name(values.dtype)
    held = values.astype(np.float32) if dtype in ("bfloat16", *FLOAT8) else values
    return Data(held, dtype, None, device)


@lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, cached because NumPy builds the string anew on every access."""
    return dtype.name
