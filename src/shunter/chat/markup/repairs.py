"""Finds a shape for a conversation in which its template refuses nothing and loses nothing.

Templates are written for the conversations that their models were trained on. Given any other,
they raise an error or leave text out, and no probe at the start can foresee every case. So each
conversation is first rendered in outline, with a label in place of every text, and is reshaped
until all the labels show.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Flag, auto
from itertools import count

from shunter.chat.messages import Message
from shunter.errors import RequestError


class Repair(Flag):
    NONE = 0
    TEXT_BEFORE_CALLS = auto()
    ALTERNATING = auto()
    SYSTEM_IN_QUESTION = auto()
    CALLS_AS_TEXT = auto()


_ATTEMPTS = (
    Repair.NONE,
    Repair.TEXT_BEFORE_CALLS,
    Repair.ALTERNATING,
    Repair.ALTERNATING | Repair.TEXT_BEFORE_CALLS,
    Repair.ALTERNATING | Repair.TEXT_BEFORE_CALLS | Repair.SYSTEM_IN_QUESTION,
    Repair.ALTERNATING | Repair.CALLS_AS_TEXT,
    Repair.ALTERNATING | Repair.CALLS_AS_TEXT | Repair.SYSTEM_IN_QUESTION,
)
"""From the mildest to the furthest from what the model was trained on."""
_LABEL = re.compile(r"outline-\d+-")

Renderer = Callable[[Sequence[Message], Repair], str]


def render_whole(messages: Sequence[Message], render: Renderer) -> str:
    """Thoughts are the exception: whether earlier ones show is for the template to decide."""
    outline, roles = _outline(messages)
    errors = []
    for repair in _ATTEMPTS:
        try:
            shown = set(_LABEL.findall(render(outline, repair)))
            if lost := [role for label, role in roles.items() if label not in shown]:
                reason = f"The chat template leaves out the text of a message of role {lost[0]}"
                raise RequestError(reason, param="messages")
            return render(messages, repair)
        except RequestError as error:
            errors.append(error)
    raise errors[0]


def _outline(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """Also each label, with the role of its message."""
    roles: dict[str, str] = {}
    numbers = count()

    def label(role: str) -> str:
        roles[text := f"outline-{next(numbers)}-"] = role
        return text

    def outlined(message: Message) -> Message:
        role, extras = message.role, dict(message.extras)
        if "tool_calls" in extras:
            extras["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": {"label": label(role)}}}
                for call in extras["tool_calls"]
            ]
        if not message.illustrated:
            return Message(
                role, label(role) if message.content.strip() else message.content, extras
            )
        parts = [label(role) if isinstance(part, str) else part for part in message.parts]
        return replace(message, extras=extras).with_parts(parts)

    return list(map(outlined, messages)), roles
