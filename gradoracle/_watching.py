"""`watch`, `check_step` and `check_rules`, and the `Run` and the `StepReport` that they give."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradoracle._core.files import write_atomically
from gradoracle._core.precision import parse_precision
from gradoracle._core.report import GradientError, Report, printable
from gradoracle._render import model as render
from gradoracle._watch.results import OUTSIDE, Result
from gradoracle.fixtures._write import store

_SHOWN_FINDINGS = 3


def _written(file: str | os.PathLike[str], page: str) -> Path:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(file), page.encode())
    return Path(file)


class Run:
    """What `watch` found for each module, or `check_rules` for each rule.

    A model itself has the path "", and code outside it "(outside)".
    """

    def __init__(self, results: dict[str, Result]) -> None:
        self._results = results

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each module that computed a gradient of its own, and of any failure."""
        results = [r for r in self._results.values() if r.path != OUTSIDE or r.failed]
        return {r.path: r.report for r in results if r.report is not None}

    @property
    def failures(self) -> list[str]:
        """The paths of the failing modules that have no failing module below them."""
        failed = [result for result in self._results.values() if result.failed]
        return [r.path for r in failed if not any(other.is_below(r.path) for other in failed)]

    @property
    def unchecked(self) -> dict[str, str]:
        """The reason for each module that had a call which could not be judged."""
        reasons = {path: r.reason for path, r in self._results.items() if r.reason}
        if reasons or self.reports:
            return reasons
        return {"": "no backward pass went through a watched module inside the with block"}

    @property
    def ok(self) -> bool:
        """Whether every step from the loss to each `.grad` was judged, and passed."""
        return not self.failures and not self.unchecked

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return render.as_tree(list(self._results.values()), self.unchecked)

    def write_html(self, file: str | os.PathLike[str]) -> Path:
        """Write a page with the modules, their errors against depth, and where the errors lie."""
        return _written(file, render.as_html(list(self._results.values()), self.unchecked))

    def save(self, path: str, file: str | os.PathLike[str]) -> Path:
        """Store the call in which the module at `path` failed, for `fixtures.verify`."""
        if path not in self._results or not self._results[path].stored:
            raise ValueError(
                "only a failing call is kept, unless finite differences were its reference; the "
                f"failures are {self.failures}"
            )
        return store(Path(file), *self._results[path].stored)


@contextmanager
def watch(
    model: Any,
    *,
    reference: Any = None,
    only: str | type | Sequence[str | type] = "*",
    precision: Any = None,
    progress: bool | None = None,
) -> Iterator[Run]:
    """Check each module of a PyTorch model alone, on the gradients of a real training step.

    Every backward pass in the block is followed from the loss to each `.grad`. The loss, hooks and
    other code outside the model are judged too.

    Args:
        model: A `torch.nn.Module`. Run its forward and backward passes inside the `with` block.
        reference: A plain model with the same paths, which is run on `model`'s parameter values.
            Default: each module's own forward, with custom backward passes ignored.
        only: The modules to watch, as patterns for paths such as "layers.*.mlp", or as classes.
            The modules below a match are watched too, and all the rest is unchecked.
        precision: As in `compare`, for every module. Autocast and TF32 flags are found without it.
        progress: Whether to show a progress bar. Default: only in a terminal.

    Returns:
        A context manager. It yields a `Run`, which is complete once the block has ended.

    Example:
        >>> import gradoracle, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
        >>> with gradoracle.watch(model) as run:
        ...     model(torch.randn(4, 8)).square().sum().backward()
        >>> run.ok, list(run.reports)
        (True, ['0', '1'])
    """
    from gradoracle._watch.watcher import Watcher

    parse_precision(precision)
    chosen = [only] if isinstance(only, str | type) else list(only)
    watcher = Watcher(model, reference, chosen, precision)
    with watcher.watching(progress):
        yield Run(watcher.results)


@dataclass(frozen=True, kw_only=True, repr=False)
class StepReport(Report):
    """The `Report` of `check_step`. Each check and finding has the `name` of its parameter."""

    _results: list[Result] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        count = f"{len(self.checks):,} parameter{'s' if len(self.checks) > 1 else ''}"
        lines = [f"{self.verdict}: the step's gradients for {count}", *self.notes]
        lines += map(str, self.findings[:_SHOWN_FINDINGS])
        if len(self.findings) > _SHOWN_FINDINGS:
            lines.append(f"{len(self.findings) - _SHOWN_FINDINGS:,} more are in .findings")
        return printable("\n".join([*lines, self._coverage()]))

    def write_html(self, file: str | os.PathLike[str]) -> Path:
        """Write a page with the modules, their errors against depth, and where the errors lie."""
        return _written(file, render.as_html(self._results, {}, self.notes))


def check_step(
    model: Any,
    loss: Callable[[Any], Any],
    *,
    reference: Any = None,
    gather: Callable[[str, Any], Any] | None = None,
    scale: float = 1,
    precision: Any = None,
    raise_exception: bool = True,
) -> StepReport:
    """Check that the `.grad` of each parameter is the gradient of the loss that you mean.

    Call it after the backward passes of any step, and before the optimizer's. It changes nothing.
    In a process group every rank must call it, and each gets the same report.

    Args:
        model: A `torch.nn.Module`, or this rank's part of one. It may be compiled, wrapped or
            sharded. Its parameters that do not require grad are not judged.
        loss: Takes the plain model, and returns the loss of the whole batch on one device. If the
            step ran under autocast, so should this.
        reference: The plain model, which gets `model`'s parameters and buffers by name.
            Default: `model` itself, unwrapped, and with custom backward passes ignored.
        gather: Joins shards that were made by hand. It takes a parameter's name and this rank's
            value or gradient, and returns the whole tensor. DTensors need none.
        scale: The factor by which the step has multiplied the loss, as a `GradScaler` does.
        precision: As in `compare`. 16-bit tensors and FSDP's policy are found without it.
        raise_exception: Whether to raise `GradientError` unless the verdict is `pass`.

    Returns:
        A `Report` whose findings start from the parameter nearest the loss.

    Raises:
        ValueError: The models do not match, the loss cannot be traced or repeated, as with
            dropout, or the check would exceed the budget of memory.
        RuntimeError: Another rank has raised an exception.

    Example:
        >>> import gradoracle, torch
        >>> model, x = torch.nn.Linear(8, 8), torch.randn(16, 8)
        >>> for part in x.chunk(4):
        ...     model(part).square().mean().backward()
        >>> report = gradoracle.check_step(model, lambda plain: plain(x).square().mean(), scale=4)
    """
    __tracebackhide__ = True
    from gradoracle._watch.step import check

    found, results = check(model, loss, reference, gather, scale, precision)
    report = StepReport(**vars(found), _results=results)
    if raise_exception and not report.ok:
        raise GradientError(report)
    return report


def check_rules(
    function: Callable[..., Any],
    inputs: Any,
    *,
    reference: Mapping[Any, Callable[..., Any] | None] | None = None,
    precision: Any = None,
) -> Run:
    """Check each `custom_vjp` and `custom_jvp` of a JAX function alone, in one real backward pass.

    Args:
        function: Called as `function(*inputs)`. It returns a scalar, or a tuple that starts so.
        inputs: Pytrees, such as Flax and Equinox models. Every floating array is differentiated,
            or only those of the first input if JAX cannot do more.
        reference: Maps a rule, or its name, to a plain function with the same arguments whose
            derivative it should be, or to None to leave it out. Default: the rule's own function.
        precision: As in `compare`, for every rule.

    Returns:
        A `Run`, in which a rule has a path such as "squash at model.py:12".

    Example:
        >>> import gradoracle, jax, jax.numpy as jnp
        >>> @jax.custom_vjp
        ... def square(x):
        ...     return x * x
        >>> square.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))
        >>> run = gradoracle.check_rules(lambda x: square(x).sum(), (jnp.arange(4.0),))
        >>> [path.split()[0] for path in run.failures]
        ['square']
    """
    from gradoracle._rules import check

    parse_precision(precision)
    if not callable(function):
        raise TypeError(f"function must be a JAX function, not {function!r}")
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    return Run(check.check(function, given, check.by_name(reference), precision))
