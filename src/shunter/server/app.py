"""Mounts the routes of a model's task, beside those that every model has."""

from collections.abc import Mapping
from typing import NamedTuple

from fastapi import APIRouter
from starlette.types import ASGIApp

from shunter.http.app import create_app
from shunter.http.settings import ServerSettings
from shunter.protocols import ENVELOPES
from shunter.server import page
from shunter.server.routes import (
    adapters,
    control,
    decisions,
    embeddings,
    generation,
    models,
    status,
    tokens,
)
from shunter.server.service import (
    DecisionService,
    EmbeddingService,
    RerankingService,
    Service,
    TextService,
)

_COMMON = (
    tokens.router,
    adapters.router,
    control.router,
    models.router,
    status.health_router,
    status.router,
)


class _Task(NamedTuple):
    router: APIRouter
    does: str
    denial: str
    flag: str = ""
    """With which a language model can be given this task."""


_TASKS: Mapping[type[Service], _Task] = {
    TextService: _Task(
        generation.router, "generates text: use /v1/chat/completions", "does not generate text"
    ),
    DecisionService: _Task(
        decisions.router, "makes decisions: use /v1/systemone", "is not a decision model"
    ),
    EmbeddingService: _Task(
        embeddings.embedding_router, "embeds: use /v1/embeddings", "does not embed", "--task embed"
    ),
    RerankingService: _Task(
        embeddings.rerank_router, "reranks: use /v1/rerank", "does not rerank", "--task rerank"
    ),
}


def create_server(service: Service, settings: ServerSettings) -> ASGIApp:
    own = _TASKS[type(service)]
    elsewhere = {
        getattr(route, "path", ""): _advice(own, other)
        for other in _TASKS.values()
        if other is not own
        for route in other.router.routes
    }
    app = create_app([own.router, *_COMMON], settings, ENVELOPES, elsewhere=elsewhere)
    app.state.service = service
    return service.dialect.wrap(page.mounted_on(app))


def _advice(own: _Task, asked: _Task) -> str:
    advice = f"This model {asked.denial}. It {own.does}"
    if asked.flag and own is _TASKS[TextService]:
        advice += f". If it was trained for this route, serve it with {asked.flag}"
    return advice
