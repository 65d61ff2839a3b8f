"""`compare` and `assert_gradients`."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, ParamSpec

from gradoracle import _oracle
from gradoracle._api import black_box
from gradoracle._api.attempts import settle
from gradoracle._api.binding import Binding, bind, is_module
from gradoracle._api.call import Call, ReadFromOutside, prepare
from gradoracle._api.candidate import adapter_for, integers_by_running, source_name, try_candidate
from gradoracle._api.inputs import shardings_of
from gradoracle._catalogue import is_listed
from gradoracle._core.op import Op, Specialized, Untraceable
from gradoracle._core.report import GradientError, Report, Verdict
from gradoracle._torch import from_torch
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
    in_place: bool = False,
) -> Report:
    """Check a kernel's value and gradients against a definition, and return the report.

    An exception in the plain call reaches the caller unchanged. If it is the framework's way to
    say that it lacks a dtype or a higher derivative, the verdict is `unsupported` instead, and
    lower orders are still judged. The same call gives the same report, from any thread.

    Args:
        op: The definition of what should be computed: the name of a built-in operator, an `Op`,
            a jax.numpy function or a `torch.nn.Module`. Wrap a PyTorch function in `from_torch`.
        inputs: One array or number for each argument, so a single vector is `[[0.5, -0.3]]`, or
            one bare array. Arrays keep their dtype, strides and device, and are never changed.
            Python numbers become float64, unless the operator takes an integer there. An argument
            may also be None and, unless `op` is built in, a string, a dtype or a container
            of arrays.
        candidate: The function under test, called as `candidate(*inputs, **params)`. It may also
            be a NumPy pair `(forward, backward)`, the text "module:function", or a module, which
            gets the parameter values of the module `op`. Default: the framework's own operator.
        framework: A name or an `Adapter`. Default: the inputs' own. For NumPy arrays it is JAX,
            or NumPy if the candidate is a pair.
        order: The highest derivative to check, at most 6. Order 0 is the value, order 1 the
            gradient, and order 2 the double backward. Every order up to this one is checked.
        mode: "reverse" for backward passes, "forward" for forward-mode autodiff, or "both".
        params: Keyword arguments that are not arrays, under the definition's names for them.
        wrt: Positions of the inputs to differentiate. Default: every floating one. Integer and
            boolean arrays are never differentiated.
        cotangents: PyTorch's `grad_outputs`, one entry per order. The first is shaped like the
            outputs, later ones like the `wrt` inputs: an array for one, and a tuple for several.
            Missing or None entries are drawn from `seed`.
        precision: The arithmetic inside the kernel, such as "float32" or "tf32". Or a mapping with
            any of "compute", "matmul", "accumulate" and "split", such as {"matmul": "tf32"}.
            Default: the arrays' dtypes, summing in float32 or better, or what the framework's
            own settings ask for (TF32 flags, autocast).
        strict: Also demand correct digits where the gradient is tiny, as that of tanh is at 20,
            and demand 0 where a zero cotangent meets an infinite slope.
        seed: The seed of the cotangents. Default: the environment's GRADORACLE_SEED, else 0.
        device: Where the framework runs, and the reference too if JAX can. Default: where the
            inputs are, but the reference of a small problem is computed on the CPU.
        in_place: Whether a kernel may overwrite its inputs, cotangents or saved tensors without
            telling its framework. It must then be run backward only once, on tensors that nothing
            else reads. Its gradients are judged as strictly as ever.

    Returns:
        A `Report`, which is true if the check passed.

    Raises:
        ValueError: An argument is invalid, or the check would exceed the budget of memory.
        TypeError: An argument has the wrong type, or is a complex32 tensor. Sparse, nested and
            quantized tensors can only be constants of a PyTorch definition.

    Example:
        >>> import gradoracle, torch
        >>> x = torch.linspace(-2, 2, 64).bfloat16()
        >>> gradoracle.compare("silu", [x], candidate=lambda x: x * x.sigmoid()).ok
        True
    """
    return compare_with(
        op,
        inputs,
        candidate=candidate,
        framework=framework,
        order=order,
        mode=mode,
        params=params,
        wrt=wrt,
        cotangents=cotangents,
        precision=precision,
        strict=strict,
        seed=seed,
        device=device,
        in_place=in_place,
    )


def compare_with(
    op: Any,
    inputs: Any,
    *,
    candidate: Any,
    framework: Any = None,
    wrt: Any = None,
    device: str | None = None,
    **options: Any,
) -> Report:
    """`compare`, with any options of `prepare`."""

    def attempt(bound: Binding, op: Op, lendable: Sequence[int] = ()) -> tuple[Report, Specialized]:
        bound = replace(bound, op=op)
        is_torch = (candidate is None and bound.op._specialize) or is_module(candidate)
        chosen = framework or ("torch" if is_torch else None)
        adapter = adapter_for(bound.candidate, chosen, bound.inputs, device)
        found = [Specialized(bound.op)]
        call = prepare(
            bound.op,
            bound.inputs,
            wrt=bound.wrt,
            adapter=adapter,
            accept=found.append,
            lendable=lendable,
            device=device,
            on_device="dlpack" in adapter.served,
            **options,
        )
        report = _check(call, bound, found[-1], adapter, device)
        return bound.labelled(report._with_notes(*_advice(report, found[-1]))), found[-1]

    try:
        with bind(op, inputs, wrt, candidate) as bound:
            report = settle(bound.op, partial(attempt, bound, lendable=bound.tracked))
    except ReadFromOutside as error:
        with bind(op, inputs, wrt, candidate, lent=error.positions) as bound:
            report = settle(bound.op, partial(attempt, bound))
    if report.ok and bound.unmatched:
        options |= {"device": device, "cotangents": None}
        return _with_own_parameters(report, bound.unmatched, candidate, inputs, options)
    return report


def _with_own_parameters(
    report: Report, names: list[str], module: Any, inputs: Any, options: dict[str, Any]
) -> Report:
    """Check the parameters that the definition lacks against the module's own forward."""
    try:
        op = replace(from_torch(module), _forward_only=True)
        own = compare_with(op, inputs, candidate=None, wrt=[], **options)
    except Untraceable as error:
        return replace(report, verdict=Verdict.INCONCLUSIVE)._with_notes(
            f"the definition has no parameter {', '.join(names)}, and the candidate cannot serve "
            f"as its own because {error.problem or error}; freeze what need not be checked, or "
            "use a module with the same parameters as the definition"
        )
    wanted = {f"parameter {name}" for name in names}
    checks = (*report.checks, *(check for check in own.checks if check.name in wanted))
    return replace(report, checks=checks) if own.ok else own


def _advice(report: Report, found: Specialized) -> list[str]:
    """What the definition's own code suggests about a failure."""
    notes = []
    if found.stops and any(finding.order for finding in report.findings):
        notes.append(
            f"the gradient is stopped{' and'.join(found.stops[:3])}, as by detach or item, "
            "though the output depends on that value; if the stop is meant, declare it with "
            "reference=, which may be the function itself"
        )
    if found.random and report.findings and not found.problem:
        notes.append("the definition draws random numbers, and the kernel must draw the same")
    return notes


def _check(
    call: Call, bound: Binding, specialized: Specialized, adapter: Adapter, device: str | None
) -> Report:
    case, definition, devices = call
    op, candidate, case = bound.op, bound.candidate, replace(case, iterates=specialized.iterates)
    if candidate is None and not is_listed(op):
        if adapter.name != specialized.framework:
            raise ValueError(
                f"{op.name} is not in the catalogue, so {adapter.name} has no operator for "
                "it; pass the function to check as candidate="
            )
        candidate = op.function
    if adapter.name == specialized.framework and callable(candidate) and not adapter.python:
        candidate = specialized.matching(candidate)
    elif specialized.random:
        raise ValueError(f"only PyTorch code can repeat the random numbers of {op.name}")
    if bound.tracked and adapter.name == "torch" and callable(candidate) and not adapter.python:
        from gradoracle._torch.as_given import requiring_grad

        candidate = requiring_grad(candidate, bound.tracked)
    if (shardings := shardings_of(bound.inputs)) and adapter.name == "jax" and callable(candidate):
        from gradoracle.adapters.jax import with_shardings

        candidate = with_shardings(candidate, shardings)
    if specialized.differentiates:
        adapter = copy(adapter)  # Under these probes it would be another function.
        adapter.served -= {"aliased", "frozen"}
    if specialized.loops and adapter.name == "jax":
        adapter = copy(adapter)  # Each of these probes would compile the solver again.
        adapter.served -= {"aliased", "batched", "frozen", "unused"}
    place = _oracle.devices.choose_device(device, devices, adapter.device)
    if is_listed(op):
        oracle = _oracle.answer.oracle(definition, case, place)
    else:
        oracle = black_box.oracle(definition, case, specialized, place, is_own=op._forward_only)
    source = None if is_listed(op) else source_name(op.function, "my_definition")
    source = f"gradoracle.from_torch({source})" if specialized.framework == "torch" else source
    integers = partial(_oracle.integers.targets, definition, case)
    if specialized.framework == "torch" and not case.integers:
        integers = partial(integers_by_running, case, specialized.matching(op.function), devices)
    return try_candidate(case, oracle, adapter, candidate, devices, source, integers)


def _signed_like(model: Callable[P, Report]) -> Callable[[Any], Callable[P, Report]]:
    """Give a function the signature of `model`, for type checkers and for `help`."""
    return lambda function: update_wrapper(function, model, assigned=())


@_signed_like(compare)
def assert_gradients(*arguments: Any, **options: Any) -> Report:
    """Call `compare`, and raise an error unless the verdict is `pass`. Use this in tests.

    Args:
        *arguments: `op` and `inputs`, as in `compare`.
        **options: The keyword arguments of `compare`.

    Returns:
        The passing `Report`.

    Raises:
        GradientError: The verdict is not `pass`.

    Example:
        >>> import gradoracle, torch
        >>> report = gradoracle.assert_gradients("arcsin", [torch.tensor([0.5, -0.3])], order=2)
    """
    __tracebackhide__ = True
    report = compare(*arguments, **options)
    if not report.ok:
        raise GradientError(report)
    return report
