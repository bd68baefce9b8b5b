"""`shunter pull`."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from shunter.chat.template import ChatTemplate
from shunter.cli import options
from shunter.cli.flags import flag, takes
from shunter.cli.logs import one_line
from shunter.errors import NoRoomError
from shunter.preparation import prepare
from shunter.progress import in_units
from shunter.settings import Settings, overrule
from shunter.tasks import TextGeneration

log = logging.getLogger(__name__)

_IDLE = "it changes neither what is fetched nor whether it fits"


@takes(settings=options.imageless_settings)
def command(
    settings: Settings,
    ignore_memory: Annotated[
        bool, flag("--ignore-memory", help="Fetch it even if it does not fit on this machine.")
    ] = False,
) -> None:
    """Download a model, and check that it will load with these flags."""
    settings = overrule(settings, _IDLE, "threads", "cache_dir_mb", "truncate_state")
    streaming = overrule(settings.streaming, _IDLE, "io_threads", "direct")
    prepared = prepare(replace(settings, streaming=streaming), must_fit=not ignore_memory)
    checkpoint = prepared.checkpoint
    vocabulary = checkpoint.vocabulary()
    if vocabulary.chat_template and isinstance(prepared.model.task, TextGeneration):
        ChatTemplate(vocabulary.chat_template, vocabulary.special_tokens, str)
    checkpoint.digest()  # It is remembered, so the first start need not read every byte twice.
    size = in_units(sum(path.stat().st_size for path in checkpoint.files))
    checked = f"{settings.model} is on disk ({size}) and passes the checks of a load"
    try:
        verdict = prepared.forecast()
    except NoRoomError as error:
        if not ignore_memory:
            raise NoRoomError(f"{checked}, but {error}") from None
        verdict = f"It will be refused here: {error}"
    typer.echo(one_line(f"{checked}. {verdict}."))
