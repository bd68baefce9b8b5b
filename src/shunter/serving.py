"""How a model family wants to be served. It is data, so that the server knows no family."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ServingProfile:
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Defaults for request fields, by their OpenAI names, `max_tokens` included."""
    owned_by: str = "shunter"
    architecture: str = "dense"
    """One word for the model list."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Dimensions, for the model's own entry."""
    add_special_tokens: bool = True
    """Whether raw prompts get the tokenizer's own start and end tokens."""
