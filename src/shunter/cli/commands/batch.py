"""`shunter batch`."""

import gc
import logging
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from shunter import batches
from shunter.batches.batch import Tally
from shunter.chat import ChatSettings
from shunter.cli import options, requests, startup
from shunter.cli.flags import flag, takes
from shunter.cli.services import open_service
from shunter.engine.reports import EngineStats
from shunter.settings import Settings

log = logging.getLogger(__name__)

SOME_FAILED = 3
"""The exit status of a run that has ended, with an error for some line."""


@takes(
    settings=options.model_settings, chat=requests.chat_settings, defaults=requests.RequestDefaults
)
def command(
    settings: Settings,
    chat: ChatSettings,
    defaults: requests.RequestDefaults,
    source: Annotated[Path, typer.Argument(metavar="IN", help="Requests, one on each line.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Answers. A run resumes from it.")],
    name: Annotated[
        str | None, flag("--served-model-name", help="The model's id in the answers.")
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    logging.getLogger("shunter.requests").setLevel(logging.ERROR)
    with batches.open_batch(source, target) as batch:
        loaded = startup.start(settings)
        with closing(loaded.engine):
            service = open_service(loaded, chat, defaults, name)
            gc.freeze()  # Nothing loaded so far will become garbage.
            began = time.monotonic()
            batches.run(batch, service)
            _summarise(batch.tally, loaded.engine.stats(), time.monotonic() - began)
    if batch.tally.failed:
        raise typer.Exit(SOME_FAILED)


def _summarise(tally: Tally, stats: EngineStats, seconds: float) -> None:
    log.info(
        "This run: %.1f s, %d prompt tokens of which %d were cached, %d generated",
        *(seconds, stats.prompt_tokens, stats.cached_prompt_tokens, stats.generated_tokens),
    )
    counts = {"in earlier runs": tally.resumed, "shortened": tally.shortened}
    details = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    answered = f"{tally.answered} answered" + (details and f" ({details})")
    log.info("Finished %d lines: %s, %d failed", tally.lines, answered, tally.failed)
