"""The SystemOne dialect: typed questions about a text, for a decision model."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, with_config
from typing_extensions import TypedDict

from shunter.http.errors import ApiError
from shunter.protocols.dialect import Dialect
from shunter.tasks import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS
from shunter.validation import Json

MAX_BODY_BYTES = 8 << 20

_WORDING = {
    401: "Missing or invalid API key",
    413: f"request exceeds the {MAX_BODY_BYTES >> 20} MiB body limit",
}


class _Question(TypedDict):
    instructions: NotRequired[Annotated[Any, Field(description="The question, as text or JSON.")]]
    over: NotRequired[
        Annotated[str | list[str] | None, Field(description="The keys or parts to ask about.")]
    ]


_Options = Annotated[dict[str, Any], Field(min_length=1, max_length=MAX_OPTIONS)]
_Threshold = Annotated[float, Field(ge=0, le=1)] | None


class NoulQuestion(_Question):
    type: Literal["noul"]
    criteria: NotRequired[dict[Literal["true", "false"], Any] | None]
    """What yes and no mean."""


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    criteria: Annotated[dict[str, Any], Field(min_length=2, max_length=MAX_OPTIONS)]
    """Names, each with a description or null."""


class ScoreQuestion(_Question):
    type: Literal["score"]
    criteria: Annotated[list[Any], Field(min_length=2, max_length=MAX_LEVELS)]
    """Distinct levels, from 0 up."""


class SetQuestion(_Question):
    type: Literal["set"]
    criteria: _Options
    """Names, each with a description or null."""
    threshold: NotRequired[_Threshold]
    """In place of the model's calibrated one."""


class SpanQuestion(_Question):
    type: Literal["span"]
    criteria: _Options
    """Labels, each with a description or null."""
    threshold: NotRequired[_Threshold]
    """In place of the model's calibrated one."""
    head: NotRequired[Literal["router", "broad"] | None]
    """Only for a model that has both."""


# `decisions` checks a query itself, since clients match the wording of its refusals.
@with_config(extra="forbid", use_attribute_docstrings=True)
class SystemOneQuery(TypedDict):
    model: str
    """The name under which it is served."""
    state: str | dict[str, Any] | list[Any]
    """A text, or an object whose keys choose the parts `user`, `context` and `answer`."""
    questions: Annotated[
        dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion | SetQuestion | SpanQuestion],
        Field(min_length=1, max_length=MAX_QUESTIONS),
    ]
    """By the ids that their answers will have."""


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float
    """The probability of yes. For a span question, the highest of any word."""


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    confidence: float
    """The lead of the likeliest name over the next."""
    probabilities: dict[str, float]


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float
    """The expected level."""
    confidence: float
    legend: dict[str, Any]
    probabilities: dict[str, float]


class FoundSpan(TypedDict):
    """Offsets count code points, in the value of the key that `over` names or else in the part."""

    label: str
    start: int
    end: int
    text: str
    probability: float


class FoundSet(TypedDict):
    selected: list[str]
    probabilities: dict[str, float]


class SystemOneUsage(TypedDict):
    input_tokens: int
    output_tokens: int


class SystemOneReply(TypedDict):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    """By the questions' ids. A set has one for each name, under `ID.NAME`."""
    usage: SystemOneUsage
    spans: NotRequired[dict[str, list[FoundSpan]]]
    span_heads: NotRequired[dict[str, Literal["router", "broad"]]]
    sets: NotRequired[dict[str, FoundSet]]
    thresholds: NotRequired[dict[str, float]]


class SystemOneFault(TypedDict):
    loc: list[str | int]
    msg: str
    type: str | None


class SystemOneFailure(TypedDict):
    detail: str | list[SystemOneFault]
    """A list for a query that is faulty or too long."""


def error_envelope(error: ApiError) -> tuple[int, SystemOneFailure]:
    return error.status, SystemOneFailure(detail=_WORDING.get(error.status, str(error)))


class SystemOneDialect(Dialect):
    key_variable = "VELA2_API_KEY"
    name_variable = "VELA2_MODEL_NAME"

    def listing(self, name: str) -> Json:
        entry = {"release_date": self.card.released, "description": self.card.description}
        return {"models": [{"name": name, **entry}]}
