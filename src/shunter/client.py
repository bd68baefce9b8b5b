"""A small blocking client of an OpenAI-compatible server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any

from shunter.errors import ShunterError

TIMEOUT_SECONDS = 600
_JSON = {"Content-Type": "application/json"}


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._bearer = api_key and f"Bearer {api_key}".encode().decode("latin-1")
        with self._call("/v1/models") as response:
            try:
                self.cards: list[dict[str, Any]] = json.load(response)["data"]
                self.model, *_ = (str(card["id"]) for card in self.cards)
            except (ValueError, LookupError, TypeError):
                raise ShunterError(f"{self.url} lists no model") from None

    def has(self, model: str | None) -> bool:
        return any(model in (card["id"], *card.get("aliases", ())) for card in self.cards)

    def events(self, path: str, body: Mapping[str, object]) -> Iterator[dict[str, Any]]:
        """Streams a reply, by default from the server's first model. Closing it hangs up."""
        request = {"model": self.model, "stream": True, **body}
        with self._call(path, json.dumps(request).encode()) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise ShunterError(_reason(line.removeprefix(b"data: ")))
                    yield event
        raise ShunterError(f"{self.url} hung up before the answer ended")

    @contextmanager
    def _call(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            request = urllib.request.Request(self.url + path, body, _JSON)
            if self._bearer:  # A redirect can lead to another host.
                request.add_unredirected_header("Authorization", self._bearer)
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            reason = "give its key with --api-key" if error.code == 401 else _reason(error.read())
            raise ShunterError(f"{self.url}{path} answered {error.code}: {reason}") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise ShunterError(f"cannot talk to {self.url}: {cause}") from None


def _reason(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(body[:300].decode(errors="replace").split())
