"""`--kv-events-config`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from shunter.kv_events.config import parse_config
from shunter.settings import Settings, no_effect

if TYPE_CHECKING:
    from shunter.kv_events.publisher import Publisher


@contextmanager
def open_publisher(text: str | None, settings: Settings) -> Iterator["Publisher | None"]:
    config = parse_config(text or "{}")
    if not config.enabled:
        if text:
            no_effect("--kv-events-config", "it does not enable a publisher")
        yield None
        return
    if not settings.prefix_caching:
        no_effect("--kv-events-config", "nothing is cached, because of --no-prefix-caching")
    from shunter.kv_events.publisher import Publisher  # Most servers never need ZeroMQ.

    with closing(Publisher(config)) as publisher:
        yield publisher
