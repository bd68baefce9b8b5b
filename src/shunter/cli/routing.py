"""The flags that `route` and `deploy` share."""

from dataclasses import replace
from functools import partial

from shunter.cli import options
from shunter.cli.flags import flag, flags_for, takes
from shunter.http.settings import ServerSettings
from shunter.router.settings import Logic, Routing
from shunter.settings import no_effect, overrule

routing_flag = partial(flag, rich_help_panel="Routing")

TOKENIZER_FLAG = routing_flag(
    "--tokenizer",
    metavar="ID|DIR",
    help="It must be the engines' own, or no cached prefix is found. Each engine is checked "
    "as it joins. By default the served name is tried, then the engines' /tokenize.",
)

_OWN_SETTINGS = {
    Logic.SESSION: "session_key",
    Logic.PREFIXAWARE: "prefix_min_match_length",
    Logic.LOADAWARE: "loadaware_beta",
}

routing_settings = flags_for(
    Routing(),
    logic=routing_flag("--routing-logic", help="kvaware minimises queueing plus uncached prefill."),
    session_key=routing_flag("--session-key", help="For session: a header, or a body field."),
    prefix_min_match_length=routing_flag(
        "--prefix-min-match-length", min=0, help="For prefixaware, in characters."
    ),
    loadaware_beta=routing_flag(
        "--loadaware-beta", min=0, help="For loadaware: the weight of load."
    ),
)


def warn_of_other_policies(flags: Routing, tokenizer: str | None, logic: Logic) -> None:
    """`logic` is the one in force, which a config file may have chosen."""
    reason = f"routing by {logic} does not use it"
    if tokenizer and not logic.reads_tokens:
        no_effect("--tokenizer", reason)
    unused = (name for owner, name in _OWN_SETTINGS.items() if owner is not logic)
    overrule(replace(flags, logic=Logic.KVAWARE), reason, *unused)


@takes(server=options.server_settings)
def front_settings(server: ServerSettings) -> ServerSettings:
    server = overrule(server, "the engines' keep-alives are passed on", "sse_keep_alive")
    # Not an engine's default, so that both can run on one machine. It is production-stack's.
    return replace(server, port=8001) if server.port is None else server
