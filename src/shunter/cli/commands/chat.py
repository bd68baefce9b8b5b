"""`shunter chat`."""

import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from shunter.chat import Caller, ChatSettings
from shunter.chat.markup import Kind
from shunter.cli import options, startup
from shunter.cli.flags import flag, takes
from shunter.cli.guards import checked_key
from shunter.client import Client
from shunter.errors import ShunterError
from shunter.generation import ChatRequest
from shunter.settings import Settings, no_effect, overrule
from shunter.validation import validate

Message = dict[str, str]
Pieces = Generator[tuple[Kind, str], None, None]
Partner = Callable[[list[Message]], Pieces]
"""Answers a conversation. Closing the answer stops the work."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""With these, a model could move the cursor or send the terminal commands."""


@takes(
    settings=options.model_or_server, chat=options.chat_settings, sampling=options.RequestDefaults
)
def command(
    settings: Settings,
    chat: ChatSettings,
    sampling: options.RequestDefaults,
    system: Annotated[str | None, flag("--system", help="A system message.")] = None,
    api_key: Annotated[str | None, flag("--api-key", help="The server's key.")] = None,
) -> None:
    """Talk to a model, or to a running server given by its URL."""
    opening = [{"role": "system", "content": system}] if system else []
    if options.is_server(settings.model):
        overrule(chat, options.SERVER_DECIDES)
        client = Client(settings.model, checked_key("--api-key", api_key))
        _converse(_remote(client, sampling.as_fields()), opening)
        return
    if api_key:
        no_effect("--api-key", "the model runs in this process")
    with _local(settings, chat, sampling, bool(system)) as partner:
        _converse(partner, opening)


def _remote(client: Client, sampling: Mapping[str, float]) -> Partner:
    def answer(messages: list[Message]) -> Pieces:
        for event in client.events("/v1/chat/completions", {"messages": messages, **sampling}):
            _tell_losses(event.get("context_metrics") or {}, event.get("dropped_characters"))
            for choice in event.get("choices", ()):
                delta: dict[str, Any] = choice["delta"]
                yield Kind.REASONING, delta.get("reasoning_content") or ""
                yield Kind.TEXT, delta.get("content") or ""

    typer.echo(_printable(f"Talking to {client.model} at {client.url}"), err=True)
    return answer


@contextmanager
def _local(
    settings: Settings, chat: ChatSettings, sampling: options.RequestDefaults, has_system: bool
) -> Iterator[Partner]:
    def answer(messages: list[Message]) -> Pieces:
        request = validate(ChatRequest, {"messages": messages, "model": adapter})
        generation = generator.prepare(request, Caller())
        (prompt,) = generation.prompts
        _tell_losses(asdict(prompt.context) if prompt.context else {}, prompt.dropped_characters)
        for delta in generation.run():
            yield delta.kind, delta.text

    if len(settings.lora_modules) > 1:
        raise ShunterError("a chat is with one adapter: give --lora-modules only that one")
    adapter = next(iter(settings.lora_modules), None)
    loaded = startup.start(settings)
    with closing(loaded.engine):
        generator = startup.open_generator(loaded, chat, sampling)
        if not generator.prompter.can_chat:
            raise ShunterError(
                f"{settings.model} has no chat template: give one with --chat-template"
            )
        if has_system and generator.task.last_message_only:
            no_effect("--system", "this model reads only the last message")
        yield answer


def _tell_losses(context: Mapping[str, Any], dropped_characters: int | None) -> None:
    """Says what the model was not shown."""
    counts = {fate: context.get(f"{fate}_messages") for fate in ("summarized", "dropped", "cut")}
    notices = []
    if fates := ", ".join(f"{count} {fate}" for fate, count in counts.items() if count):
        notices.append(f"The conversation is too long for the window. Messages: {fates}.")
    if dropped_characters:
        notices.append(
            f"Characters that the model cannot read were left out: {dropped_characters}."
        )
    for notice in notices:
        typer.secho(_printable(notice), fg="yellow", err=True)


def _converse(partner: Partner, opening: list[Message]) -> None:
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _show(partner(asked))
        except ShunterError as error:
            if not sys.stdin.isatty():
                raise
            typer.secho(_printable(str(error)), fg="red", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    """What the user types, or pipes in, until the end of the input."""
    prompt = ""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` editing and history.
        typer.echo("Ctrl-C stops an answer, /clear starts again and Ctrl-D leaves.", err=True)
        prompt = "\n> "
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line


def _show(pieces: Pieces) -> str:
    """Prints an answer as it comes, with its reasoning dimmed on stderr, and returns its text."""
    answer, thinking = "", False
    with closing(pieces), suppress(KeyboardInterrupt):
        for kind, text in pieces:
            if not text:
                continue
            if kind is Kind.REASONING:
                typer.secho(_printable(text), nl=False, dim=True, err=True)
            else:
                if thinking:
                    typer.echo("\n", err=True)
                answer += text
                typer.echo(_printable(text), nl=False)
            thinking = kind is Kind.REASONING
    typer.echo()
    return answer


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)
