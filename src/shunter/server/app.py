"""Mounts the routes of a model's task, beside those that every model has."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from fastapi import APIRouter
from starlette.types import ASGIApp

from shunter.http.app import create_app, document_router
from shunter.http.openapi import describe
from shunter.http.settings import ServerSettings
from shunter.protocols import ENVELOPES
from shunter.server import page
from shunter.server.reference import Cards, reference
from shunter.server.routes import (
    adapters,
    control,
    decisions,
    embeddings,
    generation,
    models,
    props,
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
from shunter.tasks import Capability
from shunter.validation import Json

_COMMON = (
    tokens.router,
    adapters.router,
    control.router,
    models.router,
    props.router,
    status.health_router,
    status.router,
)


class _Task(NamedTuple):
    capability: Capability
    router: APIRouter
    does: str
    denial: str
    flag: str = ""
    """With which a language model can be given this task."""


_TASKS: Mapping[type[Service], _Task] = {
    TextService: _Task(
        "text",
        generation.router,
        "generates text: use /v1/chat/completions",
        "does not generate text",
    ),
    DecisionService: _Task(
        "decisions",
        decisions.router,
        "makes decisions: use /v1/systemone",
        "is not a decision model",
    ),
    EmbeddingService: _Task(
        "embeddings",
        embeddings.embedding_router,
        "embeds: use /v1/embeddings",
        "does not embed",
        "--task embed",
    ),
    RerankingService: _Task(
        "reranking",
        embeddings.rerank_router,
        "reranks: use /v1/rerank",
        "does not rerank",
        "--task rerank",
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
    routers = [own.router, *_COMMON]

    @cache
    def document() -> Json:
        plain = describe([*routers, document_router], ENVELOPES, keyed=bool(settings.api_key))
        return reference(plain, [{"id": service.name}])

    app = create_app(routers, settings, ENVELOPES, elsewhere=elsewhere, document=document)
    app.state.service = service
    return service.dialect.wrap(page.mounted_on(app))


def engine_routers() -> list[tuple[Capability | None, APIRouter]]:
    """Every route that an engine can have, with what its model must be able to do."""
    tasks = ((task.capability, task.router) for task in _TASKS.values())
    return [*tasks, *((None, router) for router in _COMMON)]


def describe_all_tasks(own: Sequence[APIRouter], *, keyed: bool) -> Callable[[Cards], Json]:
    """For a server in front of several models: its OpenAPI document, given their cards.

    It answers the routes of `own` itself, and hands any other to the model that a request names.
    """
    own = [*own, document_router]
    forwarded = [router for _, router in engine_routers()]
    plain = describe([*own, *forwarded], ENVELOPES, keyed=keyed)
    answered = {getattr(route, "path_format", "") for router in own for route in router.routes}
    return lambda cards: reference(plain, cards, by_query=plain["paths"].keys() - answered)


def _advice(own: _Task, asked: _Task) -> str:
    advice = f"This model {asked.denial}. It {own.does}"
    if asked.flag and own is _TASKS[TextService]:
        advice += f". If it was trained for this route, serve it with {asked.flag}"
    return advice
