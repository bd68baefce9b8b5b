"""The habits of MonarchSLM's own server, where they depart from OpenAI's."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shunter.chat.inputs import MAX_TOKENS_NAMES
from shunter.protocols.dialect import Dialect
from shunter.validation import InputT, Json

_MOST_CHOICES = 4


class MonarchDialect(Dialect):
    final_usage = True
    port_variable = "PORT"

    def validate(self, kind: type[InputT], body: Mapping[str, Any]) -> InputT:
        """Numbers are moved into range instead of being refused, and a stream has one choice."""
        sizes = self.card.details
        ranges: dict[str, Any] = {
            "temperature": (0, 2),
            "top_k": (0, sizes["vocab_size"]),
            "top_p": (0, 1),
            **dict.fromkeys(
                ("max_completion_tokens", "max_output_tokens", *MAX_TOKENS_NAMES),
                (1, sizes["context_length"]),
            ),
            **dict.fromkeys(("n", "n_cmpl"), (1, _MOST_CHOICES)),
        }
        clamped = dict(body)
        for name in body.keys() & ranges.keys():
            # Validation reads "7" as a number, so such a string must not get past here.
            with suppress(TypeError, ValueError):
                number = float(body[name]) if isinstance(body[name], str) else body[name]
                clamped[name] = min(max(number, ranges[name][0]), ranges[name][1])
        request = super().validate(kind, clamped)
        return request.model_copy(update={"n": 1}) if getattr(request, "stream", False) else request

    def home(self) -> Json:
        return {
            "name": "MonarchSLM",
            "version": "1.0.0",
            "description": self.card.description,
            "architecture": "Monarch Mixer with a causal convolution, RMS norm and SwiGLU",
            "model": self.card.details,
            "endpoints": ["/v1/models", "/v1/chat/completions"],
            "features": ["streaming", "OpenAI-compatible", "top-k", "top-p"],
            "compatible_with": ["OpenAI API", "OpenRouter"],
        }

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """`OPTIONS` is an empty 204, and a wrong method is a 404."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            empty = False

            async def restate(message: Message) -> None:
                nonlocal empty
                if message["type"] == "http.response.start":
                    if empty := scope["method"] == "OPTIONS" and message["status"] == 200:
                        message["status"] = 204
                        del MutableHeaders(scope=message)["content-length"]
                    elif message["status"] == 405:
                        message["status"] = 404
                elif empty:
                    message["body"] = b""
                await send(message)

            await app(scope, receive, restate)

        return wrapped
