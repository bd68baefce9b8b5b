"""Gives each expert layer its weights in mid-step: first the cached ones, then others as they come.

All of this runs on the step's own thread. The I/O threads see nothing but the loads handed to them.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from shunter.backends.cpu import _native
from shunter.backends.cpu.files import Files
from shunter.backends.cpu.formats import Formats
from shunter.backends.cpu.lowering import Fetch, Wave
from shunter.backends.cpu.streaming.reader import ExpertLoad, ExpertReader
from shunter.backends.cpu.streaming.slots import SlotPool, divide_slots
from shunter.plan import Experts, LearnedRoute, Plan
from shunter.settings import Streaming

log = logging.getLogger(__name__)

NEARLY_ALL = 0.8
"""A layer that wants this part of its experts is a sign that the next one will too."""


@dataclass(slots=True, eq=False)
class _Layer:
    op: Experts
    pool: SlotPool
    number: int
    """Among the layers of its slot pool."""
    follower: "_Layer | None" = None
    """The next layer, if its routes cannot be known in advance and it sees the same rows."""
    queued: deque[int] = field(default_factory=deque)
    """Experts that wait for a free slot."""
    loading: set[int] = field(default_factory=set)
    """Experts that have a slot and have not been taken from `arrivals`."""
    arrivals: SimpleQueue[ExpertLoad] = field(default_factory=SimpleQueue)


class ExpertCache:
    def __init__(
        self,
        plan: Plan,
        formats: Formats,
        device: _native.Device,
        cache_bytes: int,
        settings: Streaming,
    ) -> None:
        ops = plan.expert_layers
        shares = divide_slots(ops, formats, cache_bytes)
        self._pools = [SlotPool(alike, formats, *slots) for alike, *slots in shares]
        self._layers = {
            op: _Layer(op, pool, number)
            for pool in self._pools
            for number, op in enumerate(pool.layers)
        }
        tail = set(plan.ops[plan.tail_start :])
        for op, following in itertools.pairwise(ops):
            if isinstance(following.route, LearnedRoute) and following not in tail:
                self._layers[op].follower = self._layers[following]
        self._expected: deque[_Layer] = deque()
        """Later layers of this step that have experts queued, in running order."""
        self._row_weight = 1.0
        self._rows = self._hits = self._misses = self._read_ahead = self._errors = 0
        self._stall_seconds = 0.0
        extents = (extent for op in ops for tensor in op.tensors for extent in tensor.extents)
        self.files = Files(extents, settings.direct)
        self._reader = ExpertReader(self.files, device, settings.io_threads)

    def fetcher(self, op: Experts) -> Fetch:
        return partial(self._fetch, self._layers[op])

    def begin_step(self, sequences: int, rows: int) -> None:
        # A sequence counts as one token however many it brings, so a prompt cannot flush the cache.
        self._row_weight = sequences / rows
        self._rows += rows

    def expect(self, op: Experts, experts: Iterable[int]) -> None:
        """Reads these ahead of their layer, or holds on to them. Call it in running order."""
        layer = self._layers[op]
        for expert in experts:
            if (layer.number, expert) in layer.pool.cached:
                layer.pool.policy.protect((layer.number, expert))
            elif expert not in layer.loading:
                layer.queued.append(expert)
        self._expected.append(layer)
        self._start_expected()

    def counters(self) -> dict[str, float]:
        hits, misses, read = self._hits, self._misses, self._reader.bytes_read
        return {
            "expert_cache_hits": hits,
            "expert_cache_misses": misses,
            "expert_cache_hit_rate": hits / max(1, hits + misses),
            "expert_cache_bytes": sum(len(s.cached) * s.slot_bytes for s in self._pools),
            "expert_cache_capacity_bytes": sum(s.capacity * s.slot_bytes for s in self._pools),
            "expert_read_bytes": read,
            "expert_read_bytes_per_token": read / max(1, self._rows),
            "expert_reads_ahead": self._read_ahead,
            "expert_read_errors": self._errors,
            "expert_stall_seconds": self._stall_seconds,
        }

    def close(self) -> None:
        self._reader.close()
        # The counters outlive the slots.
        for pool in self._pools:
            pool.cached.clear()
            pool.free.clear()

    def _fetch(self, layer: _Layer, demand: list[int]) -> Iterator[Wave]:
        wanted = [expert for expert, rows in enumerate(demand) if rows]
        hits = self._queue_missing(layer, wanted)
        self._start_reads(layer)
        if layer.follower and len(wanted) >= NEARLY_ALL * len(demand):
            self.expect(layer.follower.op, range(len(layer.follower.op.experts)))
        if hits:
            yield hits
        while layer.loading:
            loads = self._take_arrivals(layer)
            wave = [(x.expert, None if x.error else x.slot) for x in loads if demand[x.expert]]
            if wave:
                yield wave
            for load in loads:
                self._retire(layer, load)
            self._start_reads(layer)
        # Last, or this step's use would lift newcomers above later layers that have yet to run.
        layer.pool.policy.record(layer.number, demand, self._row_weight)

    def _queue_missing(self, layer: _Layer, wanted: Sequence[int]) -> Wave:
        """Replaces whatever was expected of the layer with what it wants. Returns the hits."""
        layer.queued.clear()
        hits = []
        for expert in wanted:
            if (slot := layer.pool.cached.get((layer.number, expert))) is not None:
                hits.append((expert, slot))
            elif expert not in layer.loading:
                layer.queued.append(expert)
        self._hits += len(hits)
        self._misses += len(wanted) - len(hits)
        return hits

    def _start_reads(self, layer: _Layer) -> None:
        while layer.queued and layer.pool.free:
            self._start_read(layer)
        if not layer.queued:
            self._start_expected()

    def _start_expected(self) -> None:
        while self._expected:
            layer = self._expected[0]
            # One transit slot is left for the running layer, which can thus always move on.
            while layer.queued and layer.pool.lent < layer.pool.transit - 1:
                self._start_read(layer)
                self._read_ahead += 1
            if layer.queued:
                return
            self._expected.popleft()

    def _start_read(self, layer: _Layer) -> None:
        expert = layer.queued.popleft()
        layer.loading.add(expert)
        load = ExpertLoad(expert, layer.pool.free.pop(), layer.arrivals)
        self._reader.start(load, layer.op.experts[expert])

    def _take_arrivals(self, layer: _Layer) -> list[ExpertLoad]:
        """Waits for one. Takes no more than half the slots, so that reading goes on meanwhile."""
        began = time.perf_counter()
        loads = [layer.arrivals.get()]
        self._stall_seconds += time.perf_counter() - began
        while len(loads) < layer.pool.transit // 2 and not layer.arrivals.empty():
            loads.append(layer.arrivals.get())
        return loads

    def _retire(self, layer: _Layer, load: ExpertLoad) -> None:
        layer.loading.remove(load.expert)
        if load.error is None:
            layer.pool.offer((layer.number, load.expert), load.slot)
            return
        self._errors += 1
        layer.pool.free.append(load.slot)
        name = layer.op.experts[load.expert].down.name
        log.error("The expert of %s could not be read: %s", name, load.error)
