"""Chooses the service for a model's task. It is apart from `startup`, which needs no server."""

from shunter.chat import ChatSettings
from shunter.cli.options import RequestDefaults
from shunter.cli.startup import open_generator
from shunter.runtime import Runtime
from shunter.server.service import DecisionService, Service, TextService
from shunter.settings import overrule
from shunter.tasks import TextGeneration


def open_service(
    loaded: Runtime, chat: ChatSettings, defaults: RequestDefaults, name: str | None
) -> Service:
    if isinstance(loaded.model.task, TextGeneration):
        return TextService(loaded, open_generator(loaded, chat, defaults), name)
    for asked in (chat, defaults):
        overrule(asked, "this model generates no text")
    return DecisionService(loaded, name)
