"""`/v1/ws/completions`: raw requests over a WebSocket, one frame each, answered in turn."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from starlette.websockets import WebSocket

from shunter.errors import ShunterError
from shunter.generation import Job
from shunter.server.bodies import Json, digest
from shunter.server.errors import explain
from shunter.server.frames import incoming_frames, send_frame
from shunter.server.routes import openai
from shunter.server.routes.completions import RawRequest, prepare_raw, text_writer
from shunter.server.routing import Call, Router
from shunter.server.service import Service

log = logging.getLogger("shunter.requests")
router = Router[Service]()


@router.websocket("/v1/ws/completions")
async def converse(service: Service, call: Call, socket: WebSocket) -> None:
    async with incoming_frames(socket) as frames:
        while True:
            await _take_turn(service, call, socket, await frames.get())


async def _take_turn(service: Service, call: Call, socket: WebSocket, frame: bytes) -> None:
    turn = replace(call, body=frame, held=ExitStack(), notes={})
    try:
        with turn.held:
            await _answer(service, turn, socket)
    except ShunterError as error:
        await send_frame(socket, explain(error).body)
    log.info("WebSocket %s", call.route, extra={"fields": turn.notes})


async def _answer(service: Service, call: Call, socket: WebSocket) -> None:
    def prepare(body: Json) -> Job:
        return prepare_raw(service, service.validate(RawRequest, body), call.caller)

    call.gate.charge(call.address)
    call.held.enter_context(call.gate.place())
    job = await digest(call.body, prepare)
    run = service.start(job, call, streamed=True)
    head, write = openai.heading(service, run, "text_completion.chunk"), text_writer(service)
    unfinished = len(job.choices)
    async for deltas in run.deltas():
        for delta in deltas:
            frame = {**head, "choices": [write(delta)]}
            unfinished -= delta.finish is not None
            if not unfinished:
                frame |= {
                    "done": True,
                    "usage": openai.usage_report(job),
                    **openai.prompt_report(job),
                }
            await send_frame(socket, frame)
