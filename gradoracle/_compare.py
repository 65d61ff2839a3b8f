"""`compare` and `assert_gradients`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import update_wrapper
from typing import Any, ParamSpec

from gradoracle._arguments import as_list, prepare
from gradoracle._case import Case
from gradoracle._expected import Oracle
from gradoracle._frameworks import choose
from gradoracle._observe import Observer
from gradoracle._op import Op, resolve
from gradoracle.adapters import gauges
from gradoracle.adapters.base import Adapter
from gradoracle.verdict.judge import judge
from gradoracle.verdict.report import GradientError, Report
from gradoracle.verdict.reproduce import reproducer
from gradoracle.verdict.runs import Runs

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
) -> Report:
    """Check a framework's gradients against the reference, within derived rounding bounds.

    Args:
        op: A catalogue name, an `Op`, or a jax.numpy function.
        inputs: One array or number for each argument, or one bare array.
        candidate: The function under test, called as `candidate(*inputs, **params)`.
            Or a NumPy pair `(forward, backward)`, or "module:function" for another
            interpreter. Default: the framework's own operator.
        framework: A name or an `Adapter`. Default: the inputs' own, and JAX for NumPy arrays.
        order: Every order from 0, the value, up to this one is checked.
        mode: "reverse", "forward" or "both".
        params: Keyword arguments that are not arrays, under the catalogue's names.
        wrt: Positions of the inputs to differentiate. Default: every floating one.
        cotangents: One entry an order. The first mirrors the outputs, and later ones the `wrt`
            inputs. A missing or None entry is drawn from `seed`.
        precision: The arithmetic inside the kernel, such as "float32" or "tf32".
            Default: the arrays' dtypes, summing in float32 or better.
        strict: Also demand relative accuracy in saturated tails, and 0 for a zero cotangent at
            a singular point.
        seed: Default: the environment's GRADORACLE_SEED, else 0.
        device: Where the oracle and the framework run. Default: where the inputs are.
    """
    operator, given = resolve(op), as_list(inputs)
    adapter = adapter_for(candidate, framework, given, device)
    case, definition, devices = prepare(
        operator,
        given,
        order=order,
        mode=mode,
        params=params,
        wrt=wrt,
        cotangents=cotangents,
        precision=precision,
        strict=strict,
        seed=seed,
        adapter=adapter,
    )
    from gradoracle.ops import is_listed
    from gradoracle.oracle import answer
    from gradoracle.oracle.devices import choose_device

    listed = isinstance(op, str) or is_listed(operator)
    if candidate is None and not listed:
        if adapter.name != "jax":
            raise ValueError(
                f"{operator.name} is not in the catalogue, so {adapter.name} has no operator for "
                "it; pass the function to check as candidate="
            )
        candidate = operator.function
    oracle = answer.oracle(definition, case, choose_device(device, (adapter.device, *devices)))
    source = None if listed else _source_name(operator.function, "my_definition")
    return try_candidate(case, oracle, adapter, candidate, devices, source)


def adapter_for(candidate: Any, framework: Any, inputs: list[Any], device: str | None) -> Adapter:
    """Check the `candidate` argument, and choose the adapter that runs it."""
    if isinstance(candidate, str) and ":" not in candidate:
        forms = "'module:function' or 'file.py:function'"
        raise ValueError(
            f"candidate must be a function, or text such as {forms}, not {candidate!r}"
        )
    if isinstance(candidate, tuple):
        framework = framework or "numpy"
    elif candidate is not None and not callable(candidate) and not isinstance(candidate, str):
        raise TypeError(f"candidate must be a function, not {candidate!r}")
    return choose(framework, inputs, device)


def try_candidate(
    case: Case,
    oracle: Oracle,
    adapter: Adapter,
    candidate: Any,
    devices: Sequence[str | None] = (),
    source: str | None = None,
) -> Report:
    """Judge a candidate against the oracle's answers, live or stored. This needs no JAX.

    `source` is what a reproducer calls the operator. It is None for the catalogue's own.
    """
    kernel = candidate
    if source is None and callable(candidate) and adapter.name in ("jax", "torch"):
        kernel = gauges.WRAPPERS.get(case.op, lambda kernel: kernel)(candidate)
    runs = Runs(case, oracle.shapes, Observer(adapter, case, kernel, devices))
    report = judge(runs, oracle.answers(), oracle.relaxed, adapter.name)
    if notes := adapter.notes():
        report = replace(report, notes=(*report.notes, *notes))
    if not report.findings:
        return report
    arguments = {"framework": repr(adapter if adapter.python else adapter.name)}
    if candidate is not None:
        arguments["candidate"] = _source_name(candidate, "my_kernel")
    first = min(report.findings, key=lambda found: found.verdict is not report.verdict)
    return replace(report, reproducer=reproducer(case, first, source or repr(case.op), arguments))


def _source_name(function: Any, fallback: str) -> str:
    """What the caller's code probably calls a function."""
    if isinstance(function, str):
        return repr(function)
    if isinstance(function, tuple):
        return f"({', '.join(_source_name(member, fallback) for member in function)})"
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if not name.isidentifier():
        return fallback
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name


def _asserting(check: Callable[P, Report]) -> Callable[P, Report]:
    def assert_gradients(*arguments: P.args, **options: P.kwargs) -> Report:
        """`compare`, with the same arguments, which raises `GradientError` unless it passes."""
        __tracebackhide__ = True
        report = check(*arguments, **options)
        if not report.ok:
            raise GradientError(report)
        return report

    assert_gradients.__qualname__ = assert_gradients.__name__
    return update_wrapper(assert_gradients, check, assigned=())  # For compare's signature.


assert_gradients = _asserting(compare)
