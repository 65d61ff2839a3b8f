"""What an adapter provides, and how any order is built from its one VJP and JVP.

This file also runs in interpreters that have only Python 3.9, an old NumPy and one framework.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from ._jobs import JOINT, MIXED, MIXED_COTANGENT, Data, Job, Unsupported
from ._load import load_candidate, load_object
from ._refusals import FORWARD, refusal, stage, wrong_result
from ._training import (
    StepOutcome,
    TrainingStep,
    Usage,
    decoy,
    leaves,
    same_bits,
    scaled,
    with_aliases,
)

Function = Callable[[list[Any]], list[Any]]

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FLOATING = re.compile("float|complex|half|double")
_RAW = {"bits", "dlpack"}
_NATIVE = {"native", "accumulated", "batched", "checkpointed", "held", "shared", "undefined"}
_BYPASSING = {
    "array": {*_RAW, "offset"},
    "data": _RAW,
    "vjp": {*_RAW, *_NATIVE, "offset"},
    "evaluate": {*_RAW, *_NATIVE, "offset", "joint", "mixed", "batched_forward"},
}
"""For each method, the usages that go around it or ask more of it than is documented."""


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
    usages: frozenset[str] = frozenset(
        {"aliased", "frozen", "interleaved", "joint", "mixed", "unused"}
    )
    """The ways of calling that this class can serve. With "native", it has a `_train`. With "bits",
    bfloat16 may come as 2 bytes. With "dlpack", it has `share`, and `array` takes JAX's arrays."""
    _array_types: ClassVar[tuple[type, ...]] = (object,)
    """What a candidate may return, alone or in containers, unless a subclass replaces `data`."""

    def __init__(self, device: str | None = None) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"the {self.name} adapter runs on the CPU only, not on {device!r}")
        self.device = device

    def __repr__(self) -> str:
        return f"<gradoracle.Adapter {self.name}>"

    @cached_property
    def served(self) -> frozenset[str]:
        """`usages`, without those that would bypass a method which a subclass has replaced."""
        replaced = [name for name in _BYPASSING if self._replaces(name, "usages")]
        return self.usages.difference(*(_BYPASSING[name] for name in replaced))

    def _replaces(self, method: str, attribute: str) -> bool:
        """Whether a method is not that of the class which has set an attribute."""
        owner = next(base for base in type(self).__mro__ if attribute in vars(base))
        return getattr(type(self), method) is not getattr(owner, method, None)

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
        with self._running(job, len(job.vectors)) as job:
            return [
                None if y is None else self._shared(job, y) or self.data(y)
                for y in self._derive(job)
            ]

    def _shared(self, job: Job, array: Any) -> Data | None:
        """A result as `share` gives it, if the job wants it so."""
        if job.shared and math.prod(array.shape) > job.shared[0]:
            return self.share(array, job.shared[1])
        return None

    def train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        """Take the order after `job.vectors` in the ways that are `served`, once for each step."""
        if "native" not in self.served:
            job = job._replace(function=load_candidate(job.function))
            return [self._evaluated(job, usage, step) for step in usage.steps or [TrainingStep(())]]

        def converted(arrays: Sequence[Data | None]) -> list[Data | None]:
            return [x and self._converted(job, x) for x in arrays]

        steps = [step._replace(cotangents=converted(step.cotangents)) for step in usage.steps]
        with self._running(job, len(job.vectors) + 1) as job:
            outcomes = self._train(job, usage._replace(steps=steps))
        return [found._replace(gradients=converted(found.gradients)) for found in outcomes]

    def _train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        """`train` by the framework's own means, and in its convention for complex gradients."""
        raise NotImplementedError

    def _converted(self, job: Job, data: Data) -> Data:
        """Convert between the job's convention for complex gradients and the framework's."""
        same = job.conjugate == self.conjugate or "complex" not in data.dtype
        return data if same else data._replace(values=np.asarray(data.values.conj()))

    def _evaluated(self, job: Job, usage: Usage, step: TrainingStep) -> StepOutcome:
        """Serve one step by wrapping the function, so that `evaluate` alone runs it."""
        count, seen = len(job.inputs), list[Any]()
        unused = [k for k, v in enumerate(step.cotangents) if v is None]
        function: Any = job.function
        if unused and isinstance(function, str):
            function = self.operators[function]

        def wrapper(*arrays: Any, **params: Any) -> Any:
            result = function(*with_aliases(arrays[:count], usage.aliased), **params)
            seen[:] = leaves(result)
            if step.interleaved:
                with suppress(Exception):  # The other inputs may be outside the kernel's domain.
                    function(*arrays[count:], **params)
            if not unused:
                return result
            return [y for k, y in enumerate(filter(self.is_floating, seen)) if k not in unused]

        looks = (self.eager and step.values and not job.vectors) if usage.steps else usage.watched
        if callable(function) and (looks or unused or usage.aliased or step.interleaved):
            decoys = map(decoy, job.inputs) if step.interleaved else ()
            job = job._replace(function=wrapper, inputs=[*job.inputs, *decoys])
        if not usage.steps:
            values = [y for y in self.evaluate(job) if y is not None]
            return StepOutcome(values + [self.data(y) for y in seen if not self.is_floating(y)])
        given, made = [scaled(v, step.scale) for v in step.cotangents if v is not None], list[Any]()
        watched = usage.watched and step is usage.steps[0]
        job = job._replace(vectors=[*job.vectors, given], made=made if watched else None)
        gradients = [scaled(g, 1 / step.scale) for g in self.evaluate(job)]
        written = [
            ("cotangent", k)
            for k, (v, data) in enumerate(zip(made, given))
            if not same_bits(self.data(v).values, self.data(self.array(data)).values)
        ]
        values = [self.data(y) for y in seen if looks and self.is_floating(y)]
        return StepOutcome(values, gradients, written)

    def _lifted(self, job: Job, usage: Usage) -> tuple[Job, Function]:
        """The job and the function whose first order is the order after `job.vectors`.

        That function gives the gradients, and takes the first cotangents as further inputs.
        """
        call, count = self._caller(job), len(job.inputs)
        if not job.vectors:
            return job, call
        # `_reverse` keeps the graph of every order but the job's last.
        deeper = job._replace(vectors=[*job.vectors, ()])

        def gradients(arrays: Sequence[Any]) -> list[Any]:
            inputs, heads = list(arrays[:count]), list(arrays[count:])
            vectors = [heads, *(list(map(self.array, entry)) for entry in job.vectors[1:])]
            function, primals = self._varying(job, call, inputs), [inputs[i] for i in job.wrt]
            return self._gradients(deeper, function, vectors, primals + heads)

        heads = range(count, count + (0 if usage.frozen_cotangents else len(job.vectors[0])))
        lifted = job._replace(inputs=[*job.inputs, *job.vectors[0]], wrt=[*job.wrt, *heads])
        return lifted, gradients

    @contextmanager
    def _running(self, job: Job, order: int = 0) -> Iterator[Job]:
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
            lacks = self.lacks_derivative if order > 1 or job.forward is not None else None
            if reason := refusal(job, error, self.declines, lacks):
                raise Unsupported(reason) from error
            raise

    def _caller(self, job: Job) -> Callable[[Sequence[Any]], list[Any]]:
        """A job's function, from a list of all inputs to a list of all outputs."""
        call = self.operators[job.function] if isinstance(job.function, str) else job.function

        types = (object,) if self._replaces("data", "_array_types") else self._array_types

        def outputs(inputs: Sequence[Any]) -> list[Any]:
            with stage(FORWARD):
                found = leaves(result := call(*inputs, **job.params))
            strangers = [y for y in found if not isinstance(y, types)]
            if strangers or not found:
                raise TypeError(wrong_result(self.name, strangers[0] if strangers else result))
            return found

        return outputs

    def _varying(self, job: Job, call: Function, inputs: list[Any]) -> Function:
        """A function from the inputs in `job.wrt` to the floating outputs."""

        def function(varied: list[Any]) -> list[Any]:
            given = dict(zip(job.wrt, varied))
            outputs = call([given.get(i, x) for i, x in enumerate(inputs)])
            return [y for y in outputs if self.is_floating(y)]

        return function

    def _derive(self, job: Job) -> Sequence[Any]:
        call, inputs = self._caller(job), [self.array(x) for x in job.inputs]
        vectors = [[self.array(v) for v in entry] for entry in job.vectors]
        function, varied = self._varying(job, call, inputs), [inputs[i] for i in job.wrt]
        if not vectors:
            return function(varied)
        if job.made is not None:
            job.made.extend(vectors[-1])
        if job.forward is None:
            return self._reverse(job, function, vectors, [*varied, *vectors[0]])
        if job.forward not in (MIXED, MIXED_COTANGENT):
            return self._forward(job, function, vectors, varied)
        heads, tangents = vectors

        def gradients(moved: list[Any]) -> list[Any]:
            primals = [*moved, *heads] if job.forward == MIXED else [*varied, *moved]
            return self._gradients(job, function, [heads], primals)

        return self.jvp(gradients, varied if job.forward == MIXED else heads, tangents, False)

    def _gradients(self, job: Job, function: Function, vectors: list, primals: list) -> list[Any]:
        """What `_reverse` gives for the inputs, with zeros in place of None."""
        found = self._reverse(job, function, vectors, primals)
        return [self._zeros(job.inputs[i]) if g is None else g for i, g in zip(job.wrt, found)]

    def _reverse(self, job: Job, function: Function, vectors: list, primals: list) -> list[Any]:
        """Order k is the VJP of order k − 1. `primals` ends with the first cotangents."""

        def to_convention(arrays: Sequence[Any]) -> list[Any]:
            if job.conjugate == self.conjugate:
                return list(arrays)
            return [
                self.conj(x) if x is not None and "complex" in str(x.dtype) else x for x in arrays
            ]

        count, nested = len(job.wrt), len(vectors) < len(job.vectors)
        if len(vectors) == 1:
            primals, cotangents = primals[:count], primals[count:]
        else:
            function = partial(self._gradients, job, function, vectors[:-1])
            cotangents = vectors[-1]
        return to_convention(self.vjp(function, primals, to_convention(cotangents), nested))

    def _forward(self, job: Job, function: Function, vectors: list, varied: list) -> list[Any]:
        nested = len(job.vectors) > 1
        if len(vectors) > 1:
            previous_order = partial(self._forward, job, function, vectors[:-1])
            return list(self.jvp(previous_order, varied, vectors[-1], nested))
        if job.forward == JOINT:
            return list(self.jvp(function, varied, vectors[0], nested))
        k = list(job.wrt).index(job.forward)  # type: ignore[arg-type]

        def along(moved: list[Any]) -> list[Any]:
            return function([*varied[:k], *moved, *varied[k + 1 :]])

        return list(self.jvp(along, [varied[k]], [vectors[0][k]], nested))

    def _zeros(self, like: Data) -> Any:
        zeros = np.zeros(like.values.shape, like.values.dtype)
        return self.array(like._replace(values=zeros, strides=None))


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
