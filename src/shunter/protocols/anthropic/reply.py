"""Replies, events and errors in the shape of Anthropic's Messages API."""

from collections.abc import Iterator, Sequence

from shunter.chat.markup import Kind
from shunter.chat.tools import arguments_object
from shunter.generation import Choice, Delta, Generation
from shunter.http.errors import ApiError, explain
from shunter.protocols.anthropic.shapes import MessageFailure
from shunter.protocols.writer import BlockWriter, Served, dropped_characters, new_id
from shunter.validation import Json

_ERROR_TYPES = {
    401: "authentication_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def error_envelope(error: ApiError) -> tuple[int, MessageFailure]:
    """Anthropic's, with OpenAI's `param` and `code` besides."""
    detail = error.body["error"].copy()
    detail["type"] = _ERROR_TYPES.get(error.status, "invalid_request_error")
    if detail["code"] == "context_length_exceeded":
        # Clients recognise these words, and shorten their history when they see them.
        detail["message"] = f"prompt is too long. {error}"
    return error.status, {"type": "error", "error": detail}


class MessageWriter(BlockWriter):
    id_prefix = "msg_"

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._blocks: list[Json] = []
        self._started = False

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        # The first event has the usage, which is known only once the prompt has been read.
        if not self._started:
            self._started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self.so_far(generation) | empty}
        yield from super().events(generation, deltas)

    def open(self, kind: Kind, name: str) -> Iterator[Json]:
        block: Json
        match kind:
            case Kind.CALL:
                block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
            case Kind.REASONING:
                # Some clients send a thought back only if it has a signature. Nothing checks it.
                block = {"type": "thinking", "thinking": "", "signature": "unsigned"}
            case _:
                block = {"type": "text", "text": ""}
        self._blocks.append(block)
        yield self._event("start", content_block=block)

    def grow(self, kind: Kind, text: str) -> Iterator[Json]:
        type_, field = _DELTAS[kind]
        yield self._event("delta", delta={"type": type_, field: text})

    def close(self, kind: Kind, text: str, *, complete: bool) -> Iterator[Json]:
        block = self._blocks[-1]
        if kind is Kind.CALL:
            block["input"] = arguments_object(text)
        else:
            block[block["type"]] = text
        if kind is Kind.REASONING:
            signature = {"type": "signature_delta", "signature": block["signature"]}
            yield self._event("delta", delta=signature)
        yield self._event("stop")

    def closing(self, generation: Generation) -> Iterator[Json]:
        yield from super().closing(generation)
        stop, usage = _stop(generation.choices[0]), _usage(generation)
        yield {"type": "message_delta", "delta": stop, "usage": usage}
        yield {"type": "message_stop"}

    def so_far(self, generation: Generation) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.served.name,
            "content": self._blocks,
            **_stop(generation.choices[0]),
            "usage": _usage(generation),
            **dropped_characters(generation),
        }

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def failure(self, error: Exception) -> Json:
        return dict(error_envelope(explain(error))[1])

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}


def _stop(choice: Choice) -> Json:
    if choice.stop_string is not None:
        reason = "stop_sequence"
    elif choice.was_cut:
        reason = "max_tokens"
    else:
        reason = "tool_use" if choice.calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": choice.stop_string}


def _usage(generation: Generation) -> Json:
    """Here the three kinds of input add up to the prompt."""
    usage = generation.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
