"""Routes that act on the engine without generating."""

import asyncio
from typing import Literal

from typing_extensions import TypedDict

from shunter.server.routing import Call, Router
from shunter.server.service import Service

router = Router[Service]()


class Cancelled(TypedDict):
    status: Literal["ok"]
    cancelled: str


class Purged(TypedDict):
    status: Literal["ok"]
    purged_blocks: int


@router.post("/v1/cancel/{id}", reply=Cancelled)
async def cancel(service: Service, call: Call) -> Cancelled:
    """Stops the reply that has this id, if it is still running."""
    reply_id = call.connection.path_params["id"]
    if run := service.runs.get(reply_id):
        run.job.cancel()
    return Cancelled(status="ok", cancelled=reply_id)


@router.post("/v1/cache/purge", reply=Purged)
async def purge_cache(service: Service, call: Call) -> Purged:
    """Empties the prefix cache."""
    return Purged(
        status="ok", purged_blocks=await asyncio.wrap_future(service.engine.purge_cache())
    )
