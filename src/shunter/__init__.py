"""An exact, deterministic and fast inference server for small, sparse and unusual models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shunter.llm import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that a part of the package can be loaded without all the rest.
    if name in __all__:
        from importlib import import_module

        return getattr(import_module("shunter.llm"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
