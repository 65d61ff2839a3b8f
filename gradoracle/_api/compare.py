"""`compare` and `assert_gradients`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, ParamSpec

from gradoracle import _oracle
from gradoracle._api import opaque
from gradoracle._api.binding import Binding, bind, is_module
from gradoracle._api.call import Call, prepare
from gradoracle._api.candidate import adapter_for, source_name, try_candidate
from gradoracle._candidate import frameworks
from gradoracle._catalogue import is_listed
from gradoracle._core.op import Op, Specialized
from gradoracle._core.report import GradientError, Report
from gradoracle.adapters.base import Adapter

P = ParamSpec("P")


def compare(
    op: str | Op | Callable[..., Any],
    inputs: Any,
    *,
    candidate: Any = None,
    framework: str | Adapter | None = None,
    order: int = 1,
    mode: str = "reverse",
    params: Mapping[str, Any] | None = None,
    wrt: int | Sequence[int] | None = None,
    cotangents: Sequence[Any] | None = None,
    precision: Any = None,
    strict: bool = False,
    seed: int | None = None,
    device: str | None = None,
    in_place: bool = True,
) -> Report:
    """Check a framework's gradients against the reference, within derived rounding bounds.

    Args:
        op: A catalogue name, an `Op`, a jax.numpy function or a `torch.nn.Module`.
        inputs: One array or number for each argument, or one bare array. An argument may also be
            None, a string, a dtype, or a dict or other pytree of arrays.
        candidate: The function under test, called as `candidate(*inputs, **params)`.
            Or a NumPy pair `(forward, backward)`, or "module:function" for another
            interpreter. A module gets the parameter values of the module `op`, and their
            gradients are checked too. Default: the framework's own operator.
        framework: A name or an `Adapter`. Default: the inputs' own, and JAX for NumPy arrays.
        order: Every order from 0, the value, up to this one is checked.
        mode: "reverse", "forward" or "both".
        params: Keyword arguments that are not arrays, under the catalogue's names.
        wrt: Positions of the inputs to differentiate. Default: every floating one.
        cotangents: PyTorch's `grad_outputs`, one entry per order. The first is shaped like the
            outputs, later ones like the `wrt` inputs. Missing or None entries come from `seed`.
        precision: The arithmetic inside the kernel, such as "float32" or "tf32". Or a mapping with
            any of "compute", "matmul" and "accumulate", such as {"matmul": "tf32"}.
            Default: the arrays' dtypes, summing in float32 or better, or what the framework's
            own settings ask for (TF32 flags, autocast).
        strict: Also demand relative accuracy in saturated tails, and 0 for a zero cotangent at
            a singular point.
        seed: Default: the environment's GRADORACLE_SEED, else 0.
        device: Where the framework runs, and the oracle too if JAX can. Default: where the
            inputs are.
        in_place: Whether a kernel may overwrite its inputs, cotangents or saved tensors without
            telling its framework. If so the report notes it, and if not it is `wrong`.
    """
    with bind(op, inputs, wrt, candidate) as bound:
        if (candidate is None and bound.op._specialize) or is_module(candidate):
            framework = framework or "torch"
        adapter = adapter_for(bound.candidate, framework, bound.inputs, device)
        found = [Specialized(bound.op)]
        call = prepare(
            bound.op,
            bound.inputs,
            order=order,
            mode=mode,
            params=params,
            wrt=bound.wrt,
            cotangents=cotangents,
            precision=precision,
            strict=strict,
            seed=seed,
            in_place=in_place,
            adapter=adapter,
            accept=found.append,
        )
        bound.notes += found[-1].notes
        return bound.labelled(_check(call, bound, found[-1], adapter, device))


def _check(
    call: Call, bound: Binding, specialized: Specialized, adapter: Adapter, device: str | None
) -> Report:
    case, definition, devices = call
    op, function, candidate = bound.op, bound.op.function, bound.candidate
    if candidate is None and not is_listed(op):
        if adapter.name != specialized.framework:
            raise ValueError(
                f"{op.name} is not in the catalogue, so {adapter.name} has no operator for "
                "it; pass the function to check as candidate="
            )
        candidate = function
    if adapter.name == specialized.framework and callable(candidate) and not adapter.python:
        function, candidate = map(specialized.matching, (function, candidate))
    elif specialized.random:
        raise ValueError(f"only PyTorch code can repeat the random numbers of {op.name}")
    if specialized.problem:
        own = frameworks.adapter(specialized.framework)
        sides = (own, function), (adapter, candidate)
        oracle = opaque.oracle(case, *sides, devices, specialized.weights)
    else:
        device = _oracle.devices.choose_device(device, devices, adapter.device)
        oracle = _oracle.answer.oracle(definition, case, device)
    source = None if is_listed(op) else source_name(op.function, "my_definition")
    source = f"gradoracle.from_torch({source})" if specialized.framework == "torch" else source
    integers = partial(_oracle.integers.targets, definition, case)
    return try_candidate(case, oracle, adapter, candidate, devices, source, integers)


def _asserting(check: Callable[P, Report]) -> Callable[P, Report]:
    def assert_gradients(*arguments: P.args, **options: P.kwargs) -> Report:
        """Call `compare` with the same arguments, and raise `GradientError` unless it passes."""
        __tracebackhide__ = True
        report = check(*arguments, **options)
        if not report.ok:
            raise GradientError(report)
        return report

    assert_gradients.__qualname__ = assert_gradients.__name__
    return update_wrapper(assert_gradients, check, assigned=())  # For compare's signature.


assert_gradients = _asserting(compare)
