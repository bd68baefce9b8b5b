"""The JSON of `--kv-events-config`, which `/kv_event_sources` repeats."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shunter.errors import ShunterError

ANY_LOOPBACK_PORT = "tcp://127.0.0.1:*"


class EventsConfig(BaseModel):
    """vLLM's fields. Events spell out prompts and carry no key, so they default to loopback."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = ANY_LOOPBACK_PORT
    """Bound if it has a wildcard. Otherwise it is a collector's address, and is connected to."""
    replay_endpoint: str | None = ANY_LOOPBACK_PORT
    topic: str = ""
    buffer_steps: int = Field(10_000, ge=1, le=1_000_000)
    """The messages kept for replay."""
    hwm: int = Field(100_000, ge=1, le=1_000_000)
    """The messages queued for a slow subscriber, which then sees a gap."""

    @property
    def enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"


def parse_config(text: str) -> EventsConfig:
    try:
        return EventsConfig.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"{step}: " for step in problem["loc"])
        raise ShunterError(f"--kv-events-config: {place}{problem['msg']}") from None
