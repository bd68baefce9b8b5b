"""Follows a connection's requests ahead of uvicorn, to bound their heads and decline upgrades.

uvicorn's httptools parser bounds nothing, and drops the body of a request that offers an upgrade,
as Java's client does with every POST. Its h11 parser does neither, but is so slow on a body of
tiny chunks that one connection could stall the server for seconds.
"""

import re

import httptools

from shunter.http.errors import ApiError

MAX_HEAD_BYTES = 32 << 10
MAX_PIPELINED = 128

_OFFER = re.compile(rb"\r\nupgrade(?=:)", re.IGNORECASE)


class HeadFilter:
    """The methods named `on_` are httptools' callbacks."""

    def __init__(self) -> None:
        self.unstarted = 0
        """Requests that have been read. Whoever starts one takes it off."""
        self._parser = httptools.HttpRequestParser(self)
        self._held = bytearray()
        self._searched = 0
        """How much of what is held has had its offers declined."""
        self._in_head = False
        self._bytes_without_progress = 0
        """The parser reports a header only at its end, so this bounds one that never ends."""
        self._head_bytes = 0
        self._offers: list[bytes] = []
        self._framing = b""

    def feed(self, data: bytes) -> bytes:
        """The bytes to pass on. A head is held until it is whole, since it may need changing."""
        self._held += data
        self._bytes_without_progress += len(data)
        while data:
            data = self._parse(data)
            self._check_limits()
        if self._in_head:
            return b""
        passed, self._held, self._searched = self._held, bytearray(), 0
        return bytes(passed)

    def _check_limits(self) -> None:
        if max(self._head_bytes, self._bytes_without_progress) > MAX_HEAD_BYTES:
            message = f"The URL and headers are larger than the limit of {MAX_HEAD_BYTES >> 10} KiB"
            raise ApiError(431, message, code="request_too_large")
        if self.unstarted > MAX_PIPELINED:
            raise ApiError(400, f"More than {MAX_PIPELINED} requests are pipelined")

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._in_head = False  # uvicorn will find the same fault, and answer it.
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers and self._offers[-1] != b"websocket":
                rest = data[upgrade.args[0] :]
                self._decline(len(self._held) - len(rest))
                # The parser has skipped the body. A head with the same framing makes it read it.
                self._parser = httptools.HttpRequestParser(self)
                self.unstarted -= 1
                return b"POST / HTTP/1.1\r\n%b\r\n%b" % (self._framing, rest)
        return b""

    def _decline(self, head_end: int) -> None:
        """Renames the head's `Upgrade` headers. An earlier body can hold the same bytes."""
        self._check_limits()
        names = [found.end() for found in _OFFER.finditer(self._held, self._searched, head_end)]
        for end in reversed(names[-len(self._offers) :]):
            self._held[end:end] = b"-declined"
        self._searched = head_end

    def on_message_begin(self) -> None:
        self._in_head, self._offers, self._framing = True, [], b""
        if self._head_bytes <= MAX_HEAD_BYTES:  # Or the next request would hide this one's fault.
            self._head_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._head_bytes += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + len(b": \r\n")
        name = name.lower()
        if name == b"upgrade":
            self._offers.append(value.strip().lower())
        elif name in (b"content-length", b"transfer-encoding"):
            self._framing = b"%b: %b\r\n" % (name, value)

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._bytes_without_progress = 0
        self.unstarted += 1

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0

    def on_message_complete(self) -> None:
        self._bytes_without_progress = 0
