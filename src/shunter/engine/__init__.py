"""Continuous batching over a paged prefix cache. It deals in token ids, never in text."""

from shunter.engine.engine import Engine
from shunter.engine.limits import Limits
from shunter.engine.request import Constraint, Finish, Listener, Media, Request, Update

__all__ = ["Constraint", "Engine", "Finish", "Limits", "Listener", "Media", "Request", "Update"]
