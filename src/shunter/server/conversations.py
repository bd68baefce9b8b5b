"""Works on a chat request in any dialect, without letting its images hold up other requests."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from shunter.chat import ChatInput, Prompter
from shunter.server.bodies import check_size_without_images, work_on
from shunter.server.routing import Call
from shunter.vision import Image

ChatT = TypeVar("ChatT", bound=ChatInput)
T = TypeVar("T")

_IMAGE_WORK = ThreadPoolExecutor(8, "shunter-images")


async def work_on_chat(
    prompter: Prompter,
    call: Call,
    read: Callable[[], ChatT],
    work: Callable[[ChatT, Sequence[Image]], T],
) -> T:
    """`read` and `work` take their turns as for any body. In between, images open elsewhere."""

    def begin() -> tuple[ChatT, list[T]]:
        request = read()
        urls = [part.to_url().url for _, _, part in request.images()]
        check_size_without_images(len(call.body) - sum(map(len, urls)))
        # Most chats have none, and need no second turn.
        return request, [] if urls else [work(request, ())]

    request, finished = await work_on(call.body, begin)
    if finished:
        return finished[0]
    loop = asyncio.get_running_loop()
    images = await loop.run_in_executor(_IMAGE_WORK, prompter.open_images, request, call.caller)
    return await work_on(call.body, partial(work, request, images))
