"""Where the server that a model's clients were written for departs from OpenAI's habits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from starlette.types import ASGIApp

from shunter.tasks import ModelCard
from shunter.validation import InputT, Json, validate


@dataclass(frozen=True)
class Dialect:
    """This one departs from none."""

    card: ModelCard

    final_usage: ClassVar[bool] = False
    """The event that finishes a stream carries the usage, without being asked to."""
    port_variable: ClassVar[str | None] = None
    """The environment variable that gives the port when no flag does."""
    key_variable: ClassVar[str | None] = None
    name_variable: ClassVar[str | None] = None

    def validate(self, kind: type[InputT], body: Mapping[str, Any]) -> InputT:
        return validate(kind, body)

    def home(self) -> Json:
        """Fields of `GET /`, which add to the server's own and replace them."""
        return {}

    def listing(self, name: str) -> Json:
        """More fields of `GET /v1/models`."""
        return {}

    def wrap(self, app: ASGIApp) -> ASGIApp:
        return app
