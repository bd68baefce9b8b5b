"""Foresees where the next prompts will part from a chat's, by showing the template their like.

That is seldom a prompt's very end. Qwen3.5's template opens a thought there which the next turn
leaves out, together with every thought since the user last spoke.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix

from shunter.chat.messages import Framing, Message, leading_system
from shunter.chat.template import QUESTION
from shunter.chat.tokenizer import Tokenizer
from shunter.errors import RequestError

_ANSWER = Message("assistant", "probe-answer")
_NEAR = 24
"""A branch within this many tokens after another, as past a reply's header, shares its state."""
_CONTEXT = 128
"""Characters on either side of a difference that can change the tokens at it."""


def find_branches(
    sent: Sequence[Message],
    shown: Sequence[Message],
    framing: Framing,
    render: Callable[[Sequence[Message], Framing], str],
    tokenizer: Tokenizer,
) -> list[int]:
    """How many tokens before the prompt's end each lies. The first is another conversation's.

    `shown` is what the window has left of the messages that were `sent`.
    """
    text = render(shown, framing)
    opened = replace(framing, add_generation_prompt=True, continue_final_message=False)
    closed = replace(opened, add_generation_prompt=False)

    def apart(framing: Framing, *chats: Sequence[Message]) -> set[int]:
        distances = set()
        for messages in chats:
            with suppress(RequestError):  # No such prompt can come, then.
                distances.add(_tokens_apart(text, render(messages, framing), tokenizer))
        return distances

    distances = apart(opened, [*leading_system(sent), QUESTION])
    distances |= apart(closed, *(shown[:end] for end in _message_ends(shown)))
    for next_turn in apart(opened, [*shown, _ANSWER, QUESTION]):
        if not any(0 <= distance - next_turn <= _NEAR for distance in distances):
            distances.add(next_turn)
    return sorted(distances, reverse=True)


def _message_ends(messages: Sequence[Message]) -> set[int]:
    """The last, the last before reminders that may be taken back, and the newest question's.

    The question ends where the answer's first round begins, as it did in that round's own prompt.
    """
    roles = [message.role for message in messages]
    spoken = max((i for i, role in enumerate(roles, 1) if role != "system"), default=0)
    asked = max((i for i, role in enumerate(roles, 1) if role == "user"), default=0)
    return {len(roles), spoken, asked + len(leading_system(messages[asked:]))} - {0}


def _tokens_apart(text: str, other: str, tokenizer: Tokenizer) -> int:
    """How many of the tokens of `text` come after those that it shares with `other`."""
    shared = len(commonprefix([text, other]))  # noqa: RUF071
    start = max(0, shared - _CONTEXT)
    own, others = tokenizer.encode(text[start:]), tokenizer.encode(other[start : shared + _CONTEXT])
    return len(own) - len(commonprefix([own, others]))  # noqa: RUF071
