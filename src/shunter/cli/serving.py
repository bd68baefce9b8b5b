"""`shunter serve` with one model, in this process."""

import gc
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

import typer

from shunter import environment
from shunter.chat import ChatSettings
from shunter.cli import guards, options, requests, startup
from shunter.cli.describe import describe
from shunter.cli.events import open_publisher
from shunter.cli.flags import flag, takes
from shunter.cli.logs import configure_logging
from shunter.cli.services import open_service
from shunter.errors import ShunterError
from shunter.http import listener
from shunter.http.settings import ServerSettings
from shunter.protocols.dialect import Dialect
from shunter.protocols.monarch import MonarchDialect
from shunter.server.app import create_server
from shunter.server.service import TextService
from shunter.settings import Settings, overrule

_SWITCH_SECONDS = 0.001
"""How long a thread that is parsing a large request can keep the engine waiting for the GIL."""


def _log_format(
    log_json: Annotated[bool, flag("--log-json", help="Log one JSON object a line.")] = False,
) -> None:
    configure_logging(as_json=log_json)


@takes(
    log_format=_log_format,
    settings=options.model_settings,
    server=options.engine_server_settings,
    chat=requests.chat_settings,
    defaults=requests.RequestDefaults,
)
def serve_one(
    log_format: None,
    settings: Settings,
    server: ServerSettings,
    chat: ChatSettings,
    defaults: requests.RequestDefaults,
    name: Annotated[
        str | None,
        flag(
            "--served-model-name",
            "--alias",
            "-a",
            help="The model's id in the API, and after commas any other names for it.",
        ),
    ] = None,
    kv_events_config: Annotated[
        str | None,
        flag("--kv-events-config", metavar="JSON", help="Publish cache events, as vLLM does."),
    ] = None,
    # These three are for a parent process.
    descriptor: Annotated[int | None, typer.Option("--fd", hidden=True)] = None,
    only_describe: Annotated[bool, typer.Option("--describe", hidden=True)] = False,
    shared_window: Annotated[int | None, typer.Option("--shared-window", hidden=True)] = None,
) -> None:
    if only_describe:
        print(describe(settings, server, name, shared_window).model_dump_json(), flush=True)
        return
    # Ports are taken before the long load, unless the model's family is to decide one.
    undecided = server.port is None and environment.variable(MonarchDialect.port_variable)
    socket = None if descriptor is None else listener.inherit(descriptor)
    socket = socket or (None if undecided else listener.bind(server))
    with open_publisher(kv_events_config, settings) as publisher, ExitStack() as running:
        loaded = startup.start(settings)
        running.callback(loaded.engine.close)
        service = open_service(loaded, chat, defaults, name)
        if publisher:
            loaded.engine.subscribe(publisher.publish)
            service.kv_events = publisher.config
        server = _with_variables(server, service.dialect)
        if not isinstance(service, TextService):
            server = overrule(server, "this model streams nothing", "sse_keep_alive")
        if not service.experts.layers:
            server = overrule(server, "this model has no experts", "public_routes")
        socket = socket or listener.bind(server)
        app = create_server(service, server)
        # Nothing loaded so far will become garbage, so collections need not pause to scan it.
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        listener.serve(app, socket, server, abort=loaded.engine.close)


def _with_variables(server: ServerSettings, dialect: Dialect) -> ServerSettings:
    """Honours the variables that configured the family's original server."""
    if server.port is None and (port := environment.variable(dialect.port_variable)):
        if not port.isdecimal() or int(port) > 65535:
            raise ShunterError(f"{dialect.port_variable} is {port!r}, which is not a port")
        server = replace(server, port=int(port))
    if dialect.key_variable and not server.api_key:
        server = replace(server, api_key=guards.key_from(dialect.key_variable))
    return server
