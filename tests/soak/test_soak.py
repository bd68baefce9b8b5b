"""Soaks a server in mixed traffic, checks that nothing leaks or drifts, then breaks its engine.

`SOAK_SECONDS` sets the length, and `SOAK_CORES` the most cores to use on average.
"""

import json
import os
import re
import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from typing import NamedTuple

import psutil
import pytest

from tests.soak.clients import FREQUENCIES, MAX_PENDING, RAW
from tests.support.server import ENDLESS, TINY, Answer, Server, serve, wait_for

SECONDS = float(os.environ.get("SOAK_SECONDS", 4))
CORES = float(os.environ.get("SOAK_CORES", 2))
CLIENTS_AT_ONCE = 8
CENSUSES = 20 if SECONDS >= 60 else 4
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
    # The first stream also starts the one task with which all streams watch for a shutdown.
    server.post(RAW, CANARY | {"stream": True})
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
        self.log = ""
        self._rng = Random(0)

    def run(self) -> None:
        # However short the soak, every kind of client comes once.
        for client in FREQUENCIES:
            self._round([client])
        began, used = time.monotonic(), self._cpu_seconds()
        for part in range(1, CENSUSES + 1):
            while time.monotonic() < began + SECONDS * part / CENSUSES:
                weights = [*FREQUENCIES.values()]
                self._round(self._rng.choices([*FREQUENCIES], weights, k=CLIENTS_AT_ONCE))
                due = began + (self._cpu_seconds() - used) / CORES
                time.sleep(max(0, due - time.monotonic()))
            self.censuses.append(take_census(self.server))
            print(f"{time.monotonic() - began:5.0f} s  {self.censuses[-1]}", flush=True)
        self.log = self.server.log
        print("Clients:", dict(self.clients.most_common()))
        print("Statuses:", dict(sorted(self.statuses.items())))
        print(f"Canaries: {self.canaries.total()}; pre-empted: {self.server.engine()['preempted']}")

    def _round(self, clients) -> None:
        self.clients.update(client.__name__ for client in clients)
        with ThreadPoolExecutor(CLIENTS_AT_ONCE) as pool:
            visits = [pool.submit(c, self.server, Random(self._rng.random())) for c in clients]
            canary = self.server.post(RAW, CANARY)
        self.statuses.update([canary.status, *(s for visit in visits for s in visit.result())])
        if canary.status == 200:
            self.canaries[json.dumps(canary.json["choices"])] += 1

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(psutil.Process(self.server.process.pid).cpu_times()[:2])


@pytest.fixture(scope="module")
def soak():
    prelude = "from tests.soak import probe; probe.install()"
    with serve(TINY, *FLAGS, "--max-pending", MAX_PENDING, prelude=prelude) as server:
        soak = Soak(server)
        soak.run()
        yield soak


def test_overload_is_reached_and_is_the_only_server_error(soak):
    assert {status for status in soak.statuses if status >= 500} == {503}
    assert not re.findall(".*(?:ERROR|Traceback).*", soak.log)


def test_no_block_task_or_descriptor_leaks(soak):
    first, *later = soak.censuses
    for census in later:
        assert census.blocks == 0
        assert census.tasks <= first.tasks
        assert census.descriptors <= first.descriptors


@pytest.mark.parametrize("field", ["megabytes", "objects"])
def test_memory_stays_flat(soak, field):
    # The first quarter fills the caches and the allocator's arenas.
    sizes, quarter = [getattr(census, field) for census in soak.censuses[1:]], CENSUSES // 4
    warm, last = sizes[quarter : 2 * quarter], sizes[-quarter:]
    assert statistics.median(last) <= statistics.median(warm) * MEMORY_DRIFT


def test_a_seeded_answer_never_changes(soak):
    assert len(soak.canaries) == 1


def test_a_failed_engine_ends_its_streams_and_refuses_more(soak):
    server = soak.server
    with closing(server.send("POST", RAW, ENDLESS | {"n": 16, "stream": True})) as link:
        response = link.getresponse()
        wait_for(lambda: server.engine()["running"])
        server.process.send_signal(signal.SIGUSR2)
        interrupted = Answer(response.status, response.headers, response.read().decode())
    assert "error" in interrupted.events[-1]
    assert server.post(RAW, CANARY).status == 500
    assert server.get("/health").status == 503
