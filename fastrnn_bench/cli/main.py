"""The `bench` command: picks the subcommand, and turns errors into one line and an exit status."""

import io
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Any, NoReturn

import click

from fastrnn_bench import __version__, cli
from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.text import printable


def _commands() -> list[click.Command]:
    """A module NAME.py of this package is a command if it defines NAME_command."""
    names = [module.name for module in pkgutil.iter_modules(cli.__path__) if module.name != "main"]
    found = (getattr(import_module(f"{cli.__name__}.{name}"), f"{name}_command", None) for name in names)
    return [command for command in found if command]


class _RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help", "--version")):
            args = ["run", *args]
        elif not args[0].startswith("-") and args[0] not in self.commands:
            raise unknown("command", args[0], self.commands)
        return super().parse_args(ctx, args)


@click.group(
    cls=_RunByDefault,
    commands=_commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="fastrnn-bench")
def bench() -> None:
    """Which RNN implementation is fastest here, is it right, and did it get slower?

    The default command is `run`: try `bench --group lstm`, and see `bench run --help`.
    """


def main(args: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # so that a terminal that cannot show × still gets the report
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", r".*torch\.jit\.\w+.* deprecated")  # from a plugin's TorchScript
            status = bench.main(args, prog_name="bench", standalone_mode=False)
    except click.UsageError as error:
        _fail(error.format_message(), 2)
    except ChildProcessError as error:
        _fail(str(error), 1)
    except (InputError, OSError) as error:
        _fail(str(error), 2)
    except click.Abort:
        _fail("interrupted", 130)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(printable(f"Error: {' '.join(message.splitlines())}"), err=True)
    sys.exit(status)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)
