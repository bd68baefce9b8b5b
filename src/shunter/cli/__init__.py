"""The `shunter` command. Each module of `commands` is a subcommand, run by its `command`."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shunter import environment
from shunter.cli import commands
from shunter.cli.arguments import HELP
from shunter.cli.command import Command, KnownVariables
from shunter.cli.help import help_text
from shunter.cli.logs import configure_logging, one_line
from shunter.cli.ollama import refuse_ollama_command
from shunter.errors import ShunterError


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # The tokenizer's own pool of threads would compete with the compute threads.
    environment.set_default("TOKENIZERS_PARALLELISM", "false")
    configure_logging()
    first = arguments[0] if arguments else None
    try:
        if first and first.startswith("-") and first not in (*HELP, "--version"):
            raise ShunterError(
                f"flags follow a command, as in `shunter serve {first.split('=')[0]} ...`"
            )
        refuse_ollama_command(first)
        _application(first)(arguments, prog_name="shunter", obj=KnownVariables(_variables))
    except ShunterError as error:
        sys.exit(one_line(f"shunter: {error}"))


class _Commands(TyperGroup):
    def get_help(self, ctx: Any) -> str:
        summaries = [
            (name, (each.help or "").split("\n")[0]) for name, each in self.commands.items()
        ]
        options = filter(None, (each.get_help_record(ctx) for each in self.get_params(ctx)))
        return help_text(
            "Usage: shunter COMMAND [ARGUMENTS]",
            self.help or "",
            {"Commands": summaries, "Options": options},
            "`shunter COMMAND -h` shows a command's flags.",
        )


def _application(wanted: str | None) -> typer.Typer:
    """Imports only the command that is wanted, or all of them in order to list them."""
    app = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": list(HELP)},
    )
    app.callback()(_root)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        app.command(name, cls=Command)(module.command)
    return app


def _variables() -> set[str]:
    every = typer.main.get_group(_application(None)).commands.values()
    lines = (each.command_line() for each in every if isinstance(each, Command))
    return {name for line in lines for name in line.variables}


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
