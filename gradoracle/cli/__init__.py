"""The `gradoracle` command. The way in is `main`, and each subcommand has a module.

Those modules import NumPy, JAX and rich late, so that `--help` is instant.
"""

import io
import sys
import traceback
from typing import Any

import click

from gradoracle import __version__
from gradoracle.cli import bench, check, fixtures, ops


class _CannotRun(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn any exception into exit status 2, since status 1 means that a fault was found."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            raise _CannotRun("interrupted") from None
        except (ValueError, ImportError, OSError) as error:
            from gradoracle._core.report import printable

            raise _CannotRun(printable(str(error))) from None
        except Exception:
            raise _CannotRun(f"gradoracle itself failed\n{traceback.format_exc()}") from None


@click.group(
    cls=_Commands,
    commands=[bench.bench, check.check, fixtures.fixtures, ops.ops],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="gradoracle")
def main() -> None:
    """Check gradients in the dtype that you ship, with no tolerance to choose.

    To check a kernel of your own, call gradoracle.gradcheck from Python, as you would call
    torch.autograd.gradcheck.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Diagnoses are not all ASCII.
