"""Generation as text: joins `chat` to the engine, for the server and for `LLM` alike."""

from shunter.generation.choice import Choice, Delta, Score
from shunter.generation.generation import (
    MAX_SEQUENCES,
    Generation,
    Usage,
    check_logprobs,
    run_together,
)
from shunter.generation.generator import Generator
from shunter.generation.options import (
    ChatRequest,
    GenerationOptions,
    InfillRequest,
    RawRequest,
    TypedRequest,
)

__all__ = [
    "MAX_SEQUENCES",
    "ChatRequest",
    "Choice",
    "Delta",
    "Generation",
    "GenerationOptions",
    "Generator",
    "InfillRequest",
    "RawRequest",
    "Score",
    "TypedRequest",
    "Usage",
    "check_logprobs",
    "run_together",
]
