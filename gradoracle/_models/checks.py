"""`watch`, `check_step` and `check_rules`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gradoracle._core.precision import parse_precision
from gradoracle._core.report import GradientError
from gradoracle._models.results import Run, StepReport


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
            except in a later input for which `jax.grad` raises.
        reference: Maps a rule, its path or its name to a plain function with the same arguments
            whose derivative it should be, or to None to leave it out. Default: its own function.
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
        >>> run.failures[0].startswith("square at")
        True
    """
    from gradoracle._rules import check

    parse_precision(precision)
    if not callable(function):
        raise TypeError(f"function must be a JAX function, not {function!r}")
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    return Run(check.check(function, given, check.by_name(reference), precision))
