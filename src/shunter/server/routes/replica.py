"""What a router asks of the engines behind it."""

import secrets
from dataclasses import replace
from typing import Any

from shunter.backends.step import BLOCK_SIZE
from shunter.kv_events.config import EventsConfig
from shunter.server.description import Description, Rendering
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service


def routes(events: EventsConfig | None) -> Router[Service]:
    router = Router[Service]()
    instance_id = secrets.token_hex(8)

    @router.get("/kv_event_sources", reply=dict[str, EventsConfig])
    async def event_sources(service: Service, call: Call) -> Reply:
        """Where KV events are published, by rank. Empty without `--kv-events-config`."""
        return {"0": events.model_dump()} if events else {}

    @router.get("/get_server_info", reply=dict[str, Any])
    async def server_info(service: Service, call: Call) -> Reply:
        """What a router needs to predict this engine's prompts, and to find its replicas."""
        prompter = service.prompter
        description = Description(
            model_id=service.name,
            instance_id=instance_id,
            kv_block_size=BLOCK_SIZE,
            max_num_seqs=service.runtime.settings.max_batch_size,
            system_fingerprint=service.generator.fingerprint,
            rendering=Rendering(
                profile=service.profile,
                window=prompter.window,
                slides=service.engine.slides,
                chat_start=service.generator.vocabulary.chat_start,
                settings=replace(prompter.settings, template=prompter.template.source),
            ),
        )
        return description.model_dump(mode="json")

    return router
