"""A conversation as templates and the rolling context see it, whatever dialect it came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


class Verbatim(str):
    """Content whose special tokens are meant. Whoever makes it escapes the caller's part of it."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tool_calls` and `reasoning_content`."""


@dataclass(frozen=True, slots=True)
class Framing:
    """All that shapes a rendered prompt, apart from its messages."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, such as `tools` and `enable_thinking`."""
