"""Reads a request and makes its prompt, without letting its images or grammar hold others up."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import Context
from typing import Generic, NamedTuple, TypeVar

from shunter.chat import Caller, ChatInput, Prompter
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.chat.prompter import OpenedImages
from shunter.generation import GenerationOptions
from shunter.http.bodies import WORKERS, Workers, check_size_without_images, parse_json
from shunter.http.calls import Call
from shunter.http.uploads import check_size
from shunter.protocols.openai.batch import Batch, blaming
from shunter.protocols.openai.common import WireRequest
from shunter.validation import Json
from shunter.vision import Image
from shunter.vision.reader import MAX_TOTAL_BYTES

R = TypeVar("R")
T = TypeVar("T")

_IMAGE_WORK = ThreadPoolExecutor(8, "shunter-images")
_GRAMMAR_WORK = Workers("grammars")
"""A grammar can take seconds however small its body is."""


class _Deferred(NamedTuple, Generic[R]):
    request: Callable[[], R]
    illustrated: Sequence[object]
    """The typed request, or those of a batch, if there are images."""
    has_grammar: bool


async def preprocess(
    prompter: Prompter,
    call: Call,
    read: Callable[[Json], R],
    work: Callable[[R, OpenedImages], T],
) -> T:
    """Most requests are done in one turn of a worker. Images and grammars take turns elsewhere."""

    def begin() -> T | _Deferred[R]:
        request = read(parse_json(call.body))
        items = request.requests if isinstance(request, Batch) else [_typed(request)]
        urls = [url for item in items for url in image_urls(item)]
        check_size_without_images(len(call.body) - sum(map(len, urls)))
        if urls:
            return _Deferred(lambda: request, items, _has_grammar(request))
        if _has_grammar(request):  # It waits unparsed, which takes far less memory.
            return _Deferred(lambda: read(parse_json(call.body)), (), has_grammar=True)
        return work(request, ())

    if not isinstance(rest := await WORKERS.run(call.body, begin), _Deferred):
        return rest
    images = await _open_images(prompter, rest.illustrated, call.caller)
    run = _compiling if rest.has_grammar else WORKERS.run
    return await run(call.body, lambda: work(rest.request(), images))


def image_urls(request: object) -> list[str]:
    parts = request.images() if isinstance(request, ChatInput) else []
    return [part.to_url().url for *_, part in parts]


async def _open_images(
    prompter: Prompter, requests: Sequence[object], caller: Caller
) -> OpenedImages:
    """Those of each chat in a batch follow those of the one before."""
    run = asyncio.get_running_loop().run_in_executor
    images: list[Image | None] = []
    for index, chat in enumerate(requests):
        if isinstance(chat, ChatInput):
            with blaming(index) if len(requests) > 1 else nullcontext():
                images += await run(_IMAGE_WORK, prompter.open_images, chat, caller)
            held = sum(len(image.data) for image in images if image)
            check_size(held, MAX_TOTAL_BYTES, "The total of the images")
    return images


def _typed(request: object) -> object:
    return request.typed if isinstance(request, WireRequest) else request


def _has_grammar(request: object) -> bool:
    """A request that is only to be tokenised compiles nothing."""
    return isinstance(typed := _typed(request), GenerationOptions | Batch) and typed.has_grammar


async def _compiling(body: bytes, work: Callable[[], T]) -> T:
    """The work stops if its caller is cancelled."""
    allowance, context = Allowance(), Context()
    context.run(request_allowance.set, allowance)
    try:
        return await _GRAMMAR_WORK.run(body, lambda: context.run(work))
    finally:
        allowance.abandoned = True
