"""The routes of embedders and of rerankers."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Response

from shunter.chat import Caller
from shunter.embeddings import Job
from shunter.http.bodies import with_json
from shunter.http.calls import KEYED, Call, CurrentCall, body
from shunter.http.responses import long_response
from shunter.protocols import RERANK_PATHS
from shunter.protocols.embeddings import (
    MAX_TOKENS,
    EmbeddingReply,
    EmbeddingRequest,
    LlamaEmbeddingRequest,
    LlamaVector,
    RerankReply,
    RerankRequest,
)
from shunter.server.service import EmbeddingModel, RerankingModel
from shunter.validation import Json, validate

R = TypeVar("R", EmbeddingRequest, LlamaEmbeddingRequest, RerankRequest)

embedding_router = APIRouter(dependencies=[KEYED])
rerank_router = APIRouter(dependencies=[KEYED])


@embedding_router.post(
    "/v1/embeddings",
    dependencies=body(EmbeddingRequest, pending=True),
    response_model=EmbeddingReply,
)
async def embed(service: EmbeddingModel, call: CurrentCall) -> Response:
    """A vector for each text."""
    return await _answer(service, call, EmbeddingRequest, service.embedder.prepare)


@embedding_router.post(
    "/embedding",
    dependencies=body(LlamaEmbeddingRequest, pending=True),
    response_model=list[LlamaVector],
)
async def embed_as_llama_server(service: EmbeddingModel, call: CurrentCall) -> Response:
    """A vector for each text, in llama-server's dialect."""
    return await _answer(service, call, LlamaEmbeddingRequest, service.embedder.prepare)


async def rerank(service: RerankingModel, call: CurrentCall) -> Response:
    """The documents' scores for a query, best first. `/v2/rerank` and `/rerank` are the same."""
    return await _answer(service, call, RerankRequest, service.reranker.prepare)


for path in RERANK_PATHS:
    admission = body(RerankRequest, pending=True)
    shown = path == RERANK_PATHS[0]
    rerank_router.post(
        path, dependencies=admission, response_model=RerankReply, include_in_schema=shown
    )(rerank)


async def _answer(
    service: EmbeddingModel | RerankingModel,
    call: Call,
    kind: type[R],
    prepare: Callable[[R, Caller, int], Job],
) -> Response:
    def read(fields: Json) -> tuple[R, Job]:
        request = validate(kind, fields)
        return request, prepare(request, call.caller, MAX_TOKENS)

    began, readouts = time.monotonic(), service.readouts
    async with readouts.turn():
        request, job = await with_json(call.body, read)
        pooled = await readouts.read(job.requests, job.pool)
        results = await readouts.in_worker(partial(job.finish, pooled))
    service.record(call, job.tokens, time.monotonic() - began)
    call.log_fields.update(texts=len(job.requests), prompt_tokens=job.tokens)
    if job.truncated:
        call.log_fields["cut_texts"] = job.truncated
        call.headers["x-shunter-shortened"] = f"cut_texts={job.truncated}"
    return await long_response(request.reply(results, job.tokens, service.served))
