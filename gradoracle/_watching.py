"""`watch`, and the `Run` that it fills."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradoracle._core.files import write_atomically
from gradoracle._core.precision import parse_precision
from gradoracle._core.report import Report
from gradoracle._render import model as render
from gradoracle._watch.results import Result
from gradoracle.fixtures._write import store


class Run:
    """What `watch` found. The model itself has the path ""."""

    def __init__(self, results: dict[str, Result]) -> None:
        self._results = results

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each module that computed a gradient outside its children."""
        return {path: r.report for path, r in self._results.items() if r.report is not None}

    @property
    def failures(self) -> list[str]:
        """The paths of the failing modules that have no failing module below them."""
        failed = [path for path, result in self._results.items() if result.failed]
        return [p for p in failed if not any(q != p and _is_below(q, p) for q in failed)]

    @property
    def unchecked(self) -> dict[str, str]:
        """The reason for each module that had a call which could not be judged."""
        reasons = {path: r.reason for path, r in self._results.items() if r.reason}
        if reasons or self.reports:
            return reasons
        return {"": "no backward pass went through a watched module inside the with block"}

    @property
    def ok(self) -> bool:
        """Whether nothing failed and nothing went unchecked."""
        return not self.failures and not self.unchecked

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return render.as_tree(list(self._results.values()), self.unchecked)

    def write_html(self, file: str | os.PathLike[str]) -> Path:
        """Write a page with the modules, their errors against depth, and where the errors lie."""
        page = render.as_html(list(self._results.values()), self.unchecked)
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(file), page.encode())
        return Path(file)

    def save(self, path: str, file: str | os.PathLike[str]) -> Path:
        """Store the call in which the module at `path` failed, for `fixtures.verify`."""
        if path not in self._results or not self._results[path].failed:
            raise ValueError(f"only a failing module is kept, and those are {self.failures}")
        return store(Path(file), *self._results[path].stored)


def _is_below(path: str, parent: str) -> bool:
    return not parent or path.startswith(f"{parent}.")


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

    Args:
        model: A `torch.nn.Module`. Run its forward and backward passes inside the `with` block.
        reference: A plain model with the same paths, which is run on `model`'s parameter values.
            Default: each module's own forward, with custom backward passes ignored.
        only: The modules to watch, as patterns for paths such as "layers.*.mlp", or as classes.
            The modules below a match are watched too.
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
    from gradoracle._watch.hooks import Watcher

    parse_precision(precision)
    chosen = [only] if isinstance(only, str | type) else list(only)
    watcher = Watcher(model, reference, chosen, precision, progress)
    try:
        watcher.start()
        yield Run(watcher.results)
    finally:
        watcher.stop()
