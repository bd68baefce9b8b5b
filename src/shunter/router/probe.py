"""The questions that the router asks an engine on its own account: ours, vLLM or llama-server."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

import aiohttp
import msgspec
import orjson
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError
from yarl import URL

from shunter.protocols.server_info import Description
from shunter.router.settings import RouterSettings, Target

MAX_ANSWER_BYTES = 16 << 20

_REQUESTS = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "llamacpp:requests_processing",
    "llamacpp:requests_deferred",
)
_CACHE_CONFIG = "vllm:cache_config_info"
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
    "embeddings": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
}
_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


class EventSource(NamedTuple):
    endpoint: str
    replay_endpoint: str | None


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

    async def require_generation(self, model_type: str, model: str) -> None:
        path, body = _TRIALS[model_type]
        status, _ = await self._fetch(path, {**body, "model": model, "max_tokens": 3})
        # A full queue is a sign of life.
        if status not in (200, 429, 503):
            raise UnhealthyError(f"a health check by {path} answered {status}")

    async def description(self) -> Description | None:
        """Of the target's model, which can be an adapter. None for a server that is not ours."""
        model = self.target.model
        query = f"?{urlencode({'model': model})}" if model else ""
        status, text = await self._fetch(f"/get_server_info{query}")
        if status == 404 and b'"model_not_found"' in text:
            raise UnhealthyError(f"it has no model or adapter called {model}")
        with suppress(ValidationError):
            return Description.model_validate_json(text)
        return None

    async def models(self) -> list[dict[str, Any]]:
        entries = await self._field("/v1/models", "data", list[dict[str, Any]])
        return [each for each in entries if isinstance(each.get("id"), str)]

    async def gauges(self) -> tuple[int, int]:
        """The engine's requests, and the blocks of its cache. Each is 0 if it does not say."""
        requests = blocks = 0
        # llama-server answers this only between steps, so silence is no sign of death.
        with suppress(TimeoutError, ValueError, OverflowError):
            _, page = await self._fetch("/metrics")
            # Parsing a whole page would hold the event loop for milliseconds, at every poll.
            lines = page.decode(errors="replace").split("\n")
            wanted = "\n".join(x for x in lines if x.startswith((*_REQUESTS, _CACHE_CONFIG)))
            for family in text_string_to_metric_families(wanted):
                for name, labels, value, *_ in family.samples:
                    requests += int(value) if name in _REQUESTS else 0
                    if labels.get("num_gpu_blocks", "").isdecimal():
                        blocks = int(labels["num_gpu_blocks"])
        return min(max(0, requests), 2**31), blocks

    async def tokenize(self, body: Mapping[str, Any]) -> list[int]:
        """Empty if the engine cannot."""
        return await self._field("/tokenize", "tokens", _TokenIds, body)

    async def event_source(self) -> EventSource | None:
        """With several data-parallel ranks there is no telling whose cache a request will meet."""
        match list((await self._object("/kv_event_sources")).values()):
            case [{"endpoint": endpoint} as rank] if rank.get("enable_kv_cache_events", True):
                if live := self._on_its_host(endpoint):
                    return EventSource(live, self._on_its_host(rank.get("replay_endpoint")))
        return None

    def _on_its_host(self, endpoint: object) -> str | None:
        """Only the port is believed: a wildcard or loopback address means nothing from here."""
        found = _TCP_PORT.fullmatch(endpoint) if isinstance(endpoint, str) else None
        return f"tcp://{URL(self.target.url).host_subcomponent}:{found[1]}" if found else None

    async def _field(self, path: str, name: str, kind: Any, body: object = None) -> list[Any]:
        with suppress(msgspec.ValidationError):
            return list(msgspec.convert((await self._object(path, body)).get(name), kind))
        return []

    async def _object(self, path: str, body: object = None) -> dict[str, Any]:
        """Empty if the engine has no such route, or refuses."""
        status, text = await self._fetch(path, body)
        with suppress(orjson.JSONDecodeError):
            if status == 200 and isinstance(answer := orjson.loads(text), dict):
                return answer
        return {}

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
