"""The `shunter` command. Each module of `commands` is a subcommand, run by its `command`."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from shunter import environment
from shunter.cli import commands
from shunter.cli.adapters import spread_adapters
from shunter.cli.logs import configure_logging, one_line
from shunter.errors import ShunterError


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = spread_adapters(sys.argv[1:] if arguments is None else arguments)
    # The tokenizer's own pool of threads would compete with the compute threads.
    environment.set_default("TOKENIZERS_PARALLELISM", "false")
    configure_logging()
    try:
        _application(arguments[0] if arguments else None)(arguments, prog_name="shunter")
    except ShunterError as error:
        sys.exit(one_line(f"shunter: {error}"))


def _application(wanted: str | None) -> typer.Typer:
    """Imports only the command that is wanted, or all of them in order to list them."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:
        app.command(name)(importlib.import_module(f"{commands.__name__}.{name}").command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shunter {version('shunter')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An exact, deterministic and fast inference server for small, sparse and unusual models."""
