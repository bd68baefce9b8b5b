"""Soaks a server in mixed traffic, checks that nothing leaks or drifts, then breaks its engine.

python -m benchmarks.soak [--minutes 20] [--cpu SHARE]
"""

import argparse
import json
import re
import signal
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from typing import NamedTuple

import psutil

from benchmarks.soak.clients import FREQUENCIES, MAX_PENDING, RAW
from tests.support.server import ENDLESS, TINY, Answer, Server, serve, wait_for

CLIENTS_AT_ONCE = 8
CENSUSES = 20
MEMORY_DRIFT = 1.05
CANARY = {"prompt": "The canary sings", "max_tokens": 24, "seed": 7, "logprobs": 5}
# The pool holds little more than one full window, so that long prompts pre-empt each other.
FLAGS = ("--threads", 1, "--max-batch-size", 8, "--max-kv-blocks", 160)


class Census(NamedTuple):
    """What an idle server holds."""

    blocks: int
    descriptors: int
    tasks: int
    objects: int
    megabytes: float


def take_census(server: Server) -> Census:
    def reports() -> list[str]:
        return re.findall(r"census (\{.*\})", server.log)

    server.wait_until_idle()
    blocks = server.engine()["used_blocks"]
    # An idle server keeps its prefix cache and its last request, so make those alike every time.
    server.post(RAW, CANARY)
    server.post("/v1/cache/purge")
    time.sleep(1)  # For the connections that have just been closed to be noticed.
    earlier = len(reports())
    server.process.send_signal(signal.SIGUSR1)
    inside = json.loads(wait_for(lambda: reports()[earlier:])[0])
    process = psutil.Process(server.process.pid)
    megabytes = round(process.memory_info().rss / 1e6, 1)
    return Census(blocks, process.num_fds(), megabytes=megabytes, **inside)


class Soak:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.clients: Counter[str] = Counter()
        self.statuses: Counter[int] = Counter()
        self.canaries: Counter[str] = Counter()
        self.censuses = [take_census(server)]
        self._rng = Random(0)

    def run(self, seconds: float, cpu_share: float) -> None:
        began, used = time.monotonic(), self._cpu_seconds()
        for part in range(1, CENSUSES + 1):
            while time.monotonic() < began + seconds * part / CENSUSES:
                self._round()
                due = began + (self._cpu_seconds() - used) / cpu_share
                time.sleep(max(0, due - time.monotonic()))
            self.censuses.append(take_census(self.server))
            print(f"{time.monotonic() - began:5.0f} s  {self.censuses[-1]}", flush=True)

    def _round(self) -> None:
        clients = self._rng.choices([*FREQUENCIES], [*FREQUENCIES.values()], k=CLIENTS_AT_ONCE)
        self.clients.update(client.__name__ for client in clients)
        with ThreadPoolExecutor(CLIENTS_AT_ONCE) as pool:
            visits = [pool.submit(c, self.server, Random(self._rng.random())) for c in clients]
            canary = self.server.post(RAW, CANARY)
        self.statuses.update([canary.status, *(s for visit in visits for s in visit.result())])
        if canary.status == 200:
            self.canaries[json.dumps(canary.json["choices"])] += 1

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(psutil.Process(self.server.process.pid).cpu_times()[:2])

    def verdicts(self) -> dict[str, bool]:
        first, later = self.censuses[0], self.censuses[1:]
        # The first quarter fills the caches and the allocator's arenas.
        quarter = CENSUSES // 4
        warm, last = later[quarter : 2 * quarter], later[-quarter:]

        def flat(field: str) -> bool:
            before, after = (statistics.median(getattr(c, field) for c in p) for p in (warm, last))
            return after <= before * MEMORY_DRIFT

        return {
            "no 5xx but 503": all(status < 500 or status == 503 for status in self.statuses),
            "overload was reached": 503 in self.statuses,
            "no error in the log": not re.search("ERROR|Traceback", self.server.log),
            "no leaked block": all(census.blocks == 0 for census in later),
            "no leaked task": all(census.tasks <= first.tasks for census in later),
            "no leaked descriptor": all(c.descriptors <= first.descriptors for c in later),
            "flat memory": flat("megabytes") and flat("objects"),
            "the canary never changed": len(self.canaries) == 1,
        }


def break_engine(server: Server) -> dict[str, bool]:
    with closing(server.send("POST", RAW, ENDLESS | {"n": 16, "stream": True})) as link:
        response = link.getresponse()
        wait_for(lambda: server.engine()["running"])
        server.process.send_signal(signal.SIGUSR2)
        broken = time.monotonic()
        interrupted = Answer(response.status, response.headers, response.read().decode())
    refused = server.post(RAW, CANARY)
    seconds = time.monotonic() - broken
    print(f"Both requests had their errors {seconds:.2f} s after the engine was broken")
    return {
        "a failed engine ends a stream with an error": "error" in interrupted.events[-1],
        "a failed engine refuses new requests": refused.status == 500,
        "a failed engine fails /health": server.get("/health").status == 503,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--cpu", type=float, default=2, help="cores to use at most, on average")
    arguments = parser.parse_args()
    prelude = "from benchmarks.soak import probe; probe.install()"
    with serve(TINY, *FLAGS, "--max-pending", MAX_PENDING, prelude=prelude) as server:
        soak = Soak(server)
        soak.run(60 * arguments.minutes, arguments.cpu)
        engine = server.engine()
        print("Clients:", dict(soak.clients.most_common()))
        print("Statuses:", dict(sorted(soak.statuses.items())))
        print(f"Canaries: {soak.canaries.total()}, pre-emptions: {engine['preempted']}")
        verdicts = soak.verdicts() | break_engine(server)
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
