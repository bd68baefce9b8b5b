"""A checkpoint's means of turning text into tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenizers import Tokenizer


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer: Tokenizer
    """With padding and truncation off. Its post-processor adds the model's own start token."""
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """Spellings for the template, under names such as `eos_token`."""
    stop_tokens: frozenset[int] = frozenset()
    dropped_from: int | None = None
    """The first of the spare ids that stand for text the model has no token for.

    They are removed after encoding.
    """
    chat_start: int | None = None
    """The token that every chat opens with exactly once, whether or not the template writes it.

    None leaves the matter to the template.
    """
    infill_tokens: Mapping[str, str] = field(default_factory=dict)
    """Spellings of those that a GGUF file names, under llama.cpp's roles, such as `pre`."""
