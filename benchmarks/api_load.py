"""What the API layer costs: fitting long conversations, /health under load, and each token.

python -m benchmarks.api_load [MODEL]
"""

import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from random import Random
from string import ascii_lowercase

from benchmarks.harness import Server, loop_seconds, serve, stream, timed
from tests.support.models import SMOLLM2
from tests.support.server import TINY, wait_for
from tests.support.text import conversation

ROUNDS = 3
STREAM = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@contextmanager
def streams(server: Server, count: int) -> Iterator[list[float]]:
    """Keeps streams running, and gives the times at which the first one's events arrive."""
    arrivals: list[float] = []
    done = threading.Event()

    def read(index: int) -> None:
        while not done.is_set():
            for _ in stream(server, "/v1/completions", STREAM | {"seed": index}):
                if done.is_set():
                    break
                if index == 0:
                    arrivals.append(time.perf_counter())

    readers = [threading.Thread(target=read, args=(index,)) for index in range(count)]
    for reader in readers:
        reader.start()
    try:
        wait_for(lambda: server.engine()["running"] and (count > 1 or arrivals))
        yield arrivals
    finally:
        done.set()
        for reader in readers:
            reader.join()


def fit(server: Server, body: bytes) -> float:
    """The render route does all of a chat request's work but the model's."""

    def render() -> None:
        assert server.post("/v1/chat/completions/render", body).status == 200

    return statistics.median(timed(render)[0] for _ in range(ROUNDS))


def measure_fitting(server: Server) -> None:
    long = conversation(10_000)
    text = " ".join(message["content"] for message in long)
    chats = {
        "1,000 messages": conversation(1_000),
        "10,000 messages": long,
        "40,000 tiny messages": conversation(40_000, words=2),
        "one message": [{"content": text}],
        "one word": [{"content": "".join(Random(0).choices(ascii_lowercase, k=len(text)))}],
    }
    bodies = {
        name: json.dumps({"messages": chat, "context_management": True}).encode()
        for name, chat in chats.items()
    }
    for name, body in bodies.items():
        print(f"fit {name}, {len(body) / 1e6:.2f} MB, idle: {fit(server, body):.2f} s")
    with streams(server, 1) as arrivals:
        time.sleep(1)
        before = len(arrivals)
        usual = statistics.median(b - a for a, b in pairwise(arrivals))
        taken = fit(server, bodies["10,000 messages"])
        gaps = [b - a for a, b in pairwise(arrivals[before - 1 :])]
    print(
        f"fit 10,000 messages beside a stream: {taken:.2f} s; the stream's gaps, usually "
        f"{usual * 1e3:.0f} ms, had a median of {statistics.median(gaps) * 1e3:.0f} ms "
        f"and a maximum of {max(gaps) * 1e3:.0f} ms"
    )


def measure_health(server: Server) -> None:
    body = json.dumps({"messages": conversation(10_000)}).encode()
    with streams(server, 40), closing(server.send("POST", "/v1/chat/completions", body)):
        times = []
        for _ in range(200):
            times.append(timed(server.get, "/health")[0] * 1e3)
            time.sleep(0.02)
    print(
        f"/health beside 40 streams and a 2 MB chat: median {statistics.median(times):.1f} ms, "
        f"maximum {max(times):.1f} ms"
    )


def measure_long_reply(server: Server) -> None:
    fields = {"n": 16, "max_tokens": 1500, "logprobs": 20, "ignore_eos": True}

    def download() -> int:
        body = {"messages": conversation(1), **fields}
        with closing(server.send("POST", "/v1/chat/completions", body)) as link:
            return sum(map(len, iter(partial(link.getresponse().read, 1 << 16), b"")))

    with ThreadPoolExecutor(1) as client:
        size, times = client.submit(download), []
        while not size.done():
            times.append(timed(server.get, "/health")[0] * 1e3)
            time.sleep(0.005)
    print(f"/health beside {size.result() / 1e6:.0f} MB of logprobs: maximum {max(times):.0f} ms")


def measure_token_cost(server: Server) -> None:
    server.post("/v1/completions", STREAM)
    began = loop_seconds(server)
    taken = sum(timed(server.post, "/v1/completions", STREAM)[0] for _ in range(ROUNDS))
    tokens = ROUNDS * 2000
    cost = (loop_seconds(server) - began) / tokens
    print(f"event loop: {cost * 1e6:.0f} µs a streamed token, at {tokens / taken:.0f} tokens/s")
    began = loop_seconds(server)
    time.sleep(1)
    print(f"event loop: {(loop_seconds(server) - began) * 1e3:.2f} ms in an idle second")


def main(model: str = SMOLLM2) -> None:
    with serve(model, "--quantization", "int8", "--speculative", "off") as server:
        measure_fitting(server)
        measure_health(server)
    began = time.perf_counter()
    with serve(TINY, "--speculative", "off") as server:
        print(f"start with a tiny model: {time.perf_counter() - began:.2f} s")
        measure_token_cost(server)
        measure_long_reply(server)


if __name__ == "__main__":
    main(*sys.argv[1:])
