"""How a model family wants to be served. It is data, so that the server knows no family."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

PORT_VARIABLE = "PORT"

_SYNONYMS = {"max_completion_tokens": "max_tokens", "n_predict": "max_tokens", "n_cmpl": "n"}


@dataclass(frozen=True, slots=True)
class ServingProfile:
    # Requests

    sampling: Mapping[str, float] = field(default_factory=dict)
    """Defaults for request fields, by their OpenAI names, `max_tokens` included."""
    clamps: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Request fields that are moved into a range, lowest and highest, instead of being refused."""
    add_special_tokens: bool = True
    """Whether raw prompts get the tokenizer's own start and end tokens."""
    last_message_only: bool = False
    """A chat's prompt is the bare text of its last user message, or else of its last message."""
    allows_empty_prompt: bool = False
    """A prompt of no tokens continues one random token, which is neither shown nor counted."""
    template_is_optional: bool = False
    """Without a chat template, the messages' texts are joined. Other families refuse the chat."""
    i64_context: bool = False
    """Chats are fitted as vllm-i64 fits them: the prompt gives way to the output limit."""

    # Replies

    always_streams_usage: bool = False
    """The event that finishes a stream carries the usage, without being asked to."""
    streams_one_choice: bool = False
    """`n` counts only for replies that are not streamed."""
    preflight_status: int = 200
    wrong_method_status: int = 405

    # Identity

    served_name: str | None = None
    """The model's id on the wire, if not the name under which it was loaded."""
    owned_by: str = "shunter"
    architecture: str = "dense"
    """One word for the model list."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Dimensions, for the model's own entry."""
    home: Mapping[str, object] = field(default_factory=dict)
    """Fields of `GET /`, which add to the server's own and replace them."""
    listing: Mapping[str, object] = field(default_factory=dict)
    """With these fields, `GET /v1/models` also lists the model as SystemOne's clients expect."""
    reads_port_variable: bool = False
    """Whether `PORT_VARIABLE` gives the port when no flag does."""
    key_variable: str | None = None
    """An environment variable that gives the API key when no flag does."""

    def clamp(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """A request body with its numbers moved into range. Validation judges the rest."""
        clamped = dict(body)
        for name, value in body.items():
            bounds = self.clamps.get(_SYNONYMS.get(name, name))
            # Validation reads "7" as a number, so such a string must not get past here.
            if bounds and isinstance(value, int | float | str):
                with suppress(ValueError):
                    number = float(value) if isinstance(value, str) else value
                    clamped[name] = min(max(number, bounds[0]), bounds[1])
        return clamped
