"""A conversation as templates and the rolling context see it, whatever dialect it came in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, Literal, Self

from shunter.vision import Image

Role = Literal["system", "user", "assistant", "tool"]
Part = str | Image


class Verbatim(str):
    """Content whose special tokens are meant. Whoever makes it escapes the caller's part of it."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tool_calls` and `reasoning_content`."""
    illustrated: tuple[Part, ...] = ()
    """The text and images in order, if it has images. `content` then only mentions them."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.illustrated or (self.content,)

    def with_parts(self, parts: Iterable[Part], separator: str = "") -> Self:
        """Neighbouring texts are joined, or a template could join them into a special token."""
        joined: list[Part] = []
        for are_texts, group in groupby(parts, lambda part: isinstance(part, str)):
            run = list(group)
            joined += [separator.join(map(str, run))] if are_texts else run
        content = " ".join(part if isinstance(part, str) else "[image]" for part in joined)
        has_images = any(isinstance(part, Image) for part in joined)
        return replace(self, content=content, illustrated=tuple(joined) if has_images else ())

    def after(self, text: str) -> Self:
        """It opens with another paragraph."""
        return self.with_parts([f"{text}\n\n", *self.parts])


def images_of(messages: Iterable[Message]) -> list[Image]:
    return [part for message in messages for part in message.illustrated if isinstance(part, Image)]


def leading_system(messages: Iterable[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages that open a chat, and writes later ones into their neighbours.

    To move a later one to the top would void the whole cached prefix. It ends the user's message or
    the result before it, or else opens the one after it. Only where there is neither does it become
    a message of the user's, since templates take that for a new turn and drop earlier thoughts.
    """
    leading = leading_system(messages)
    placed = [Message("system", "\n\n".join(m.content for m in leading))] if leading else []
    waiting: list[str] = []
    for message in messages[len(leading) :]:
        if message.role == "system":
            if not message.content.strip():
                continue
            note = f"<system>\n{message.content}\n</system>"
            if placed[-1].role == "assistant":
                waiting.append(note)
            else:
                placed[-1] = placed[-1].with_parts([*placed[-1].parts, f"\n\n{note}"])
        elif waiting:
            text, waiting = "\n\n".join(waiting), []
            answers = message.role == "assistant"
            placed += [Message("user", text), message] if answers else [message.after(text)]
        else:
            placed.append(message)
    return [*placed, Message("user", "\n\n".join(waiting))] if waiting else placed


@dataclass(frozen=True, slots=True)
class Framing:
    """All that shapes a rendered prompt, apart from its messages."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, such as `tools` and `enable_thinking`."""
    verbosity: str = "medium"
