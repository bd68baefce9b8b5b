"""Clients that upload much, or that stop sending or reading. The limits are scaled down."""

import gzip
import json
import socket
from contextlib import ExitStack, closing

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.server import ENDLESS, TINY, serve, wait_for

RAW = "/v1/completions"
MIB = 1 << 20
SHORT = {"prompt": "d", "max_tokens": 1}
LARGE = json.dumps(SHORT).encode() + b" " * 2 * MIB
LIMITS = """
from shunter.http import listener, uploads, websocket
uploads.MAX_HELD_BYTES = 4 << 20
uploads.UPLOAD_SECONDS = websocket.UPLOAD_SECONDS = 3
listener.STALLED_READER_SECONDS = 1
"""


@pytest.fixture(scope="module")
def server():
    with serve(TINY, prelude=LIMITS) as server:
        yield server


def unfinished_upload(server, size):
    return closing(server.send("POST", RAW, b" " * size, {"Content-Length": str(size + 1)}))


def test_large_bodies_share_a_bound_that_spares_small_ones(server):
    with ExitStack() as uploads:
        for _ in range(3):
            uploads.enter_context(unfinished_upload(server, MIB))
        wait_for(lambda: server.post(RAW, LARGE).status == 503)
        inflating = server.post(RAW, gzip.compress(LARGE), {"Content-Encoding": "gzip"})
        assert (inflating.status, inflating.headers["Retry-After"]) == (503, "5")
        assert server.post(RAW, SHORT).status == 200
    wait_for(lambda: server.post(RAW, LARGE).status == 200)
    assert [server.post(RAW, LARGE).status for _ in range(4)] == [200] * 4


def test_a_frame_counts_towards_the_bound_while_it_arrives(server):
    with server.socket() as link:
        announcement = b"\x81\xff" + (8 * MIB).to_bytes(8) + bytes(4)
        link.socket.sendall(announcement + bytes(3 * MIB))
        wait_for(lambda: server.post(RAW, LARGE).status == 503)
        with pytest.raises(ConnectionClosed), server.socket() as second:
            second.send(LARGE)
            second.recv(30)
        link.socket.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: server.post(RAW, LARGE).status == 200)
    assert "Traceback" not in server.log


def test_a_frame_counts_until_it_has_been_answered(server):
    slow = json.dumps(ENDLESS).encode() + b" " * 3 * MIB
    with server.socket(max_queue=None) as link:
        link.send(slow)
        reply_id = json.loads(link.recv(30))["id"]
        assert server.post(RAW, LARGE).status == 503
        server.post(f"/v1/cancel/{reply_id}")
        for _ in range(3):
            while not json.loads(link.recv(30)).get("done"):
                pass
            assert server.post(RAW, LARGE).status == 200
            link.send(LARGE)


def test_pongs_hold_no_memory(server):
    pong = b"\x8a\xfc" + bytes(4 + 124)
    with server.socket() as link:
        link.socket.sendall(pong * (5 * MIB // len(pong)))
        link.send(json.dumps(SHORT))
        assert "error" not in json.loads(link.recv(30))


def test_a_ping_between_the_fragments_of_a_message_is_answered(server):
    with server.socket() as link:
        text = json.dumps(SHORT).encode()
        link.socket.sendall(bytes([0x01, 0x80 + len(text)]) + bytes(4) + text)
        assert link.ping().wait(30)
        link.socket.sendall(b"\x80\x80" + bytes(4))
        assert "choices" in json.loads(link.recv(30))


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"\x80\x80" + bytes(4), 1002),
        (b"GET / HTTP/1.1\r\n", 1002),
        (b"\x01\x80" + bytes(4) + (b"\x00\x80" + bytes(4)) * 16_384, 1009),
    ],
    ids=["stray continuation", "no frame", "too many fragments"],
)
def test_what_cannot_become_a_message_closes_its_socket_at_once(server, sent, code):
    with server.socket() as link, pytest.raises(ConnectionClosed) as closed:
        link.socket.sendall(sent)
        link.recv(30)
    assert closed.value.rcvd.code == code


@pytest.mark.parametrize("path", ["/v1/v1/ws/completions", "/health", "/page/api.js"])
def test_a_socket_at_a_wrong_path_is_a_404(server, path):
    with pytest.raises(InvalidStatus) as refusal:
        connect(f"ws://127.0.0.1:{server.port}{path}")
    assert refusal.value.response.status_code == 404
    assert "Traceback" not in server.log


def test_a_frame_that_stalls_closes_its_socket(server):
    with server.socket() as link:
        link.socket.sendall(b"\x01\x81" + bytes(4) + b"{")  # The first part of several.
        with pytest.raises(ConnectionClosed, match="did not arrive"):
            link.recv(30)


def test_an_upload_that_stalls_is_ended(server):
    with unfinished_upload(server, 10) as upload:
        response = upload.getresponse()
        assert (response.status, response.will_close) == (408, True)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux drops readers")
def test_a_reader_that_takes_nothing_is_dropped(server):
    def peers():
        return {link.raddr for link in psutil.Process(server.process.pid).net_connections()}

    body = ENDLESS | {"n": 16, "logprobs": 20, "stream": True}
    with closing(server.send("POST", RAW, body)) as reader:
        wait_for(lambda: reader.sock.getsockname() in peers())
        wait_for(lambda: reader.sock.getsockname() not in peers(), seconds=30)
        server.wait_until_idle()
        assert server.engine()["used_blocks"] == 0
