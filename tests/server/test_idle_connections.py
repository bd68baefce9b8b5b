"""Connections that ask for nothing. The limits are scaled down."""

import json
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
from websockets.exceptions import ConnectionClosedOK

from tests.router.support import OFFLINE
from tests.support.server import ENDLESS, TINY, launch, serve, wait_for

RAW = "/v1/completions"
KEY = {"Authorization": "Bearer key"}
SHORT = {"prompt": "d", "max_tokens": 1}
REFUSED = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n"
IMPATIENT = """
from shunter.http import connections, websocket
connections.FIRST_REQUEST_SECONDS = connections.IDLE_SECONDS = websocket.IDLE_SOCKET_SECONDS = 1
"""
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))"


@pytest.fixture(scope="module")
def keyed():
    with serve(TINY, "--api-key", "key", prelude=IMPATIENT) as server:
        yield server


@pytest.fixture(scope="module", params=["engine", "router"])
def cramped(request, keyed):
    command = ["serve", TINY]
    if request.param == "router":
        command = ["route", "--static-backends", keyed.url, "--routing-logic", "roundrobin"]
    flags = "--port", 0, "--api-key", "key"
    with launch(*command, *flags, prelude=FEW_FILES, env=OFFLINE) as server:
        wait_for(lambda: server.get("/health").status == 200)
        yield server


def connect(server, opening=b""):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    link.sendall(opening)
    return link


def is_closed(link, drip):
    """Sends a little more, and takes whatever has come."""
    link.settimeout(0.05)
    try:
        with suppress(TimeoutError):
            link.sendall(drip)
            return not link.recv(4096)
    except ConnectionError:
        return True
    return False


def test_connections_that_finish_no_request_are_closed(keyed):
    answered = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: key\r\n\r\n"
    dribbled = b"GET /health HTTP/1.1\r\nCookie: "
    cases = [(b"", b""), (dribbled, b"c"), (answered + dribbled, b"c"), (REFUSED, b" ")]
    with ExitStack() as links:
        drips = {links.enter_context(connect(keyed, opening)): drip for opening, drip in cases}
        wait_for(lambda: [is_closed(*each) for each in drips.items()] == [True] * 4, seconds=20)


def test_a_request_in_hand_outlasts_the_deadlines(keyed):
    body = json.dumps(SHORT).encode()
    headers = KEY | {"Content-Length": str(len(body))}
    with (
        closing(keyed.send("POST", RAW, body[:1], headers)) as slow,
        keyed.socket(additional_headers=KEY) as ws,
    ):
        with connect(keyed) as later:
            assert later.recv(1) == b""
        slow.send(body[1:])
        assert slow.getresponse().status == 200
        ws.send(body)
        assert "choices" in json.loads(ws.recv(30))


def test_an_idle_socket_that_needed_no_key_is_closed():
    with serve(TINY, prelude=IMPATIENT) as server, server.socket() as ws:
        with pytest.raises(ConnectionClosedOK, match="No request came for 1 seconds"):
            ws.recv(20)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "opening", [b"", b"GET /health HTTP/1.1\r\n", REFUSED], ids=["silent", "dribbling", "refused"]
)
def test_more_connections_than_there_are_files_keep_no_keyed_caller_out(cramped, opening):
    with ExitStack() as links:
        pooled = links.enter_context(closing(cramped.send("GET", "/v1/models", None, KEY)))
        pooled.getresponse().read()
        work = ENDLESS | {"n": 1, "max_tokens": 200, "stream": True}
        stream = links.enter_context(closing(cramped.send("POST", RAW, work, KEY))).getresponse()
        for _ in range(520):
            links.enter_context(connect(cramped, opening))
        assert cramped.post(RAW, SHORT, KEY).status == 200
        assert stream.read().endswith(b"data: [DONE]\n\n")
        pooled.request("GET", "/v1/models", None, KEY)
        assert pooled.getresponse().status == 200
    assert "Traceback" not in cramped.log


def test_a_keyed_client_that_leaks_connections_keeps_nobody_out(cramped):
    with ExitStack() as links:
        for _ in range(300):
            link = links.enter_context(closing(cramped.send("GET", "/v1/models", None, KEY)))
            assert link.getresponse().status == 200


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_NOFILE"), reason="only Linux shows limits")
def test_the_limit_on_open_files_is_raised(cramped):
    assert psutil.Process(cramped.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (256, 256)
