"""`shunter serve`."""

import gc
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

from shunter.chat import ChatSettings
from shunter.cli import guards, options, startup
from shunter.cli.events import open_publisher
from shunter.cli.flags import flag, no_effect, takes
from shunter.cli.logs import configure_logging
from shunter.errors import ShunterError
from shunter.server import listener
from shunter.server.app import create_app
from shunter.server.routes import ROUTERS, replica
from shunter.server.service import Service
from shunter.server.settings import ServerSettings
from shunter.serving import PORT_VARIABLE, ServingProfile
from shunter.settings import Settings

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
    chat=options.chat_settings,
    defaults=options.request_defaults,
)
def command(
    log_format: None,
    settings: Settings,
    server: ServerSettings,
    chat: ChatSettings,
    defaults: dict[str, float],
    name: Annotated[
        str | None, flag("--served-model-name", help="The model's id in the API.")
    ] = None,
    kv_events_config: Annotated[
        str | None,
        flag("--kv-events-config", metavar="JSON", help="Publish cache events, as vLLM does."),
    ] = None,
) -> None:
    """Serve a model through an OpenAI-compatible API."""
    # Ports are taken before the long load, unless the model's family is to decide one.
    undecided = server.port is None and os.environ.get(PORT_VARIABLE)
    socket = None if undecided else listener.bind(server)
    with open_publisher(kv_events_config, settings) as publisher, ExitStack() as running:
        loaded = startup.start(settings)
        running.callback(loaded.engine.close)
        if publisher:
            loaded.engine.subscribe(publisher.publish)
        service = Service(loaded, startup.open_generator(loaded, chat, defaults), name)
        server = _with_family_variables(server, service.profile)
        if server.sse_keep_alive != ServerSettings().sse_keep_alive and service.decider:
            no_effect("--sse-keep-alive", "this model streams nothing")
        if server.public_routes and not service.experts.layers:
            no_effect("--public-routes", "this model has no experts")
        socket = socket or listener.bind(server)
        for_routers = replica.routes(publisher.config if publisher else None)
        app = create_app(service, [*ROUTERS, for_routers], server, service.profile, pages=True)
        # Nothing loaded so far will become garbage, so collections need not pause to scan it.
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        listener.serve(app, socket, server, abort=loaded.engine.close)


def _with_family_variables(server: ServerSettings, profile: ServingProfile) -> ServerSettings:
    """Honours the variables that configured the family's original server."""
    port = os.environ.get(PORT_VARIABLE)
    if server.port is None and port and profile.reads_port_variable:
        if not port.isdecimal() or int(port) > 65535:
            raise ShunterError(f"{PORT_VARIABLE} is {port!r}, which is not a port")
        server = replace(server, port=int(port))
    if profile.key_variable and not server.api_key:
        server = replace(server, api_key=guards.key_from(profile.key_variable))
    return server
