"""`shunter serve`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from shunter.cli import options
from shunter.cli.config_file import read_config
from shunter.cli.flags import declare, flag
from shunter.cli.given import from_file, model_from_file
from shunter.cli.logs import configure_logging
from shunter.cli.serving import serve_one

_LISTED = "shunter.listed_models"
_PANEL = "Several models"


def _read(context: typer.Context, path: Path | None) -> Path | None:
    """It runs before the other flags are read, so that the file's top gives their defaults."""
    if path:
        file = read_config(path)
        context.default_map = from_file(context, file.shared, file.folder)
        context.meta[_LISTED] = {
            name: model_from_file(context, name, own, file.folder)
            for name, own in file.models.items()
        }
    return path


def command(
    context: typer.Context,
    more: Annotated[
        list[str] | None, typer.Argument(help="More models, for the same port.")
    ] = None,
    config: Annotated[
        Path | None,
        flag(
            "--config",
            callback=_read,
            is_eager=True,
            rich_help_panel=_PANEL,
            help="YAML with flags, and under `models:` each model's name and own flags.",
        ),
    ] = None,
    idle_seconds: Annotated[
        float,
        flag(
            "--idle-seconds",
            min=0,
            rich_help_panel=_PANEL,
            help="Unload a model that has had no request for so long; 0 never does.",
        ),
    ] = 0,
    **flags: Any,
) -> None:
    """Serve one or more models through an OpenAI-compatible API."""
    listed = context.meta.get(_LISTED, {})
    if not (more or listed or idle_seconds):
        return serve_one(**flags)
    from shunter.cli.several import serve_several  # One model needs no HTTP client, nor ZeroMQ.

    configure_logging(as_json=flags["log_json"])
    names = inspect.signature(options.server_settings).parameters
    server = options.server_settings(**{name: flags[name] for name in names})
    return serve_several(context, [*filter(None, [flags["model"]]), *(more or ())], listed, server)


*_OWN, _ = inspect.signature(command).parameters.values()
declare(command, [*inspect.signature(serve_one).parameters.values(), *_OWN])
