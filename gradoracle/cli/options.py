"""Options that several commands share, and the files that they name."""

import math
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gradoracle._core.files import write_atomically

if TYPE_CHECKING:
    from gradoracle._core.op import Op


def split_names(values: tuple[str, ...]) -> list[str]:
    names = " ".join(values).replace(",", " ").split()
    if values and not names:
        raise ValueError("the list is empty")
    return names


def _read_ops(values: tuple[str, ...]) -> "list[Op] | list[str]":
    if not (names := split_names(values)) or click.get_current_context().params.get("opinfo"):
        return names
    from gradoracle._catalogue import lookup

    return list(dict.fromkeys(map(lookup, names)))


def _read_dtypes(values: tuple[str, ...]) -> list[str]:
    from gradoracle._core.formats import parse_dtype

    return list(dict.fromkeys(parse_dtype(name).name for name in split_names(values)))


def _read_order(value: int) -> int:
    from gradoracle._api.arguments import MAX_ORDER, read_whole

    return read_whole("order", value, 1, MAX_ORDER)


def _read_seed(value: int | None) -> int:
    from gradoracle._api.arguments import read_seed

    return read_seed(value)


def _read_precision(value: str | None) -> str | None:
    from gradoracle._core.precision import parse_precision

    return parse_precision(value).name


def _read_timeout(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise ValueError("give a number of seconds above 0")
    return seconds


def option(name: str, read: Any, **settings: Any) -> Any:
    """An option whose value goes through `read`, which raises `ValueError` for a bad one."""

    def callback(ctx: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return read(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(name, callback=callback, **settings)


ops = option(
    "--ops", _read_ops, multiple=True, metavar="A,B", help="Operators that `gradoracle ops` lists."
)
"""Gives a list of `Op`, which is empty if the option is absent."""
dtypes = option(
    "--dtypes", _read_dtypes, multiple=True, metavar="A,B", help="Dtypes, such as bf16,float32."
)
"""Gives a list of canonical names, which is empty if the option is absent."""
order = option(
    "--order",
    _read_order,
    default=1,
    metavar="N",
    help="The highest derivative, at most 6. Order 2 is the double backward.  [default: 1]",
)
seed = option(
    "--seed",
    _read_seed,
    type=int,
    metavar="N",
    help="Seed of the random inputs.  [default: GRADORACLE_SEED, else 0]",
)
precision = option(
    "--precision",
    _read_precision,
    metavar="P",
    help="The arithmetic inside the kernels, such as tf32 or matmul=tf32,accumulate=float16.",
)
timeout = option(
    "--timeout",
    _read_timeout,
    default=300.0,
    metavar="SECONDS",
    help="A case that takes longer is an error.  [default: 300]",
)
jobs = click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Worker processes.  [default: 1]"
)
python = click.option(
    "--python",
    metavar="PATH",
    help="Run the framework in another Python, which needs only it and NumPy.",
)
device = click.option("--device", metavar="D", help="Where to compute, such as cuda:0.")


class OutputFile(click.ParamType):
    """A file that is written at the end of a run. It is checked first, so that no run is wasted."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if value == "-":
            self.fail("name a file; standard output is for the table", param, ctx)
        path = Path(value).expanduser()
        try:
            if path.is_dir():
                self.fail(f"{str(value)!r} is a folder", param, ctx)
            if path.exists() and not os.access(path, os.W_OK):
                self.fail(f"{str(value)!r} is read-only", param, ctx)
            if not _is_stream(path):
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except FileNotFoundError:
            self.fail(f"the folder {str(path.parent)!r} does not exist", param, ctx)
        except OSError as error:
            self.fail(f"cannot write {str(value)!r}: {error.strerror}", param, ctx)
        return path


def _is_stream(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.parent == Path("/dev"))


def write_file(path: Path, text: str) -> None:
    """Replace a file atomically, or append to a stream such as /dev/stdout."""
    data = text.encode(errors="backslashreplace")
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
    else:
        write_atomically(path.resolve(), data)
