"""`gradcheck` and `gradgradcheck`, which take the arguments of PyTorch's."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gradoracle import _oracle
from gradoracle._api.arguments import read_params
from gradoracle._api.binding import is_module
from gradoracle._api.compare import compare, compare_with
from gradoracle._api.inputs import as_list, is_special_constant
from gradoracle._api.pytrees import Arguments, is_array
from gradoracle._candidate.frameworks import owner
from gradoracle._catalogue import resolve
from gradoracle._core.op import Op
from gradoracle._core.report import GradientError, Report
from gradoracle._torch import from_torch

_NEEDLESS = {"eps", "atol", "rtol", "nondet_tol", "fast_mode"}
_NEEDLESS |= {"check_grad_dtypes", "check_rev_over_rev", "check_sparse_nnz", "masked"}
"""PyTorch's options that change nothing: tolerances, and tests that always run or never fail."""
_MOST_STEPS = 128
"""A longer function takes a second or more to trace, and differences are then quicker."""
_PROBES = {
    "check_undefined_grad": "undefined",
    "check_batched_grad": "batched",
    "check_batched_forward_grad": "batched_forward",
    "check_fwd_over_rev": "mixed",
    "gen_non_contig_grad_outputs": "cotangents",
}
"""PyTorch's options that ask for a probe, each with its name in `Case.asked`."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    reference: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Check a function's gradients, in the dtype of its inputs and with no tolerance to choose.

    Args:
        func: A PyTorch function or module, or a JAX function, called as `func(*inputs, **kwargs)`.
        inputs: The positional arguments. PyTorch tensors are differentiated if they require
            grad, and JAX arrays if they are floating. Everything else is passed on as it is.
        reference: What `func` should compute, in the same framework. Default: the forward of
            `func` itself, in which custom derivative rules are ignored, and `detach`, `no_grad`,
            `item` and `stop_gradient` stop nothing. In a reference they do stop the gradient, so
            pass `reference=func` if they are meant.
        kwargs: The keyword arguments, which may hold tensors too.
        raise_exception: Whether to raise `GradientError` unless the verdict is `pass`.
        **options: Those of `compare`, such as `order` and `precision`. Also those of
            `torch.autograd.gradcheck`, whose tolerances are not used.

    Returns:
        A `Report`, which is true if the check passed.

    Raises:
        GradientError: The verdict is not `pass`.
        ValueError: The definition calls Triton, C or NumPy code, so `reference` is needed.

    Example:
        >>> import gradoracle, torch
        >>> x = torch.linspace(-2, 2, 64).bfloat16().requires_grad_()
        >>> gradoracle.gradcheck(torch.nn.functional.silu, (x,)).ok
        True
    """
    __tracebackhide__ = True
    _require_function("func", func)
    if not isinstance(reference, str | None):
        _require_function("reference", reference)
    options = _translate(options)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    keywords = read_params(options.pop("params", None)) | read_params(kwargs)
    arguments = Arguments(as_list(inputs), keywords, _is_tensor)
    if arguments.arrays or is_module(func):
        arguments.varied = [k for k, x in enumerate(arguments.arrays) if x.requires_grad]
        if not (arguments.varied or is_module(func) or options.get("wrt") is not None):
            raise ValueError("gradcheck needs an input that requires grad, and none does")
    else:
        arguments = Arguments(as_list(inputs), keywords)
    definition = func if reference is None else reference
    in_torch = arguments.varied is not None and not isinstance(definition, str | Op)
    op = from_torch(definition) if in_torch else resolve(definition)
    if reference is None or reference == func:
        op = replace(op, _forward_only=True, _keeps_stops=reference is not None)
        if not op._specialize:
            op = replace(op, _specialize=_oracle.replay.specialize)
        elif reference is None and not (options.get("strict") or options.get("precision")):
            op = replace(op, _most_steps=_MOST_STEPS)
    report = compare_with(op, arguments, candidate=func, **options)
    # The caller's own line reproduces a failure, with the seed that the report names.
    report = replace(report, reproducer="")
    if raise_exception and not report.ok:
        raise GradientError(report)
    return report


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> Report:
    """Check gradients and their gradients. This is `gradcheck` with `order=2`.

    Args:
        func: As in `gradcheck`.
        inputs: As in `gradcheck`.
        grad_outputs: One array for each floating output. Default: drawn from the seed.
        **options: Those of `gradcheck`, and those of `torch.autograd.gradgradcheck`.

    Returns:
        A `Report`, which is true if the check passed.

    Example:
        >>> import gradoracle, torch
        >>> gradoracle.gradgradcheck(torch.tanh, torch.linspace(-2, 2, 9).requires_grad_()).ok
        True
    """
    __tracebackhide__ = True
    if grad_outputs is not None:
        options["cotangents"] = [grad_outputs]
    return gradcheck(func, inputs, **{"order": 2, **options})


def _require_function(name: str, given: Any) -> None:
    kind = given if isinstance(given, type) else type(given)
    if any(base.__module__ == "torch.autograd.function" for base in kind.__mro__):
        problem = f"the autograd.Function {kind.__name__}; pass {kind.__name__}.apply"
    elif kind is given:
        problem = f"the class {kind.__name__}; for a module, pass an instance"
    elif is_array(given):
        problem = "an array; pass the function itself, without calling it"
    elif not callable(given):
        problem = repr(given)
    else:
        return
    raise TypeError(f"{name} must be a function, not {problem}")


def _is_tensor(item: Any) -> bool:
    return is_array(item) and owner(item) == "torch" and not is_special_constant(item)


def _translate(given: dict[str, Any]) -> dict[str, Any]:
    """Replace PyTorch's options by those of `compare_with`."""
    options = {"check_undefined_grad": True, **given}
    options = {name: value for name, value in options.items() if name not in _NEEDLESS}
    asked = frozenset(probe for name, probe in _PROBES.items() if options.pop(name, False))
    forward = options.pop("check_forward_ad", False) or "batched_forward" in asked
    reverse = options.pop("check_backward_ad", True) or "batched" in asked
    if not (forward or reverse):
        raise ValueError("one of check_forward_ad and check_backward_ad must be true")
    if forward:
        options.setdefault("mode", "both" if reverse else "forward")
    if "mixed" in asked:
        options.setdefault("order", 2)
    known = set(inspect.signature(compare).parameters) - {"op", "inputs", "candidate"}
    if unknown := sorted(set(options) - known):
        close = difflib.get_close_matches(unknown[0], [*known, "reference", "kwargs"], 1, 0.5)
        guess = f" (did you mean {close[0]!r}?)" if close else ""
        raise TypeError(
            f"gradcheck has no option {unknown[0]!r}{guess}; arguments of func go in kwargs="
        )
    return {**options, "asked": asked}
