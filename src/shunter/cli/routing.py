"""The flags that `route` and `deploy` share."""

import logging
from dataclasses import replace
from functools import partial
from typing import Annotated

from shunter.cli import options
from shunter.cli.flags import flag, takes
from shunter.router.settings import Logic, Routing
from shunter.server.settings import ServerSettings

log = logging.getLogger(__name__)

routing_flag = partial(flag, rich_help_panel="Routing")

Tokenizer = Annotated[
    str | None,
    routing_flag(
        "--tokenizer",
        metavar="ID|DIR",
        help="It must be the engines' own, or no cached prefix is found. Each engine is checked "
        "as it joins. By default the served name is tried, then the engines' /tokenize.",
    ),
]

_DEFAULT = Routing()


def routing_settings(
    logic: Annotated[
        Logic,
        routing_flag("--routing-logic", help="kvaware minimises queueing plus uncached prefill."),
    ] = _DEFAULT.logic,
    session_key: Annotated[
        str | None, routing_flag("--session-key", help="For session: a header, or a body field.")
    ] = None,
    min_match: Annotated[
        int | None,
        routing_flag("--prefix-min-match-length", min=0, help="For prefixaware, in characters."),
    ] = None,
    beta: Annotated[
        float | None,
        routing_flag("--loadaware-beta", min=0, help="For loadaware: load's weight, 1 by default."),
    ] = None,
) -> Routing:
    for name, value, reader in (
        ("--session-key", session_key, Logic.SESSION),
        ("--prefix-min-match-length", min_match, Logic.PREFIXAWARE),
        ("--loadaware-beta", beta, Logic.LOADAWARE),
    ):
        if value is not None and logic is not reader:
            log.warning("%s has no effect unless the routing logic is %s", name, reader)
    return Routing(
        logic, session_key, min_match or 0, _DEFAULT.loadaware_beta if beta is None else beta
    )


@takes(server=options.server_settings)
def front_settings(server: ServerSettings) -> ServerSettings:
    if server.sse_keep_alive != ServerSettings().sse_keep_alive:
        log.warning("--sse-keep-alive has no effect: the engines' keep-alives are passed on")
    # Not an engine's default, so that both can run on one machine. It is production-stack's.
    return replace(server, port=8001) if server.port is None else server
