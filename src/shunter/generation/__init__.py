"""Generation as text: joins `chat` to the engine, for the server and for `LLM` alike."""

from shunter.generation.choice import Choice, Delta, Score
from shunter.generation.generator import Generator
from shunter.generation.job import MAX_SEQUENCES, Job, Usage, check_logprobs
from shunter.generation.options import GenerationOptions

__all__ = [
    "MAX_SEQUENCES",
    "Choice",
    "Delta",
    "GenerationOptions",
    "Generator",
    "Job",
    "Score",
    "Usage",
    "check_logprobs",
]
