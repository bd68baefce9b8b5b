"""The routes of a model that generates text. Each reads its dialect, and picks its writer."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import TypeVar

from fastapi import APIRouter, Response, WebSocket

from shunter.adapters import UNNAMED
from shunter.chat.prompter import OpenedImages
from shunter.errors import EngineError, RequestError
from shunter.generation import MAX_SEQUENCES, ChatRequest, Generation, check_logprobs
from shunter.http.calls import KEYED, Call, CurrentCall, body
from shunter.http.errors import ErrorReply
from shunter.http.responses import EVENT_STREAM, long_response
from shunter.http.websocket import answer_in_turn, send_json
from shunter.protocols import MAX_CHAT_BYTES
from shunter.protocols.anthropic import MessagesRequest, MessageWriter
from shunter.protocols.anthropic.shapes import Message, MessageEvent, TokenCount
from shunter.protocols.llama_server.completion import (
    InfillWireRequest,
    LlamaCompletionRequest,
    LlamaEvent,
    LlamaReply,
    LlamaWriter,
)
from shunter.protocols.openai import batch
from shunter.protocols.openai.chat import (
    ChatChunk,
    ChatCompletion,
    ChatCompletionRequest,
    ChatWriter,
)
from shunter.protocols.openai.common import WireRequest
from shunter.protocols.openai.completions import (
    Completion,
    CompletionRequest,
    CompletionWriter,
    FrameWriter,
)
from shunter.protocols.responses import ResponsesRequest, ResponseWriter
from shunter.protocols.responses.shapes import ModelResponse, ResponseEvent
from shunter.server.preprocess import image_urls, preprocess
from shunter.server.service import TextModel, TextService
from shunter.server.streams import encode, reply
from shunter.validation import Json, validate

R = TypeVar("R", bound=WireRequest)

router = APIRouter(dependencies=[KEYED])

_chat_body = partial(body, limit=MAX_CHAT_BYTES, pending=True)


@router.post(
    "/v1/chat/completions",
    dependencies=_chat_body(ChatCompletionRequest, events=ChatChunk | ErrorReply),
    response_model=ChatCompletion,
)
async def chat(service: TextModel, call: CurrentCall) -> Response:
    """Answers a conversation. One that is too long is shortened, as `context_metrics` reports."""
    request, generation = await _prepare(service, call, ChatCompletionRequest)
    writer = ChatWriter(service.served_by(generation), request)
    return await reply(service, call, generation, writer, request)


@router.post(
    "/v1/responses",
    dependencies=_chat_body(ResponsesRequest, events=ResponseEvent),
    response_model=ModelResponse,
)
async def create_response(service: TextModel, call: CurrentCall) -> Response:
    """Answers a conversation in the Responses dialect. It is never shortened, nor stored."""

    def work(
        request: ResponsesRequest, images: OpenedImages
    ) -> Callable[[], Awaitable[Response]] | Response:
        try:
            generation = service.generator.prepare(request.typed, call.caller, images)
        except RequestError as error:
            # Codex shortens its history only if it learns of this from an event.
            if not (request.stream and error.code == "context_length_exceeded"):
                raise
            served = service.served.adapted(service.adapters.find(request.model))
            writer = ResponseWriter(served, request)
            events = encode(writer, [*writer.opening(), writer.failure(error)])
            return Response(events, media_type=EVENT_STREAM)
        writer = ResponseWriter(service.served_by(generation), request)
        return partial(reply, service, call, generation, writer, request)

    read = partial(service.dialect.validate, ResponsesRequest)
    answer = await preprocess(service.prompter, call, read, work)
    return answer if isinstance(answer, Response) else await answer()


@router.post(
    "/v1/messages",
    dependencies=_chat_body(MessagesRequest, events=MessageEvent),
    response_model=Message,
)
async def create_message(service: TextModel, call: CurrentCall) -> Response:
    """Answers a conversation in Anthropic's dialect. It is never shortened."""
    request, generation = await _prepare(service, call, MessagesRequest)
    request.check_edits(generation.usage().prompt_tokens)
    writer = MessageWriter(service.served_by(generation))
    return await reply(service, call, generation, writer, request)


@router.post("/v1/messages/count_tokens", dependencies=_chat_body(MessagesRequest, pending=False))
async def count_message_tokens(service: TextModel, call: CurrentCall) -> TokenCount:
    """The length of the prompt that `/v1/messages` would make, whether or not it fits."""

    def read(fields: Json) -> ChatRequest:
        return validate(MessagesRequest, fields).typed

    tokens = await preprocess(service.prompter, call, read, service.prompter.tokenize_chat)
    return {"input_tokens": len(tokens)}


@router.post(
    "/v1/completions",
    dependencies=body(CompletionRequest, events=Completion | ErrorReply, pending=True),
    response_model=Completion,
)
async def complete(service: TextModel, call: CurrentCall) -> Response:
    """Continues one or more prompts."""
    request, generation = await _prepare(service, call, CompletionRequest)
    writer = CompletionWriter(service.served_by(generation), request)
    return await reply(service, call, generation, writer, request)


_llama_body = partial(body, events=LlamaEvent | LlamaReply | ErrorReply, pending=True)


@router.post(
    "/completion",
    dependencies=_llama_body(LlamaCompletionRequest),
    response_model=LlamaReply | list[LlamaReply],
)
async def complete_as_llama_server(service: TextModel, call: CurrentCall) -> Response:
    """Continues one or more prompts, in llama-server's dialect. By default, as far as fits."""
    return await _as_llama_server(service, call, LlamaCompletionRequest)


@router.post(
    "/infill",
    dependencies=_llama_body(InfillWireRequest),
    response_model=LlamaReply | list[LlamaReply],
)
async def infill(service: TextModel, call: CurrentCall) -> Response:
    """Writes the code between a prefix and a suffix, in llama-server's dialect."""
    return await _as_llama_server(service, call, InfillWireRequest)


async def _as_llama_server(
    service: TextModel, call: CurrentCall, kind: type[LlamaCompletionRequest | InfillWireRequest]
) -> Response:
    request, generation = await _prepare(service, call, kind)
    writer = LlamaWriter(service.served_by(generation), request, service.engine.context)
    return await reply(service, call, generation, writer, request)


@router.post(
    "/v1/batch",
    dependencies=_chat_body(batch.RequestBatch, batch.PromptBatch, batch.ConversationBatch),
    response_model=batch.Responses | batch.Results,
)
async def run_batch(service: TextModel, call: CurrentCall) -> Response:
    """Runs requests together. `requests` gets `responses`, and the other lists get `results`."""

    def work(asked: batch.Batch, images: OpenedImages) -> tuple[batch.Batch, list[Generation]]:
        generations: list[Generation] = []
        unused = iter(images)
        for index, request in enumerate(asked.requests):
            own = list(islice(unused, len(image_urls(request))))
            with batch.blaming(index):
                generations.append(service.generator.prepare(request, call.caller, own))
            if sum(len(each.choices) for each in generations) > MAX_SEQUENCES:
                message = f"A batch can hold at most {MAX_SEQUENCES} choices"
                raise RequestError(message, param=asked.field)
        check_logprobs(generations)
        return asked, generations

    read = partial(batch.read_batch, service.dialect)
    asked, generations = await preprocess(service.prompter, call, read, work)
    writers = [
        batch.writer_for(service.served_by(generation), request)
        for generation, request in zip(generations, asked.requests, strict=True)
    ]
    for index, (generation, writer) in enumerate(zip(generations, writers, strict=True)):
        progress = asked.requests[index].return_progress
        with batch.blaming(index):
            call.held.enter_context(
                service.serving(generation, writer.id, call, streamed=False, with_progress=progress)
            )
    outcomes: list[Json] = []
    for index, (generation, writer) in enumerate(zip(generations, writers, strict=True)):
        try:
            await generation.finish()
            outcomes.append({"index": index, "result": writer.document(generation)})
        except EngineError as error:
            if asked.field != "requests":
                raise
            outcomes.append({"index": index, "error": str(error)})
    if asked.field != "requests":
        return await long_response({"results": [outcome["result"] for outcome in outcomes]})
    return await long_response({"responses": outcomes})


@router.websocket("/v1/ws/completions")
async def converse(service: TextModel, call: CurrentCall, socket: WebSocket) -> None:
    def read(fields: Json) -> CompletionRequest:
        if fields.get("model") in UNNAMED:
            fields = fields | {"model": socket.query_params.get("model")}
        return service.dialect.validate(CompletionRequest, fields)

    async def answer(turn: Call) -> None:
        work = partial(_prepared, service, turn)
        request, generation = await preprocess(service.prompter, turn, read, work)
        writer = FrameWriter(service.served_by(generation), request)
        with service.serving(
            generation, writer.id, turn, streamed=True, with_progress=request.return_progress
        ):
            async for deltas in generation.deltas():
                for frame in writer.news(generation, deltas):
                    await send_json(socket, frame)

    await socket.accept()
    await answer_in_turn(socket, call, answer)


async def _prepare(service: TextService, call: Call, kind: type[R]) -> tuple[R, Generation]:
    read = partial(service.dialect.validate, kind)
    return await preprocess(service.prompter, call, read, partial(_prepared, service, call))


def _prepared(
    service: TextService, call: Call, request: R, images: OpenedImages
) -> tuple[R, Generation]:
    return request, service.generator.prepare(request.typed, call.caller, images)
