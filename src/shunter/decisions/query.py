"""Reads a query. Callers see only the first check that fails, so their order is part of the API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from shunter.decisions.documents import as_text, is_blank
from shunter.decisions.rejection import Rejection, TooLong
from shunter.decisions.state import Field, State, read_state
from shunter.tasks import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS

SPAN_HEADS = ["router", "broad"]

_QUERY_KEYS = ("state", "model", "questions")
_QUESTION_KEYS = {"type", "instructions", "criteria", "over"}
_NOUL_DESCRIPTIONS = {
    "true": "Yes. The statement or question is satisfied.",
    "false": "No. The statement or question is not satisfied.",
}


class Kind(StrEnum):
    NOUL = "noul"
    CHOICE = "choice"
    SCORE = "score"
    SPAN = "span"
    SET = "set"

    @property
    def task(self) -> str:
        """What the model is asked to do: to it, a noul is a choice between no and yes."""
        return Kind.CHOICE if self is Kind.NOUL else self


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    id: str
    kind: Kind
    text: str
    options: dict[str, str]
    """Names and their descriptions. A span question's are its labels."""
    targets: tuple[str, ...]
    """The roles of the parts that it is about, in their order."""
    field: Field | None = None
    """The only range in which spans are wanted."""
    threshold: float | None = None
    head: str | None = None
    levels: Sequence[object] = ()
    """A score's, as they were sent."""

    @property
    def can_abstain(self) -> bool:
        return self.kind.task == Kind.CHOICE

    def view(self, name: str) -> str:
        """The id under which one option of a set is also answered as a noul."""
        return f"{self.id}.{name}"


@dataclass(frozen=True, slots=True)
class Query:
    model: str
    state: State
    questions: list[Question]


def read_query(body: Mapping[str, Any], names: Sequence[str], span_heads: Sequence[str]) -> Query:
    """The model is served under `names`. It offers a choice of `span_heads`, or none."""
    for key in _QUERY_KEYS:
        if key not in body:
            raise Rejection("Field required", key, code="missing")
    _refuse_extras(body.keys() - _QUERY_KEYS)
    if not isinstance(body["model"], str) or is_blank(body["model"]):
        raise Rejection("model must not be empty or whitespace", "model")
    if body["model"] not in names:
        raise Rejection("Model is not served by this runtime", "model", code="value_error.model")
    state = read_state(body["state"])

    sent = body["questions"]
    if not (isinstance(sent, dict) and sent):
        raise Rejection("questions must be a non-empty object of named questions", "questions")
    if len(sent) > MAX_QUESTIONS:
        raise TooLong(f"a request may hold at most {MAX_QUESTIONS} questions")
    questions = [_read_question(id_, each, state, span_heads) for id_, each in sent.items()]
    for question in questions:
        for view in map(question.view, question.options if question.kind is Kind.SET else ()):
            if view in sent:
                raise Rejection("collides with the Noul view of a set label", "questions", view)
    for question in questions:
        if question.kind is Kind.SPAN and len(question.targets) > 1:
            message = "a span question must be over a single part of the state"
            raise Rejection(message, "questions", question.id, "over")
    return Query(body["model"], state, questions)


def _read_question(id_: str, sent: object, state: State, span_heads: Sequence[str]) -> Question:
    if is_blank(id_):
        raise Rejection("question IDs must not be empty or whitespace", "questions")
    if not isinstance(sent, dict):
        raise Rejection("a question must be an object with a type", "questions")
    try:
        kind = _read_kind(sent, bool(span_heads))
        instructions, over, criteria = map(sent.get, ("instructions", "over", "criteria"))
        if is_blank(instructions):
            raise Rejection("instructions must not be empty or whitespace", "instructions")
        return Question(
            id_,
            kind,
            text=_text_or_nothing(instructions),
            targets=_read_targets(over, kind, state),
            field=state.fields.get(over) if isinstance(over, str) else None,
            options=_read_options(criteria, kind),
            threshold=_read_threshold(sent.get("threshold")),
            head=_read_head(sent.get("head"), span_heads),
            levels=criteria if isinstance(criteria, list) else (),
        )
    except Rejection as rejection:
        rejection.location = ("questions", id_, *rejection.location)
        raise


def _read_kind(sent: Mapping[str, Any], has_heads: bool) -> Kind:
    kinds = [kind.value for kind in Kind]
    if sent.get("type") not in kinds:
        raise Rejection(f"type must be one of {kinds}", "type", code="literal_error")
    kind = Kind(sent["type"])
    extras = sent.keys() - _QUESTION_KEYS
    if kind in (Kind.SPAN, Kind.SET):
        extras.discard("threshold")
    if kind is Kind.SPAN and has_heads:
        extras.discard("head")
    _refuse_extras(extras)
    return kind


def _read_targets(over: object, kind: Kind, state: State) -> tuple[str, ...]:
    present = tuple(state.parts)
    if over is None and kind is Kind.SPAN:
        return ("answer",) if "answer" in present else present[:1]
    if over is None:
        return present
    found = set()
    for name in over if isinstance(over, list) else [over]:
        if not isinstance(name, str):
            raise Rejection("over must be a state key, a part name or a list of them", "over")
        if not (role := state.role_of(name)):
            known = f"fields: {sorted(state.fields)}, parts: {list(present)}"
            raise Rejection(f"'{name}' is not a field of the state ({known})", "over")
        found.add(role)
    if not found:
        raise Rejection("over must not be empty", "over")
    return tuple(role for role in present if role in found)


def _read_options(criteria: object, kind: Kind) -> dict[str, str]:
    if kind is Kind.NOUL:
        return _read_noul({} if criteria is None else criteria)
    if kind is Kind.SCORE:
        return _read_levels(criteria)
    fewest = 2 if kind is Kind.CHOICE else 1
    if not (isinstance(criteria, dict) and fewest <= len(criteria) <= MAX_OPTIONS):
        message = f"{kind} criteria must be an object with {fewest} to {MAX_OPTIONS} entries"
        raise Rejection(message, "criteria")
    for name, description in criteria.items():
        if is_blank(name) or is_blank(description):
            message = "option names and descriptions must not be empty or whitespace"
            raise Rejection(message, "criteria", name)
    return {name: _text_or_nothing(description) for name, description in criteria.items()}


def _read_noul(criteria: object) -> dict[str, str]:
    if not isinstance(criteria, dict) or criteria.keys() - _NOUL_DESCRIPTIONS:
        raise Rejection("noul criteria is an object with optional true / false", "criteria")
    described = {}
    for key, default in _NOUL_DESCRIPTIONS.items():
        if is_blank(criteria.get(key)):
            raise Rejection("Noul criterion must not be empty or whitespace", "criteria", key)
        described[key] = _text_or_nothing(criteria.get(key)) or default
    return {"no": described["false"], "yes": described["true"]}


def _read_levels(levels: object) -> dict[str, str]:
    if not (isinstance(levels, list) and 2 <= len(levels) <= MAX_LEVELS):
        raise Rejection(f"score criteria must be a list of 2 to {MAX_LEVELS} levels", "criteria")
    for index, level in enumerate(levels):
        if level is None or is_blank(level):
            raise Rejection("Score criterion must not be empty or whitespace", "criteria", index)
    options = dict.fromkeys(map(as_text, levels), "")
    if len(options) < len(levels):
        raise Rejection("score levels must be distinct", "criteria")
    return options


def _read_threshold(value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise Rejection("threshold must be a number in [0, 1]", "threshold")
    return float(value)


def _read_head(head: Any, available: Sequence[str]) -> str | None:
    if head is None:
        return None
    if head not in SPAN_HEADS:
        raise Rejection(f"head must be one of {SPAN_HEADS}", "head", code="literal_error")
    if head not in available:
        raise Rejection(f"this package has no {head} head", "head")
    return str(head)


def _refuse_extras(keys: set[str]) -> None:
    if keys:
        raise Rejection("Extra inputs are not permitted", min(keys), code="extra_forbidden")


def _text_or_nothing(value: object) -> str:
    return "" if value is None else as_text(value)
