"""`shunter route`."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shunter.cli.flags import flag, flags_for, takes
from shunter.cli.guards import checked_key
from shunter.cli.routing import (
    TOKENIZER_FLAG,
    front_settings,
    routing_flag,
    routing_settings,
    warn_of_other_policies,
)
from shunter.errors import ShunterError
from shunter.http import listener
from shunter.http.settings import ServerSettings
from shunter.router.app import create_router_app
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.discovery.static import StaticDiscovery, read_config
from shunter.router.settings import (
    DynamicConfig,
    RouterSettings,
    Routing,
    comma_list,
    parse_aliases,
    parse_targets,
)
from shunter.settings import no_effect, overrule

_backends = partial(flag, rich_help_panel="Back ends")
_health = partial(flag, rich_help_panel="Health")
_hidden = partial(typer.Option, hidden=True)


@takes(routing=routing_settings)
def _dynamic_config(
    urls: Annotated[
        str | None,
        _backends(
            "--static-backends", help="URLs, with commas. A DNS name means all its addresses."
        ),
    ] = None,
    models: Annotated[
        str | None,
        _backends(
            "--static-models", help="One for each URL, or for all. By default they are asked."
        ),
    ] = None,
    aliases: Annotated[
        str | None, _backends("--static-aliases", help="alias:model pairs, with commas.")
    ] = None,
    generates: Annotated[
        bool,
        _health("--static-backend-health-checks", help="Also check by generating three tokens."),
    ] = False,
    kinds: Annotated[
        str | None,
        _health("--static-model-types", help="chat, completion, vision, embeddings or rerank."),
    ] = None,
    *,
    routing: Routing,
) -> DynamicConfig:
    if kinds and not generates:
        no_effect("--static-model-types", "--static-backend-health-checks is off")
    for name, given in (("--static-models", models), ("--static-backend-health-checks", generates)):
        if given and not urls:
            no_effect(name, "it applies only to --static-backends")
    model_types = comma_list(kinds or "completion") if generates else []
    targets = parse_targets(comma_list(urls), comma_list(models), model_types)
    return DynamicConfig(targets, parse_aliases(comma_list(aliases)), routing)


_PLAIN_SETTINGS = flags_for(
    RouterSettings(),
    tokenizer=TOKENIZER_FLAG,
    backend_api_key=_backends(
        "--backend-api-key", help="By default, the caller's key is passed on."
    ),
    failovers=routing_flag(
        "--max-failovers",
        "--max-instance-failover-reroute-attempts",
        min=0,
        help="How many more back ends a request may try.",
    ),
    poll_interval=_health(
        "--engine-stats-interval", min=0.05, help="Seconds between polls, DNS and config too."
    ),
    generation_interval=_health(
        "--static-backend-health-check-interval", min=0, help="Seconds between generations."
    ),
    health_timeout=_health(
        "--static-backend-health-check-timeout-seconds",
        min=0.05,
        help="An engine that is silent for this long loses its requests to others.",
    ),
)


@takes(plain=_PLAIN_SETTINGS)
def _settings(plain: RouterSettings) -> RouterSettings:
    return replace(plain, backend_api_key=checked_key("--backend-api-key", plain.backend_api_key))


def _foreign_flags(
    discovery: Annotated[str, _hidden("--service-discovery")] = "static",
    threshold: Annotated[int | None, _hidden("--kv-aware-threshold")] = None,
    lmcache_port: Annotated[int | None, _hidden("--lmcache-controller-port")] = None,
    stats_window: Annotated[int | None, _hidden("--request-stats-window")] = None,
) -> None:
    """production-stack's."""
    if discovery != "static":
        raise ShunterError(
            f"--service-discovery {discovery} is not supported: "
            "give --static-backends the DNS name of a headless service"
        )
    for name, value, reason in (
        ("--kv-aware-threshold", threshold, "any match is weighed against the queue"),
        ("--lmcache-controller-port", lmcache_port, "caches are known from KV events"),
        ("--request-stats-window", stats_window, "load is counted in requests, not in their rate"),
    ):
        if value is not None:
            no_effect(name, reason)


@takes(config=_dynamic_config, settings=_settings, server=front_settings, foreign=_foreign_flags)
def command(
    config: DynamicConfig,
    settings: RouterSettings,
    server: ServerSettings,
    foreign: None,
    file: Annotated[
        Path | None,
        _backends(
            "--dynamic-config-yaml",
            "--dynamic-config-json",
            help="A file that is read again and again.",
        ),
    ] = None,
) -> None:
    """Put many engines behind one address, and send each request where its prefix is cached."""
    if not (file or config.targets):
        raise ShunterError("name the engines, with --static-backends or --dynamic-config-yaml")
    _warn_of_idle_flags(config, settings, read_config(file, config) if file else config)
    socket = listener.bind(server)
    settings = replace(settings, backend_api_key=settings.backend_api_key or server.api_key)
    registry = BackendRegistry(settings, StaticDiscovery(config, file))
    app = create_router_app(registry, server)
    gc.freeze()
    listener.serve(app, socket, server, abort=registry.abort)


def _warn_of_idle_flags(
    flags: DynamicConfig, settings: RouterSettings, used: DynamicConfig
) -> None:
    """`used` is what the config file, as it now stands, leaves of the flags."""
    reason, routing = "the config file overrules it", used.routing
    overrule(flags, reason, targets=used.targets, aliases=used.aliases)
    overrule(flags.routing, reason, logic=routing.logic, session_key=routing.session_key)
    warn_of_other_policies(flags.routing, settings.tokenizer, routing.logic)
    if not any(target.model_type for target in used.targets):
        overrule(settings, "no back end is checked by generating", "generation_interval")
