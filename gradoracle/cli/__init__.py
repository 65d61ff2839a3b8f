"""The `gradoracle` command. The way in is `main`, and each subcommand has a module.

Those modules, and NumPy and JAX within them, are imported late so that `--help` is instant.
"""

import io
import sys
import traceback
from importlib import import_module
from typing import Any

import click

from gradoracle import __version__

_COMMANDS = {
    "ops": "List the built-in operators, with their parameters.",
    "check": "Check a framework's own operators, as in: check torch --ops sin",
    "fixtures": "Store expected gradients in files, or check against such files.",
    "bench": "Time the gradients of gradoracle and of the frameworks.",
}
"""Each subcommand's help line. The command `ops` is the function `ops` in ops.py, and so on."""


class _CannotRun(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(import_module(f"{__name__}.{name}"), name) if name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gradoracle")
def main() -> None:
    """Check gradients in the dtype that you ship, with no tolerance to choose.

    To check a kernel of your own, call gradoracle.gradcheck from Python, as you would call
    torch.autograd.gradcheck.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Diagnoses are not all ASCII.
