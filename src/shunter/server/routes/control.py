"""Routes that act on the engine without generating, and those that a router asks of it."""

import asyncio
import secrets
from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from shunter.backends.step import BLOCK_SIZE
from shunter.http.calls import KEYED, body
from shunter.http.responses import JsonResponse
from shunter.kv_events.config import EventsConfig
from shunter.protocols.server_info import Description, Rendering
from shunter.server.service import AnyModel

router = APIRouter(dependencies=[KEYED])

_INSTANCE_ID = secrets.token_hex(8)


class Cancelled(TypedDict):
    status: Literal["ok"]
    cancelled: str


class Purged(TypedDict):
    status: Literal["ok"]
    purged_blocks: int


@router.post("/v1/cancel/{id}", dependencies=body())
async def cancel(service: AnyModel, id: str) -> Cancelled:
    """Stops the reply that has this id, if it is still running."""
    if generation := service.running.get(id):
        generation.cancel()
    return Cancelled(status="ok", cancelled=id)


@router.post("/v1/cache/purge", dependencies=body())
async def purge_cache(service: AnyModel) -> Purged:
    """Empties the prefix cache."""
    blocks = await asyncio.wrap_future(service.engine.purge_cache())
    return Purged(status="ok", purged_blocks=blocks)


@router.get("/kv_event_sources")
async def event_sources(service: AnyModel) -> dict[str, EventsConfig]:
    """Where KV events are published, by rank. Empty without `--kv-events-config`."""
    return {"0": service.kv_events} if service.kv_events else {}


@router.get("/get_server_info", response_model=Description)
async def server_info(service: AnyModel, model: str | None = None) -> Response:
    """What a router needs to predict this engine's prompts, and to find its replicas."""
    prompter, adapter = service.prompter, service.adapters.find(model)
    served = service.served.adapted(adapter)
    description = Description(
        model_id=served.name,
        instance_id=_INSTANCE_ID,
        kv_block_size=BLOCK_SIZE,
        max_num_seqs=service.engine.limits.sequences,
        system_fingerprint=served.fingerprint,
        adapter_digest=adapter.digest.hex() if adapter else "",
        rendering=Rendering(
            profile=prompter.task,
            window=prompter.window,
            slides=prompter.slides,
            chat_start=prompter.vocabulary.chat_start,
            settings=replace(prompter.settings, template=prompter.template.source),
        ),
    )
    return JsonResponse(description.model_dump(mode="json"))
