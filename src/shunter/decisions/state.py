"""The text that questions are about, sorted into the three parts that the models know."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shunter.decisions.documents import DocumentError, as_text, is_blank, parse_json
from shunter.decisions.rejection import Rejection

ROLES = ("user", "context", "answer")

_ROLE_OF_KEY = {
    **dict.fromkeys(("request", "user", "prompt"), "user"),
    **dict.fromkeys(("source", "context", "document", "tools", "previous_answer"), "context"),
    **dict.fromkeys(("answer", "response"), "answer"),
}


class Field(NamedTuple):
    """Where the value of one key of the state lies in its part."""

    role: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class State:
    parts: dict[str, str]
    """By role, in the order of `ROLES`."""
    fields: dict[str, Field]

    def role_of(self, name: str) -> str | None:
        """The part that a field, a role or a known key stands for."""
        if name in self.fields:
            return self.fields[name].role
        role = _ROLE_OF_KEY.get(name)
        return role if role in self.parts else None


def read_state(value: object) -> State:
    if is_blank(value):
        raise Rejection("state must not be empty or whitespace", "state")
    if isinstance(value, str):
        value = _unwrap(value)
    if isinstance(value, str | list):
        value = {"request": value}
    if not (isinstance(value, dict) and value):
        raise Rejection("state must be a non-empty string, JSON object or JSON array", "state")

    state = State({}, {})
    for role in ROLES:
        entries = {k: v for k, v in value.items() if _ROLE_OF_KEY.get(k.lower(), "context") == role}
        if entries:
            _add_part(state, role, entries)
    return state


def _unwrap(text: str) -> object:
    """A JSON object sent as a string counts as that object."""
    if not text.lstrip().startswith("{"):
        return text
    try:
        return parse_json(text.strip())
    except ValueError:
        return text
    except DocumentError as error:
        raise Rejection(
            f"state holds a JSON object that cannot be read: {error}", "state"
        ) from None


def _add_part(state: State, role: str, entries: dict[str, Any]) -> None:
    bare = len(entries) == 1 and next(iter(entries)).lower() in _ROLE_OF_KEY
    pieces: list[str] = []
    length = 0
    for key, value in entries.items():
        heading = "" if bare else ("\n\n" if pieces else "") + f"{key}:\n"
        pieces += heading, as_text(value)
        start = length + len(heading)
        length = start + len(pieces[-1])
        state.fields[key] = Field(role, start, length)
    state.parts[role] = "".join(pieces)
    if is_blank(state.parts[role]):
        raise Rejection(f"the {role} part of the state is empty", "state")
