"""What every subcommand does around Typer's parsing: other servers' flags, variables and help."""

from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy
from typing import Any, NamedTuple

from typer.core import TyperArgument, TyperCommand, TyperOption

from shunter.cli import variables
from shunter.cli.arguments import HELP, CommandLine, UsageError
from shunter.cli.help import help_text
from shunter.cli.logs import configure_logging, one_line
from shunter.errors import ShunterError

_LINE = "shunter.command_line"
_OTHER_SERVERS = (
    "Flags of llama-server and vLLM work, say that they have no effect, or are refused with the "
    "reason. "
)
_VARIABLES = "A variable can stand for a long flag: SHUNTER_API_KEY for --api-key."


class KnownVariables(NamedTuple):
    """The object of the root's context."""

    find: Callable[[], Collection[str]]
    """Those of every command. It imports them all."""


class Command(TyperCommand):
    """The class of a context is private to Typer, hence `Any`."""

    def command_line(self) -> CommandLine:
        options = (each for each in self.params if isinstance(each, TyperOption))
        return CommandLine(self.name or "", options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = ctx.meta[_LINE] = self.command_line()
        try:
            restated = line.restate(args)
        except ShunterError as error:
            if not set(HELP) & set(args):
                if isinstance(error, UsageError):
                    ctx.fail(one_line(str(error)))
                raise
            restated = ["--help"]
        return super().parse_args(ctx, restated)

    def parse_alone(self, restated: list[str]) -> Any:
        """A context that holds these arguments' values, and is not run."""
        return self.make_context(self.name, restated)

    def without_variables(self) -> "Command":
        """One that only parses, and reads nothing but its arguments."""
        params = [copy(each) for each in self.params]
        for each in params:
            each.envvar = None
        return Command(self.name, params=params)

    def invoke(self, ctx: Any) -> Any:
        if ctx.params.get("log_json"):  # These lines come before the command can see to that.
            configure_logging(as_json=True)
        line: CommandLine = ctx.meta[_LINE]
        line.report()
        if isinstance(ctx.obj, KnownVariables):
            variables.report_unread(line.variables, ctx.obj.find)
        if "port" in ctx.params:
            keyed = ctx.params.get("api_key") or ctx.params.get("api_key_file")
            variables.report_other_servers(keyed=bool(keyed))
        return super().invoke(ctx)

    def get_help(self, ctx: Any) -> str:
        sections = defaultdict[str, list[tuple[str, str]]](list)
        parameters = sorted(self.get_params(ctx), key=lambda each: isinstance(each, TyperOption))
        for each in parameters:
            if entry := each.get_help_record(ctx):
                title = "Arguments" if isinstance(each, TyperArgument) else "Options"
                sections[getattr(each, "rich_help_panel", None) or title].append(entry)
        flags = {name for each in self.params for name in each.opts}
        epilogue = _OTHER_SERVERS * ("--backend" in flags) + _VARIABLES * ("--api-key" in flags)
        usage = " ".join(["Usage:", ctx.command_path, *self.collect_usage_pieces(ctx)])
        return help_text(usage, self.help or "", sections, epilogue)
