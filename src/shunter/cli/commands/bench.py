"""`shunter bench`."""

import json
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Annotated

import typer

from shunter import runtime
from shunter.backends.cpu import CpuBackend
from shunter.bench.run import Result, measure, race
from shunter.bench.targets import ServerTarget
from shunter.bench.workloads import USUAL, WORKLOADS
from shunter.checkpoints import dummy_checkpoint
from shunter.cli import options, servers
from shunter.cli.flags import flag, takes
from shunter.cli.guards import checked_key
from shunter.client import Client
from shunter.errors import ShunterError
from shunter.settings import Settings, Speculation, no_effect, overrule

log = logging.getLogger(__name__)


@takes(measured=servers.model_or_server)
def command(
    measured: servers.ModelOrServer,
    against: Annotated[
        list[str] | None,
        flag("--against", metavar="URL", help="Another server, to take turns with the first."),
    ] = None,
    random_weights: Annotated[
        bool, flag("--random", help="Use random weights for a catalogue name or a config.json.")
    ] = False,
    only: Annotated[str, flag("--only", help="Workloads to run. There is also long.")] = USUAL,
    rounds: Annotated[int, flag("--rounds", min=1, help="Figures are medians of these.")] = 5,
    profile: Annotated[bool, flag("--profile", help="Show where the native time goes.")] = False,
    api_key: Annotated[str | None, flag("--api-key", help="Sent to the servers.")] = None,
    as_json: Annotated[bool, flag("--json", help="Print one JSON object per workload.")] = False,
) -> None:
    """Measure a model against this machine's limits, or a running server given by its URL."""
    settings, wanted = measured
    workloads = only.split(",")
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(WORKLOADS)}")

    if options.is_server(settings.model):
        if random_weights or profile:
            raise ShunterError("--random and --profile are for a model in this process, not a URL")
        api_key = checked_key("--api-key", api_key)
        targets = {settings.model: _server(settings.model, api_key, wanted)}
        targets |= {url: _server(url, api_key, wanted, is_peer=True) for url in against or ()}
        _print(race(targets, workloads, rounds), as_json)
        return

    if against:
        raise ShunterError("--against is for servers: give a URL as the model")
    if api_key:
        no_effect("--api-key", "the model runs in this process")
    loaded = _start(settings, random_weights)
    with closing(loaded.engine):
        if profile and not isinstance(loaded.backend, CpuBackend):
            no_effect("--profile", "only the CPU back end keeps a profile")
        typer.echo(f"{settings.model} on {loaded.backend.description}, speculation off", err=True)
        _print(measure(loaded, workloads, rounds, profile), as_json)


def _server(
    url: str, api_key: str | None, wanted: str | None, *, is_peer: bool = False
) -> ServerTarget:
    """A peer may know the same model by another name."""
    client = Client(url, api_key)
    model = servers.choose_model(client, None if is_peer and not client.has(wanted) else wanted)
    if len(client.cards) > 1 or wanted not in (None, model):
        log.info("Measuring %s at %s", model, client.url)
    return ServerTarget(url, api_key, model)


def _start(settings: Settings, random_weights: bool) -> runtime.Runtime:
    settings = overrule(settings, "only the model itself is measured", "lora_modules")
    reason = "speculation is off here, since random prompts would flatter it"
    settings = replace(
        overrule(settings, reason, "draft", "draft_model"), speculative=Speculation.OFF
    )
    if not random_weights:
        return runtime.start(settings)
    files = ("mmproj", "pins", *["checkpoint"] * (settings.checkpoint != settings.model))
    overrule(settings, "--random makes up the weights", *files)
    return runtime.start(settings, dummy_checkpoint(settings.model))


def _print(results: Iterable[Result], as_json: bool) -> None:
    for result in results:
        if as_json:
            typer.echo(json.dumps(asdict(result)))
            continue
        beside = (
            f"{ratio:.2f} x {name} ({rate:.1f})" for name, (rate, ratio) in result.beside.items()
        )
        typer.echo(
            f"{result.workload:8}{result.tokens_per_second:9.1f} tokens/s   " + "   ".join(beside)
        )
        if shares := [
            f"{name} {part:.1%}" for name, part in result.profile.items() if part > 0.002
        ]:
            typer.echo(" " * 8 + ", ".join(shares))
