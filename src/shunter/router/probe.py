"""The questions that the router asks an engine on its own account: ours, vLLM or llama-server."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from pydantic import ValidationError
from yarl import URL

from shunter.router.reading import Keyspace
from shunter.router.settings import RouterSettings, Target
from shunter.server.description import Description

MAX_ANSWER_BYTES = 16 << 20

_LOAD = re.compile(
    rb"^(?:vllm:num_requests_(?:running|waiting)|llamacpp:requests_(?:processing|deferred))"
    rb"(?:{.*})? (\d{1,9})(?:\.0*)?$",
    re.MULTILINE,
)
_BLOCKS = re.compile(rb'^vllm:cache_config_info{.*\bnum_gpu_blocks="(\d{1,9})"', re.MULTILINE)
_TCP_PORT = re.compile(r"tcp://.+:(\d{1,5})")
_PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81y"
    "tgAAAABJRU5ErkJggg=="
)
_IMAGE = [{"type": "image_url", "image_url": {"url": _PIXEL}}, {"type": "text", "text": "Hello"}]
_TRIALS: dict[str, tuple[str, dict[str, Any]]] = {
    "completion": ("/v1/completions", {"prompt": "Hello"}),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    "vision": ("/v1/chat/completions", {"messages": [{"role": "user", "content": _IMAGE}]}),
}


@dataclass(frozen=True, slots=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None
    keyspace: Keyspace


class UnhealthyError(Exception):
    """The engine answered, but not as a working one does."""


class Probe:
    """A broken connection raises `aiohttp.ClientError`, and silence raises `TimeoutError`."""

    def __init__(
        self, http: aiohttp.ClientSession, target: Target, settings: RouterSettings
    ) -> None:
        self.target = target
        self._http = http
        self._timeout = aiohttp.ClientTimeout(settings.health_timeout)
        self._headers = {"content-type": "application/json"}
        if settings.backend_api_key:
            self._headers["authorization"] = f"Bearer {settings.backend_api_key}"
        if target.host:
            self._headers["host"] = target.host

    async def require_health(self) -> None:
        status, _ = await self._fetch("/health")
        if status != 200:
            raise UnhealthyError(f"/health answered {status}")

    async def require_generation(self, trial: str, model: str) -> None:
        path, body = _TRIALS[trial]
        status, _ = await self._fetch(path, {**body, "model": model, "max_tokens": 3})
        # A full queue is a sign of life.
        if status not in (200, 429, 503):
            raise UnhealthyError(f"a trial of {path} answered {status}")

    async def description(self) -> Description | None:
        """None for a server that is not ours."""
        try:
            return Description.model_validate(await self._object("/get_server_info"))
        except ValidationError:
            return None

    async def models(self) -> list[dict[str, Any]]:
        listed = (await self._object("/v1/models")).get("data")
        entries = listed if isinstance(listed, list) else []
        return [
            each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)
        ]

    async def gauges(self) -> tuple[int, int | None]:
        """The requests that it has, and the blocks of its cache if it says."""
        try:
            _, text = await self._fetch("/metrics")
        except TimeoutError:
            # llama-server answers this only between steps, so silence is no sign of death.
            return 0, None
        blocks = _BLOCKS.search(text)
        return sum(map(int, _LOAD.findall(text))), int(blocks[1]) if blocks else None

    async def tokenize(self, body: Mapping[str, Any]) -> list[int] | None:
        tokens = (await self._object("/tokenize", body)).get("tokens")
        valid = isinstance(tokens, list) and all(type(t) is int and 0 <= t < 2**31 for t in tokens)
        return tokens if valid and tokens else None

    async def event_source(self, keyspace: Keyspace) -> EventSource | None:
        """With several data-parallel ranks there is no telling whose cache a request will meet."""
        match list((await self._object("/kv_event_sources")).values()):
            case [{"endpoint": endpoint} as rank] if rank.get("enable_kv_cache_events", True):
                if live := self._on_its_host(endpoint):
                    return EventSource(
                        live, self._on_its_host(rank.get("replay_endpoint")), keyspace
                    )
        return None

    def _on_its_host(self, endpoint: object) -> str | None:
        """Only the port is believed: a wildcard or loopback address means nothing from here."""
        found = _TCP_PORT.fullmatch(endpoint) if isinstance(endpoint, str) else None
        return f"tcp://{URL(self.target.url).host_subcomponent}:{found[1]}" if found else None

    async def _object(self, path: str, body: object = None) -> dict[str, Any]:
        """Empty if the engine has no such route, or refuses."""
        status, text = await self._fetch(path, body)
        try:
            answer = orjson.loads(text) if status == 200 else {}
        except orjson.JSONDecodeError:
            return {}
        return answer if isinstance(answer, dict) else {}

    async def _fetch(self, path: str, body: object = None) -> tuple[int, bytes]:
        async with self._http.request(
            "GET" if body is None else "POST",
            self.target.url + path,
            data=None if body is None else orjson.dumps(body),
            headers=self._headers,
            timeout=self._timeout,
            allow_redirects=False,
        ) as response:
            if response.status in (401, 403):
                advice = "set --backend-api-key"
                if response.status == 403:
                    advice += ", or give the engine --allowed-hosts with the name in its URL"
                raise UnhealthyError(f"{path} answered {response.status}: {advice}")
            text = bytearray()
            async for chunk in response.content.iter_any():
                text += chunk
                if len(text) > MAX_ANSWER_BYTES:
                    raise UnhealthyError(f"{path} answered with over {MAX_ANSWER_BYTES} bytes")
            return response.status, bytes(text)
