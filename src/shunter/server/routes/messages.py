"""`/v1/messages`: Anthropic's dialect."""

from collections.abc import Iterator

from starlette.responses import Response

from shunter.chat import validate
from shunter.chat.dialects import MessagesInput, RestatedChat
from shunter.chat.markup import Kind
from shunter.chat.tools import arguments_object
from shunter.generation import Choice
from shunter.server.bodies import Json, digest, parse_json
from shunter.server.conversations import work_on_chat
from shunter.server.errors import explain
from shunter.server.intake import MAX_CHAT_BYTES
from shunter.server.replies import json_reply
from shunter.server.routes.adapted import Narrator, RestatedRequest
from shunter.server.routes.chat import prepare_chat
from shunter.server.routes.openai import dropped_characters
from shunter.server.routing import Call, Reply, Router
from shunter.server.runs import Run, new_id
from shunter.server.service import Service

router = Router[Service]()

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


def _envelope(error: Exception) -> Json:
    """Anthropic's, with OpenAI's `param` and `code` besides."""
    explained = explain(error)
    detail = {**explained.body["error"]}
    detail["type"] = _ERROR_TYPES.get(explained.status, "invalid_request_error")
    if detail["code"] == "context_length_exceeded":
        # Clients recognise these words, and shorten their history when they see them.
        detail["message"] = f"prompt is too long. {explained}"
    return {"type": "error", "error": detail}


def _error_reply(error: Exception) -> Response:
    explained = explain(error)
    return json_reply(_envelope(explained), explained.status, explained.headers)


@router.post(
    "/v1/messages",
    body=MessagesInput,
    reply=Json,
    events=Json,
    works=True,
    body_limit=MAX_CHAT_BYTES,
    error_reply=_error_reply,
)
async def create_message(service: Service, call: Call) -> Reply:
    """Answers a conversation in Anthropic's dialect. It is never shortened."""
    asked = await digest(call.body, lambda body: validate(MessagesInput, body))
    _, job = await prepare_chat(service, call, RestatedRequest, asked.as_chat)
    run = service.start(job, call, streamed=asked.stream, id_=new_id("msg_"))
    narrator = _MessageNarrator(service.name)
    return narrator.stream(run, call) if asked.stream else await narrator.whole(run)


@router.post(
    "/v1/messages/count_tokens",
    body=MessagesInput,
    reply=dict[str, int],
    body_limit=MAX_CHAT_BYTES,
    error_reply=_error_reply,
)
async def count_message_tokens(service: Service, call: Call) -> Reply:
    """The length of the prompt that `/v1/messages` would make, whether or not it fits."""

    def read() -> RestatedChat:
        return validate(RestatedChat, validate(MessagesInput, parse_json(call.body)).as_chat())

    tokens = await work_on_chat(service.prompter, call, read, service.prompter.tokenize_chat)
    return {"input_tokens": len(tokens)}


class _MessageNarrator(Narrator):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model
        self._blocks: list[Json] = []
        self._started = False

    def progress(self, run: Run) -> Iterator[Json]:
        """The first event has the usage, which is known only once the prompt has been read."""
        if not self._started:
            self._started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self.document(run) | empty}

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

    def closing(self, run: Run) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(run.job.choices[0]), "usage": _usage(run)}
        yield {"type": "message_stop"}

    def document(self, run: Run) -> Json:
        return {
            "id": run.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks,
            **_stop(run.job.choices[0]),
            "usage": _usage(run),
            **dropped_characters(run.job),
        }

    def filler(self) -> Json:
        return {"type": "ping"}

    def failure(self, error: Exception) -> Json:
        return _envelope(error)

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


def _usage(run: Run) -> Json:
    """Here the three kinds of input add up to the prompt."""
    usage = run.job.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
