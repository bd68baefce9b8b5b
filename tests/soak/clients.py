"""What the soak's clients do. Each returns the statuses that it got, and asserts the rest."""

import gzip
import json
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random

from tests.support.server import Answer, Server
from tests.support.text import conversation, prose

RAW, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_PENDING = 16

Client = Callable[[Server, Random], list[int]]

_BAD_BODIES = (
    b"",
    b'{"prompt": "cut sho',
    b'{"prompt": "\xff\xfe"}',
    b"[" * 10_000,
    {"prompt": [10**9]},
    {"prompt": "d", "max_tokens": 10**6},
    {"prompt": "d", "temperature": "warm"},
    {"prompt": "d", "logit_bias": {"-1": 1}},
    {"prompt": {"not": "text"}},
)


def _request(rng: Random, tokens: int, **fields: object) -> dict[str, object]:
    return {
        "prompt": prose(rng, rng.randint(1, 30)),
        "max_tokens": tokens,
        "ignore_eos": True,
        "seed": rng.randrange(1 << 30),
        "user": f"user-{rng.randrange(1 << 30)}",
        **fields,
    }


def _finished(stream: Answer) -> list[int]:
    assert stream.status in (200, 503), stream
    if stream.status == 200:
        assert stream.events[-1]["choices"][0]["finish_reason"], stream.events[-1]
    return [stream.status]


def stream(server: Server, rng: Random) -> list[int]:
    body = _request(rng, rng.randint(1, 120), stream=True, n=rng.randint(1, 3), stop=["the"])
    return _finished(server.post(RAW, body))


def chat(server: Server, rng: Random) -> list[int]:
    messages = conversation(rng.choice((1, 5, 80)), seed=rng.randrange(20))
    body = {"messages": messages, "max_tokens": 20, "stream": True}
    return _finished(server.post(CHAT, body))


def long_prompt(server: Server, rng: Random) -> list[int]:
    prompt = [rng.randrange(512) for _ in range(rng.randint(500, 1900))]
    answer = server.post(RAW, _request(rng, 40, prompt=prompt))
    assert answer.status in (200, 503), answer
    return [answer.status]


def overlong_turn(server: Server, rng: Random) -> list[int]:
    """A newest turn that does not fit is cut only where the request allows it."""
    cuts = rng.random() < 0.5
    messages = [{"role": "user", "content": prose(rng, 3000)}]
    answer = server.post(CHAT, {"messages": messages, "max_tokens": 4, "context_management": cuts})
    assert answer.status in (200 if cuts else 400, 503), answer
    assert ("x-shunter-shortened" in answer.headers) == (answer.status == 200)
    return [answer.status]


def disconnect(server: Server, rng: Random) -> list[int]:
    body = _request(rng, 1500, stream=rng.random() < 0.5, n=rng.randint(1, 4))
    with closing(server.send("POST", RAW, body)):
        time.sleep(rng.choice((0, 0.01, 0.1)))
    return []


def slow_reader(server: Server, rng: Random) -> list[int]:
    with closing(server.send("POST", RAW, _request(rng, 200, stream=True, logprobs=20))) as link:
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        response, received = link.getresponse(), b""
        while piece := response.read(4096):
            received += piece
            time.sleep(0.02)
    return _finished(Answer(response.status, response.headers, received.decode()))


def websocket(server: Server, rng: Random) -> list[int]:
    """Leaves in the middle of an answer half of the time."""
    with server.socket(max_queue=None) as link:
        link.send(json.dumps(_request(rng, 60)))
        leaves = rng.random() < 0.5
        while not ((frame := json.loads(link.recv(120))).get("done") or leaves):
            if "error" in frame:
                assert frame["error"]["code"] == "overloaded", frame
                break
    return []


def bad_request(server: Server, rng: Random) -> list[int]:
    answer = server.post(rng.choice((RAW, CHAT, "/v1/nowhere")), rng.choice(_BAD_BODIES))
    assert answer.status != 200 and answer.json["error"]["message"], answer
    return [answer.status]


def bomb(server: Server, rng: Random) -> list[int]:
    body = gzip.compress(bytes(17 << 20), 1)
    status = server.post(RAW, body, {"Content-Encoding": "gzip"}).status
    assert status in (413, 503), status
    return [status]


def monitor(server: Server, rng: Random) -> list[int]:
    statuses = [server.get(path).status for path in ("/health", "/metrics", "/v1/experts")]
    assert statuses == [200] * 3, statuses
    return statuses


def overload(server: Server, rng: Random) -> list[int]:
    bodies = [_request(rng, 30) for _ in range(3 * MAX_PENDING)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        return [answer.status for answer in pool.map(lambda b: server.post(RAW, b), bodies)]


def upload_flood(server: Server, rng: Random) -> list[int]:
    """More large bodies than the server will hold, none of which is ever finished."""
    body, headers = bytes(15 << 20), {"Content-Length": str(16 << 20)}
    with ExitStack() as uploads:
        for _ in range(20):
            uploads.enter_context(closing(server.send("POST", RAW, body, headers)))
    return []


FREQUENCIES: dict[Client, float] = {
    stream: 6,
    chat: 2,
    long_prompt: 1,
    overlong_turn: 0.5,
    disconnect: 3,
    slow_reader: 1,
    websocket: 2,
    bad_request: 4,
    bomb: 0.2,
    monitor: 2,
    overload: 0.5,
    upload_flood: 0.1,
}
