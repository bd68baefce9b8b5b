"""What a model does, and what it is called. It is data, so that the server knows no family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Capability = Literal["text", "images", "decisions", "embeddings", "reranking", "experts"]

# Of a decision query. They are here for the router, which must not import the kernels.
MAX_QUESTIONS = 1024
MAX_OPTIONS = 255
MAX_LEVELS = 10


@dataclass(frozen=True, slots=True)
class TextGeneration:
    """The task of continuing text, with the family's rules for making a prompt."""

    sampling: Mapping[str, float] = field(default_factory=dict)
    """Defaults for request fields, by their OpenAI names, `max_tokens` included."""
    suppressed_tokens: tuple[int, ...] = ()
    """Each has the lowest `logit_bias`, unless a request gives it another."""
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


@dataclass(frozen=True, slots=True)
class ModelCard:
    """How the API presents a model."""

    name: str | None = None
    """Its id, if not the name under which it was loaded."""
    owned_by: str = "shunter"
    architecture: str = "dense"
    """One word for the model list."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Dimensions, for the model's own entry."""
    description: str = ""
    released: str = ""
    dialect: Literal["openai", "monarch", "systemone"] = "openai"
    """That of the server which its clients were written for."""


def served_names(listed: str | None) -> list[str]:
    """A model's id and then its aliases, from a list with commas."""
    names = (name.strip(" ") for name in (listed or "").split(","))
    return list(dict.fromkeys(filter(None, names)))
