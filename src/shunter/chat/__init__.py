"""Text on its way to and from a model. It knows nothing of HTTP or the engine."""

from shunter.chat.detokenizer import Detokenizer
from shunter.chat.inputs import ChatInput, RawInput
from shunter.chat.prompter import Caller, ChatSettings, Prompt, Prompter, cache_scope
from shunter.chat.stops import StopMatcher
from shunter.chat.tokenizer import Tokenizer
from shunter.chat.window import ContextMetrics

__all__ = [
    "Caller",
    "ChatInput",
    "ChatSettings",
    "ContextMetrics",
    "Detokenizer",
    "Prompt",
    "Prompter",
    "RawInput",
    "StopMatcher",
    "Tokenizer",
    "cache_scope",
]
