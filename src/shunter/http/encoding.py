"""JSON that stays on one line, and JSON that is too long to write in one go.

Log-probabilities can run to hundreds of megabytes. The serialiser holds the GIL, so a thread would
not spare the other requests. Such lists are therefore given as iterators, and written a few items
at a time, between which the event loop runs.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import islice

import orjson

PIECE_BYTES = 64 << 10
DONE = b"data: [DONE]\n\n"
_ITEMS_AT_ONCE = 8
"""So few that their containers are gone before they set off the garbage collector."""


def dump(value: object) -> bytes:
    return escape_line_breaks(orjson.dumps(value, default=list))


def event(data: object) -> bytes:
    return b"data: %b\n\n" % dump(data)


def escape_line_breaks(json: bytes) -> bytes:
    """JSON may hold these three raw, but many clients split a stream's lines at them.

    Unicode's other line breaks are control characters, which JSON always escapes.
    """
    if json.isascii():
        return json
    return (
        json.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


async def dump_gradually(value: object) -> bytes:
    return b"".join([piece async for piece in pieces(value)])


async def pieces(value: object) -> AsyncIterator[bytes]:
    """The bytes of `dump`. Only the last piece is shorter than `PIECE_BYTES`."""
    piece = bytearray()
    for scrap in _scraps(value):
        piece += scrap
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
            await asyncio.sleep(0)
    yield bytes(piece)


def _scraps(value: object) -> Iterator[bytes]:
    if value and isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", dump(key))
            yield from _scraps(item)
        yield b"}"
    elif value and isinstance(value, list):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _scraps(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield dump(list(islice(value, _ITEMS_AT_ONCE)))[:-1]
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            yield b"," + dump(items)[1:-1]
        yield b"]"
    else:
        yield dump(value)
