"""Who answers a chat: a model in this process, or a server."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from enum import Enum, auto
from typing import Any

from shunter.chat import Caller, ChatSettings
from shunter.chat.markup import Kind
from shunter.cli import startup
from shunter.cli.requests import RequestDefaults
from shunter.cli.servers import choose_model
from shunter.client import Client
from shunter.errors import ShunterError
from shunter.generation import ChatRequest
from shunter.settings import Settings, no_effect
from shunter.validation import validate

log = logging.getLogger(__name__)


class Part(Enum):
    TEXT = auto()
    REASONING = auto()
    NOTICE = auto()
    """Ours, and not the model's: what it was not shown, or why its answer ends early."""


Message = dict[str, str]
Pieces = Generator[tuple[Part, str], None, None]
Partner = Callable[[list[Message]], Pieces]
"""Answers a conversation. Closing the answer stops the work."""

_AT_THE_LIMIT = Part.NOTICE, "The answer reached its limit of tokens."


def remote(client: Client, wanted: str | None, fields: Mapping[str, object]) -> Partner:
    def answer(messages: list[Message]) -> Pieces:
        request = {"model": model, "messages": messages, **fields}
        for event in client.events("/v1/chat/completions", request):
            yield from _losses(event.get("context_metrics") or {}, event.get("dropped_characters"))
            for choice in event.get("choices") or ():
                delta: dict[str, Any] = choice.get("delta") or {}
                # Ollama and vLLM use the second name.
                yield Part.REASONING, delta.get("reasoning_content") or delta.get("reasoning") or ""
                yield Part.TEXT, delta.get("content") or ""
                if choice.get("finish_reason") == "length":
                    yield _AT_THE_LIMIT

    model = choose_model(client, wanted)
    log.info("Talking to %s at %s", model, client.url)
    return answer


@contextmanager
def local(
    settings: Settings, chat: ChatSettings, sampling: RequestDefaults, has_system: bool
) -> Iterator[Partner]:
    def answer(messages: list[Message]) -> Pieces:
        request = validate(ChatRequest, {"messages": messages, "model": adapter})
        generation = generator.prepare(request, Caller())
        (prompt,) = generation.prompts
        context = asdict(prompt.context) if prompt.context else {}
        yield from _losses(context, prompt.dropped_characters)
        for delta in generation.run():
            yield Part.REASONING if delta.kind is Kind.REASONING else Part.TEXT, delta.text
            if delta.finish == "length":
                yield _AT_THE_LIMIT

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


def _losses(context: Mapping[str, Any], dropped_characters: int | None) -> Pieces:
    counts = {fate: context.get(f"{fate}_messages") for fate in ("summarized", "dropped", "cut")}
    if fates := ", ".join(f"{count} {fate}" for fate, count in counts.items() if count):
        yield Part.NOTICE, f"The conversation is too long for the window. Messages: {fates}."
    if count := dropped_characters:
        yield Part.NOTICE, f"Characters that the model cannot read were left out: {count}."
