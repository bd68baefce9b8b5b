"""`shunter bench`."""

import json
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Annotated

import typer

from shunter import runtime
from shunter.bench.run import Result, measure, race
from shunter.bench.targets import ServerTarget
from shunter.bench.workloads import WORKLOADS
from shunter.checkpoints import random_checkpoint
from shunter.cli import options
from shunter.cli.flags import flag, takes
from shunter.client import is_url
from shunter.errors import ShunterError
from shunter.settings import Settings


@takes(settings=options.model_settings)
def command(
    settings: Settings,
    against: Annotated[
        list[str] | None,
        flag("--against", metavar="URL", help="Another server, to take turns with the first."),
    ] = None,
    random_weights: Annotated[
        bool, flag("--random", help="Invent weights for a catalogue name or a config.json.")
    ] = False,
    only: Annotated[str, flag("--only", help="Workloads to run.")] = ",".join(WORKLOADS),
    rounds: Annotated[int, flag("--rounds", min=1, help="Figures are medians of these.")] = 5,
    profile: Annotated[bool, flag("--profile", help="Show where the native time goes.")] = False,
    api_key: Annotated[str | None, flag("--api-key", help="Sent to the servers.")] = None,
    as_json: Annotated[bool, flag("--json", help="Print one JSON object per workload.")] = False,
) -> None:
    """Measure a model against this machine's limits, or a running server given by its URL."""
    workloads = only.split(",")
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(WORKLOADS)}")

    if is_url(settings.model):
        if random_weights or profile or settings != Settings(settings.model):
            raise ShunterError("a running server keeps its own model and engine settings")
        targets = {url: ServerTarget(url, api_key) for url in [settings.model, *(against or ())]}
        _print(race(targets, workloads, rounds), as_json)
        return

    if against or api_key:
        raise ShunterError("--against and --api-key are for servers: give a URL as the model")
    checkpoint = random_checkpoint(settings.model) if random_weights else None
    # Random prompts make models repeat themselves, which would flatter speculation.
    loaded = runtime.start(replace(settings, draft=0), checkpoint)
    with closing(loaded.engine):
        typer.echo(f"{settings.model} on {loaded.backend.description}, speculation off", err=True)
        _print(measure(loaded, workloads, rounds, profile), as_json)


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
