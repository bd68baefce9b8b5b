"""What routing gains and what it costs.

    python benchmarks/router.py chats       cached share and time to the first token, by router
    python benchmarks/router.py popular     how one shared prefix is spread over the engines
    python benchmarks/router.py overhead    the time that the router adds to a 2,000-token chat
    python benchmarks/router.py decision    one decision among 1,000 simulated back ends

The first two run two engines of one thread each. `chats` needs `pip install vllm-router`. Messages
are cut from the Python language reference in the standard library.
"""

import argparse
import asyncio
import itertools
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median, quantiles
from typing import NamedTuple

import aiohttp
from aiohttp import web

from shunter.engine.hashing import prompt_hashes
from shunter.router.backend import Backend, Flight
from shunter.router.index import CacheView
from shunter.router.policies import choose
from shunter.router.pool import Pool
from shunter.router.reading import Keyspace, Reading
from shunter.router.settings import Routing

CHAT = "/v1/chat/completions"
WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    first_token: float
    prompt_tokens: int
    cached_tokens: int
    text: str
    route: str


def prose(draw: random.Random, words: int) -> str:
    start = draw.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@asynccontextmanager
async def running(http: aiohttp.ClientSession, program: str, *flags: str) -> AsyncIterator[str]:
    port = free_port()
    command = [Path(sys.executable).with_name(program), *flags, "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        url = f"http://127.0.0.1:{port}"
        for _ in range(6000):
            if process.poll() is not None:
                break
            with suppress(aiohttp.ClientError):
                async with http.get(f"{url}/health") as response:
                    if response.status == 200:
                        break
            await asyncio.sleep(0.05)
        if process.poll() is not None:
            sys.exit(f"This failed: {' '.join(map(str, command))}")
        yield url
    finally:
        process.kill()
        process.wait()


def engine(http: aiohttp.ClientSession, options: argparse.Namespace):
    flags = ["serve", options.model, "--served-model-name", "bench", "--quantization", "int8"]
    flags += ["--threads", "1", "--max-kv-blocks", str(options.blocks)]
    return running(
        http, "shunter", *flags, "--kv-events-config", '{"enable_kv_cache_events": true}'
    )


def router(http: aiohttp.ClientSession, policy: str, engines: list[str], model: str):
    if policy == "cache_aware":
        flags = ["--prometheus-port", str(free_port()), "--worker-urls", *engines]
        return running(http, "vllm-router", "--policy", policy, *flags)
    flags = ["--static-backends", ",".join(engines), "--tokenizer", model]
    return running(http, "shunter", "route", "--routing-logic", policy, *flags)


async def ask(http: aiohttp.ClientSession, url: str, messages: Messages, tokens: int) -> Turn:
    body = {"model": "bench", "messages": messages, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    began, first_token, text = time.perf_counter(), 0.0, ""
    async with http.post(url + CHAT, json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[5:])
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                first_token = first_token or (time.perf_counter() - began if text else 0.0)
    usage, route = event["usage"], response.headers.get("x-shunter-route", "")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(first_token, usage["prompt_tokens"], cached, text, route)


def summary(turns: list[Turn]) -> str:
    share = sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)
    waits = [1000 * turn.first_token for turn in turns]
    return (
        f"cached {share:4.0%}   first token: median {median(waits):4.0f} ms, "
        f"mean {mean(waits):4.0f} ms, 90th percentile {quantiles(waits, n=10)[-1]:4.0f} ms"
    )


async def converse(
    http: aiohttp.ClientSession, url: str, options: argparse.Namespace
) -> list[Turn]:
    """Each client has chats of its own, and continues them in a random order."""
    system = {"role": "system", "content": prose(random.Random(options.seed), options.system_words)}
    turns = []

    async def client(number: int) -> None:
        draw = random.Random(f"{options.seed} {number}")
        histories = [[system] for _ in range(options.chats // options.clients)]
        for messages in draw.sample(histories * options.turns, len(histories) * options.turns):
            words = options.opening_words if len(messages) == 1 else 24
            messages.append({"role": "user", "content": prose(draw, words)})
            turns.append(turn := await ask(http, url, messages, 8))
            messages.append({"role": "assistant", "content": turn.text})

    await asyncio.gather(*map(client, range(options.clients)))
    return turns


async def chats(http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    async with engine(http, options) as one, engine(http, options) as two:
        answers = set()
        for policy in options.policies:
            for url in (one, two):
                await ask(http, url, [{"role": "user", "content": prose(random.Random(), 64)}], 2)
                (await http.post(f"{url}/v1/cache/purge")).release()
            async with router(http, policy, [one, two], options.model) as url:
                began = time.perf_counter()
                turns = await converse(http, url, options)
                print(f"{policy:12} {summary(turns)}   all: {time.perf_counter() - began:.1f} s")
            answers.add(tuple(sorted(turn.text for turn in turns)))
        longest = max(turn.prompt_tokens for turn in turns)
        print(
            f"{options.chats} chats of up to {longest} tokens; a cache holds {options.blocks * 16}"
        )
        print("The answers were", "identical" if len(answers) == 1 else "DIFFERENT")


async def popular(http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    draw = random.Random(options.seed)
    system = {"role": "system", "content": prose(draw, 600)}
    questions = [{"role": "user", "content": prose(draw, 16)} for _ in range(48)]
    clients = asyncio.Semaphore(8)

    async def one_request(url: str, question: dict[str, str]) -> Turn:
        async with clients:
            return await ask(http, url, [system, question], 8)

    async with engine(http, options) as one, engine(http, options) as two:
        for policy in options.policies:
            for url in (one, two):
                (await http.post(f"{url}/v1/cache/purge")).release()
            async with router(http, policy, [one, two], options.model) as url:
                await one_request(url, questions[0])
                before = [await requests_served(http, each) for each in (one, two)]
                began = time.perf_counter()
                turns = await asyncio.gather(*(one_request(url, each) for each in questions))
                seconds = time.perf_counter() - began
            after = [await requests_served(http, each) for each in (one, two)]
            split = ":".join(str(now - then) for now, then in zip(after, before, strict=True))
            print(f"{policy:12} split {split:5}   {summary(turns)}   all: {seconds:.1f} s")


async def requests_served(http: aiohttp.ClientSession, url: str) -> int:
    async with http.get(f"{url}/health") as response:
        return (await response.json())["requests_served"]


@asynccontextmanager
async def instant_engine(http: aiohttp.ClientSession, real: str) -> AsyncIterator[str]:
    """Answers chats at once, so that compute hides nothing. A real engine answers the rest."""
    choices = [{"index": 0, "delta": {"content": "Yes"}}]
    usage = {"prompt_tokens": 0, "prompt_tokens_details": {"cached_tokens": 0}}
    stream = f"data: {json.dumps({'choices': choices, 'usage': usage})}\n\ndata: [DONE]\n\n"

    async def handle(request: web.Request) -> web.Response:
        body = await request.read()
        if request.path == CHAT:
            return web.Response(text=stream, content_type="text/event-stream")
        async with http.request(request.method, real + request.path, data=body) as response:
            return web.Response(body=await response.read(), status=response.status)

    server = web.ServerRunner(web.Server(handle))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", port := free_port()).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await server.cleanup()


async def overhead(http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    draw = random.Random(options.seed)
    roles = ["user", "assistant"] * 10

    def new_chat() -> Messages:
        return [{"role": role, "content": prose(draw, 95)} for role in roles[:-1]]

    async with AsyncExitStack() as stack:
        real = await stack.enter_async_context(engine(http, options))
        direct = await stack.enter_async_context(instant_engine(http, real))
        routed = await stack.enter_async_context(router(http, "kvaware", [direct], options.model))
        blind = await stack.enter_async_context(router(http, "roundrobin", [direct], options.model))
        added: defaultdict[str, list[float]] = defaultdict(list)
        for _ in range(300):
            earlier = new_chat()
            await ask(http, routed, earlier[:-2], 1)
            for name, via, messages in (
                ("its next turn", routed, earlier),
                ("never seen before", routed, new_chat()),
                ("not read, as by roundrobin", blind, earlier),
            ):
                through, straight = [await ask(http, url, messages, 1) for url in (via, direct)]
                assert ("prompt=tokenizer" in through.route) == (via == routed)
                added[name].append(1000 * (through.first_token - straight.first_token))
        async with http.post(f"{real}/tokenize", json={"messages": earlier}) as response:
            count = (await response.json())["count"]
    for name, times in added.items():
        tail = quantiles(times, n=100)[-1]
        print(
            f"A chat of {count} tokens, {name}: median +{median(times):.2f} ms, 99th +{tail:.2f} ms"
        )


async def decision(http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    """Chats of 2,000 tokens behind one system prompt, with 4,000 requests always in flight."""
    draw, pool = random.Random(options.seed), Pool("bench")
    for number in range(1000):
        pool.add(Backend(f"http://engine-{number}", CacheView(pool.index, 4096)))
        pool.backends[-1].token_seconds = draw.uniform(0.001, 0.0012)
    flights, times, reasons = [], [], Counter()
    for _ in range(10_000):
        tokens = list(itertools.chain(range(500), [draw.randrange(5000)] * 1500))
        reading = Reading(len(tokens), prompt_hashes(tokens, b""), Keyspace.SHUNTER, "tokenizer")
        began = time.perf_counter()
        choice = choose(Routing(), pool, pool.candidates(), reading)
        flights.append(Flight(choice.backend, reading, choice.cached_tokens))
        times.append(1000 * (time.perf_counter() - began))
        reasons[choice.reason] += 1
        flights[-1].leave_queue()
        if len(flights) > 4000:
            flights.pop(draw.randrange(len(flights))).land(accepted=True)
    print(f"median {median(times):.2f} ms, 99th percentile {quantiles(times, n=100)[-1]:.2f} ms")
    print(f"{len(pool.index.holders)} blocks indexed; reasons: {dict(reasons)}")


async def main() -> None:
    benchmarks = {each.__name__: each for each in (chats, popular, overhead, decision)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--policies", nargs="+", default=["roundrobin", "cache_aware", "kvaware"])
    parser.add_argument("--blocks", type=int, default=256, help="of each engine's cache")
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--clients", type=int, default=2)
    parser.add_argument("--system-words", type=int, default=30)
    parser.add_argument("--opening-words", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    async with aiohttp.ClientSession() as http:
        await benchmarks[options.benchmark](http, options)


if __name__ == "__main__":
    asyncio.run(main())
