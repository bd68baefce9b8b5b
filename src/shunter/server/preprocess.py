"""Reads a request and makes its prompt, without letting its images or grammar hold others up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shunter.chat import ChatInput, Prompter
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.chat.prompter import OpenedImages
from shunter.generation import GenerationOptions
from shunter.http.bodies import WORKERS, Workers, check_size_without_images, parse_json
from shunter.http.calls import Call
from shunter.protocols.openai.batch import Batch
from shunter.protocols.openai.common import WireRequest
from shunter.validation import Json

R = TypeVar("R")
T = TypeVar("T")

_IMAGE_WORK = ThreadPoolExecutor(8, "shunter-images")
_GRAMMAR_WORK = Workers("grammars")
"""A grammar can take seconds however small its body is."""


async def preprocess(
    prompter: Prompter,
    call: Call,
    read: Callable[[Json], R],
    work: Callable[[R, OpenedImages], T],
) -> T:
    """Most requests are done in one turn of a worker. Images and grammars take turns elsewhere."""

    def begin() -> tuple[list[R], list[T]]:
        request = read(parse_json(call.body))
        images = typed.images() if isinstance(typed := _typed(request), ChatInput) else []
        check_size_without_images(len(call.body) - sum(len(p.to_url().url) for *_, p in images))
        if images:
            return [request], []
        # One that waits is parsed again later, because it takes far more memory in that state.
        return [], [] if _has_grammar(request) else [work(request, ())]

    illustrated, finished = await WORKERS.run(call.body, begin)
    if finished:
        return finished[0]
    if not illustrated:
        return await _compiling(call, lambda: work(read(parse_json(call.body)), ()))
    (request,), loop = illustrated, asyncio.get_running_loop()
    chat = _typed(request)
    images = await loop.run_in_executor(_IMAGE_WORK, prompter.open_images, chat, call.caller)
    if _has_grammar(request):
        return await _compiling(call, lambda: work(request, images))
    return await WORKERS.run(call.body, lambda: work(request, images))


def _typed(request: Any) -> Any:
    return request.typed if isinstance(request, WireRequest) else request


def _has_grammar(request: object) -> bool:
    """A request that is only to be tokenised compiles nothing."""
    return isinstance(typed := _typed(request), GenerationOptions | Batch) and typed.has_grammar


async def _compiling(call: Call, work: Callable[[], T]) -> T:
    """The work stops if its caller is cancelled."""
    allowance = Allowance()

    def run() -> T:
        outer = request_allowance.set(allowance)
        try:
            return work()
        finally:
            request_allowance.reset(outer)

    try:
        return await _GRAMMAR_WORK.run(call.body, run)
    finally:
        allowance.abandoned = True
