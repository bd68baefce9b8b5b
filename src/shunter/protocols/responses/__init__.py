"""OpenAI's Responses API, without its stored state."""

from shunter.protocols.responses.reply import ResponseWriter
from shunter.protocols.responses.request import ResponsesRequest

__all__ = ["ResponseWriter", "ResponsesRequest"]
