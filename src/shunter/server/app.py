"""Mounts the routes of a model's task, beside those that every model has."""

from fastapi import APIRouter
from starlette.types import ASGIApp

from shunter.http.app import create_app
from shunter.http.settings import ServerSettings
from shunter.protocols import ENVELOPES
from shunter.server import page
from shunter.server.routes import adapters, control, decisions, generation, models, status, tokens
from shunter.server.service import Service, TextService

_COMMON = (
    tokens.router,
    adapters.router,
    control.router,
    models.router,
    status.health_router,
    status.router,
)
_NO_DECISIONS = "This is not a decision model: use /v1/chat/completions"
_NO_TEXT = "This model does not generate text. It makes decisions: use /v1/systemone"


def create_server(service: Service, settings: ServerSettings) -> ASGIApp:
    if isinstance(service, TextService):
        mounted, elsewhere = generation.router, _advice(decisions.router, _NO_DECISIONS)
    else:
        mounted, elsewhere = decisions.router, _advice(generation.router, _NO_TEXT)
    app = create_app([mounted, *_COMMON], settings, ENVELOPES, elsewhere=elsewhere)
    app.state.service = service
    return service.dialect.wrap(page.mounted_on(app))


def _advice(absent: APIRouter, advice: str) -> dict[str, str]:
    return {getattr(route, "path", ""): advice for route in absent.routes}
