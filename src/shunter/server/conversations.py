"""Works on a chat request in any dialect, without letting its images or grammar hold others up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from shunter.chat import ChatInput, Prompter
from shunter.chat.prompter import OpenedImages
from shunter.generation.shapes import ShapeOptions
from shunter.server.bodies import check_size_without_images, work_on
from shunter.server.routing import Call

ChatT = TypeVar("ChatT", bound=ChatInput)
T = TypeVar("T")

_IMAGE_WORK = ThreadPoolExecutor(8, "shunter-images")


async def work_on_chat(
    prompter: Prompter,
    call: Call,
    read: Callable[[], ChatT],
    work: Callable[[ChatT, OpenedImages], T],
) -> T:
    """`read` and `work` take their turns as for any body. In between, images open elsewhere."""

    def begin() -> tuple[ChatT, bool, bool, list[T]]:
        request = read()
        urls = [part.to_url().url for _, _, part in request.images()]
        check_size_without_images(len(call.body) - sum(map(len, urls)))
        # A chat that is only to be tokenised has no shape options, and compiles nothing.
        grammar = isinstance(request, ShapeOptions) and bool(
            request.shapes() or request.tool_use().enforced
        )
        # Most chats have neither, and need no second turn.
        return request, bool(urls), grammar, [] if urls or grammar else [work(request, ())]

    request, has_images, grammar, finished = await work_on(call.body, begin)
    if finished:
        return finished[0]
    images: OpenedImages = ()
    if has_images:
        loop = asyncio.get_running_loop()
        images = await loop.run_in_executor(_IMAGE_WORK, prompter.open_images, request, call.caller)
    return await work_on(call.body, partial(work, request, images), grammar=grammar)
