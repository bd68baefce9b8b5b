"""Chooses the service for a model's task. It is apart from `startup`, which needs no server."""

from shunter.chat import ChatSettings
from shunter.cli.requests import RequestDefaults
from shunter.cli.startup import open_generator
from shunter.models.model import Embedding, Reranking
from shunter.runtime import Runtime
from shunter.server.service import (
    DecisionService,
    EmbeddingService,
    RerankingService,
    Service,
    TextService,
)
from shunter.settings import overrule
from shunter.tasks import TextGeneration


def open_service(
    loaded: Runtime, chat: ChatSettings, defaults: RequestDefaults, name: str | None
) -> Service:
    if isinstance(loaded.model.task, TextGeneration):
        return TextService(loaded, open_generator(loaded, chat, defaults), name)
    for asked in (chat, defaults):
        overrule(asked, "this model generates no text")
    if isinstance(loaded.model.task, Embedding):
        return EmbeddingService(loaded, name)
    if isinstance(loaded.model.task, Reranking):
        return RerankingService(loaded, name)
    return DecisionService(loaded, name)
