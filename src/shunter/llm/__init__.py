"""A model in this process, without HTTP."""

from shunter.llm.arguments import SamplingParams
from shunter.llm.llm import LLM

__all__ = ["LLM", "SamplingParams"]
