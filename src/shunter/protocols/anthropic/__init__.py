"""Anthropic's Messages API."""

from shunter.protocols.anthropic.reply import MessageWriter, error_envelope
from shunter.protocols.anthropic.request import MessagesRequest

__all__ = ["MessageWriter", "MessagesRequest", "error_envelope"]
