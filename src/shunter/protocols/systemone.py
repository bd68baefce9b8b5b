"""The SystemOne dialect: typed questions about a text, for a decision model."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from shunter.http.errors import ApiError
from shunter.protocols.dialect import Dialect
from shunter.validation import Json

MAX_BODY_BYTES = 8 << 20

_WORDING = {
    401: "Missing or invalid API key",
    413: f"request exceeds the {MAX_BODY_BYTES >> 20} MiB body limit",
}


class SystemOneQuestion(TypedDict):
    type: Literal["noul", "choice", "score", "span", "set"]
    instructions: NotRequired[Any]
    criteria: NotRequired[dict[str, Any] | list[Any] | None]
    over: NotRequired[str | list[str] | None]
    threshold: NotRequired[float | None]
    head: NotRequired[Literal["router", "broad"] | None]


class SystemOneQuery(TypedDict):
    """`decisions` checks a query itself, since clients match the wording of its refusals."""

    model: str
    state: str | dict[str, Any] | list[Any]
    questions: dict[str, SystemOneQuestion]


class SystemOneReply(TypedDict):
    model: str
    answers: dict[str, dict[str, Any]]
    usage: dict[str, int]
    spans: NotRequired[dict[str, list[dict[str, Any]]]]
    span_heads: NotRequired[dict[str, str]]
    sets: NotRequired[dict[str, dict[str, Any]]]
    thresholds: NotRequired[dict[str, float]]


class SystemOneFault(TypedDict):
    loc: list[str | int]
    msg: str
    type: str | None


class SystemOneFailure(TypedDict):
    detail: str | list[SystemOneFault]


def error_envelope(error: ApiError) -> tuple[int, SystemOneFailure]:
    return error.status, SystemOneFailure(detail=_WORDING.get(error.status, str(error)))


class SystemOneDialect(Dialect):
    key_variable = "VELA2_API_KEY"
    name_variable = "VELA2_MODEL_NAME"

    def listing(self, name: str) -> Json:
        entry = {"release_date": self.card.released, "description": self.card.description}
        return {"models": [{"name": name, **entry}]}
