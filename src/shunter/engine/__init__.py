"""Continuous batching over a prefix cache of KV blocks. It deals in token ids, never in text."""

from shunter.backends.limits import Limits
from shunter.engine.engine import Engine
from shunter.engine.request import (
    Constraint,
    Finish,
    Listener,
    Media,
    ProgressListener,
    PromptProgress,
    Request,
    Update,
)

__all__ = [
    "Constraint",
    "Engine",
    "Finish",
    "Limits",
    "Listener",
    "Media",
    "ProgressListener",
    "PromptProgress",
    "Request",
    "Update",
]
