"""`shunter deploy`."""

import logging
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from shunter.cli.flags import flag, takes
from shunter.cli.routing import (
    TOKENIZER_FLAG,
    front_settings,
    routing_settings,
    warn_of_other_policies,
)
from shunter.errors import ShunterError
from shunter.http.settings import ServerSettings
from shunter.router.settings import RouterSettings, Routing
from shunter.settings import no_effect, overrule

log = logging.getLogger(__name__)

_cluster = partial(flag, rich_help_panel="Cluster")

_CHOSEN = "is chosen for each replica; leave it out"
_OF_THE_ROUTER = "guards the router, which is all that callers reach; put it before the --"
_NOT_FOR_ENGINES = {
    **dict.fromkeys(("--host", "--port", "--api-key", "--api-key-file"), _CHOSEN),
    "--kv-events-config": _CHOSEN,
    **dict.fromkeys(("--allowed-origins", "--cors-origins", "--allowed-hosts"), _OF_THE_ROUTER),
    "--public-routes": "would show nothing, since the router has no /v1/experts; leave it out",
}
_TARGET_REQUESTS = 8


@takes(routing=routing_settings, server=front_settings)
def command(
    model: Annotated[str, typer.Argument(help="As for `shunter serve`. Every node must find it.")],
    routing: Routing,
    server: ServerSettings,
    serve_flags: Annotated[
        list[str] | None, typer.Argument(help="After `--`: flags for each `shunter serve`.")
    ] = None,
    address: Annotated[str, _cluster("--address", help="Of the Ray cluster.")] = "auto",
    name: Annotated[str, _cluster("--name", help="Of the Ray Serve application.")] = "shunter",
    replicas: Annotated[int, _cluster("--replicas", min=1, help="Engines to keep running.")] = 1,
    max_replicas: Annotated[
        int | None, _cluster("--max-replicas", min=1, help="Scale up to this many under load.")
    ] = None,
    target_requests: Annotated[
        int, _cluster("--target-requests", min=1, help="On each engine, which scaling aims for.")
    ] = _TARGET_REQUESTS,
    cpus: Annotated[int, _cluster("--cpus", min=1, help="Cores, and threads, of each engine.")] = 1,
    gpus: Annotated[float, _cluster("--gpus", min=0, help="GPUs of each engine.")] = 0,
    tokenizer: Annotated[str | None, TOKENIZER_FLAG] = None,
) -> None:
    """Run engines and a router on an existing Ray cluster."""
    max_replicas = max_replicas or replicas
    if max_replicas < replicas:
        raise typer.BadParameter("it is less than --replicas", param_hint="--max-replicas")
    serve_flags = serve_flags or []
    for given in (each.partition("=")[0].replace("_", "-") for each in serve_flags):
        if given in _NOT_FOR_ENGINES:
            raise ShunterError(f"{given} {_NOT_FOR_ENGINES[given]}")
    server = overrule(server, "Ray drains the router", "drain_seconds")
    if target_requests != _TARGET_REQUESTS and max_replicas == replicas:
        no_effect("--target-requests", "--max-replicas leaves no room to scale")
    warn_of_other_policies(routing, tokenizer, routing.logic)
    if not find_spec("ray"):
        raise ShunterError("deploying needs Ray: pip install 'shunter[ray]'")
    from shunter.router.launch.ray_serve import Deployment, deploy

    arguments = [_portable(model), "--threads", str(cpus), *serve_flags]
    deployment = Deployment(name, arguments, replicas, max_replicas, target_requests, cpus, gpus)
    settings = RouterSettings(tokenizer=_portable(tokenizer or model))
    deploy(address, deployment, settings, routing, server)
    log.info("%s is served on port %s of the head node", model, server.port)


def _portable(source: str) -> str:
    """Replicas have working directories of their own."""
    return str(Path(source).absolute()) if Path(source).exists() else source
