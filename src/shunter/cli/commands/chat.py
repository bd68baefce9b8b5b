"""`shunter chat`."""

import inspect
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from shunter.chat import ChatSettings
from shunter.checkpoints.catalogue import find_entry
from shunter.checkpoints.hub_names import parse_hub_name
from shunter.checkpoints.locations import existing_path
from shunter.cli import options, requests, servers
from shunter.cli.flags import declare, flag, takes
from shunter.cli.guards import checked_key
from shunter.cli.terminal import partners
from shunter.cli.terminal.conversation import Conversation
from shunter.cli.terminal.keyboard import open_history
from shunter.cli.terminal.piped import single_message
from shunter.client import Client, is_url
from shunter.settings import Settings, no_effect, overrule

log = logging.getLogger(__name__)


class _Partner(NamedTuple):
    settings: Settings
    served_model: str | None
    words: list[str]
    """The start of the prompt, if that stood where the model's name can."""


def _partner(**flags: Any) -> _Partner:
    first, named = flags["model"], flags["model_option"]
    if first and named not in (None, servers.default_model()) and not _can_be_model(first):
        return _Partner(*servers.model_or_server(**flags | {"model": None}), [first])
    return _Partner(*servers.model_or_server(**flags), [])


def _can_be_model(text: str) -> bool:
    return bool(is_url(text) or existing_path(text) or parse_hub_name(text) or find_entry(text))


declare(_partner, inspect.signature(options.model_or_server).parameters.values())


@takes(partner=_partner, chat=requests.chat_settings, sampling=requests.RequestDefaults)
def command(
    partner: _Partner,
    chat: ChatSettings,
    sampling: requests.RequestDefaults,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="A message to answer once. Piped input comes before it."),
    ] = None,
    system: Annotated[str | None, flag("--system", help="A system message.")] = None,
    api_key: Annotated[str | None, flag("--api-key", help="The server's key.")] = None,
    no_markdown: Annotated[
        bool, flag("--no-markdown", help="Print answers as they are, on a terminal too.")
    ] = False,
    history_file: Annotated[
        Path | None, flag("--history-file", help="Keep what is typed here, for later chats.")
    ] = None,
) -> None:
    """Talk to a model, or to a running server given by its URL."""
    settings, wanted, words = partner
    message = single_message([*words, *(prompt or ())])
    if history_file and message is not None:
        no_effect("--history-file", "nothing is typed")
    history = open_history(history_file if message is None else None)
    with ExitStack() as stack:
        if options.is_server(settings.model):
            overrule(chat, options.SERVER_DECIDES, "template", "context_management")
            client = Client(settings.model, checked_key("--api-key", api_key))
            variables = {"chat_template_kwargs": chat.variables} if chat.variables else {}
            answer = partners.remote(client, wanted, {**sampling.as_fields(), **variables})
        else:
            if api_key:
                no_effect("--api-key", "the model runs in this process")
            answer = stack.enter_context(partners.local(settings, chat, sampling, bool(system)))
        conversation = Conversation(answer, system, markdown=not no_markdown)
        if message is None:
            conversation.interact(history)
        elif message.strip():
            conversation.ask(message)
        else:
            log.warning("There is nothing to answer: the message is empty")
