"""What uvicorn is given of a connection's bytes."""

import random

import h11
import pytest

from shunter.http.errors import ApiError
from shunter.http.heads import MAX_HEAD_BYTES, MAX_PIPELINED, HeadFilter

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def request(rng):
    """Its body may look like a request that makes an offer."""
    body = rng.choice([b"", b"{}", b"GET / HTTP/1.1\r\n%b\r\n" % OFFER])
    offer = rng.choice([b"", OFFER, OFFER.upper(), OFFER + b"upgrade: TLS/1.2\r\n"])
    framing, sent = b"Content-Length: %d\r\n" % len(body), body
    if rng.random() < 0.5:
        framing = b"Transfer-Encoding: chunked\r\n"
        sent = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
    headers = b"".join(rng.sample([offer, framing, b"Host: a\r\n"], 3))
    return b"POST / HTTP/1.1\r\n%b\r\n%b" % (headers, sent), body


def bodies_of_plain_requests(stream, count):
    """As another parser reads them."""
    reader, bodies = h11.Connection(h11.SERVER), [b""] * count
    reader.receive_data(stream)
    for index in range(count):
        assert b"upgrade" not in dict(reader.next_event().headers)
        while isinstance(event := reader.next_event(), h11.Data):
            bodies[index] += event.data
        reader.send(h11.Response(status_code=204, headers=[]))
        reader.send(h11.EndOfMessage())
        reader.start_next_cycle()
    assert reader.trailing_data[0] == b""
    return bodies


def test_offers_are_declined_and_bodies_kept_however_the_bytes_arrive():
    rng = random.Random(0)
    for _ in range(300):
        requests, bodies = zip(*(request(rng) for _ in range(4)), strict=True)
        stream, size, heads = b"".join(requests), rng.choice([1, 2, 7, 50, 130, 9999]), HeadFilter()
        passed = b"".join(heads.feed(stream[at : at + size]) for at in range(0, len(stream), size))
        assert bodies_of_plain_requests(passed, 4) == list(bodies)
        assert heads.unstarted == 4


@pytest.mark.parametrize(
    ("opening", "more"),
    [
        (b"GET /", b"a"),
        (b"GET / HTTP/1.1\r\n", b"a: b\r\n"),
        (b"", b"\r\n"),
        (CHUNKED + b"0\r\nTrailer: ", b"a"),
        (CHUNKED + b"1;", b"a"),
    ],
    ids=["url", "headers", "blank-lines", "trailer", "chunk-extension"],
)
def test_nothing_but_a_body_may_go_on_and_on(opening, more):
    heads, packet = HeadFilter(), more * (MAX_HEAD_BYTES // 2 // len(more))
    heads.feed(opening + packet)
    with pytest.raises(ApiError, match="larger than the limit"):
        heads.feed(3 * packet)


def test_pipelined_requests_are_bounded():
    heads, one = HeadFilter(), b"GET /health HTTP/1.1\r\n\r\n"
    assert heads.feed(one * MAX_PIPELINED) == one * MAX_PIPELINED
    with pytest.raises(ApiError, match="pipelined"):
        heads.feed(one)
