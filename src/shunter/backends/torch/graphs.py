"""The forward pass on a GPU: one copy of the batch, then one replay of a CUDA graph."""

from bisect import bisect_left

import torch

from shunter.backends.limits import Limits
from shunter.backends.step import blocks_for
from shunter.backends.torch.batch import Batch, Hidden, Rows
from shunter.backends.torch.fused import FusedPlan, Pass
from shunter.backends.torch.state import State

_FIELDS = len(Rows._fields)

_BUCKETS = (4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
"""Rows. A larger step keeps the GPU busy for longer than it takes to launch without a graph."""


class GraphedForward:
    """A graph serves any step that fits its rows: decoding, drafts, prompts, or a mixture.

    The graphs all read one buffer: the fields of `Rows`, each padded with zeros, then the tables.
    """

    def __init__(self, plan: FusedPlan, state: State, limits: Limits, device: torch.device) -> None:
        self.logits = plan.logits
        self._plan = plan
        self._state = state
        rows = max(_aligned(limits.rows), _BUCKETS[-1])
        # Sequences that keep no state are not counted, but have at most a block for each row.
        size = _FIELDS * rows + max(2 * limits.sequences * blocks_for(limits.context), rows)
        self._staging = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._host = self._staging.numpy()
        self._buffer = self._staging.to(device, copy=True)
        self._rows = limits.rows
        self._buckets: tuple[int, ...] = ()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Hidden]] = {}

    def record(self) -> None:
        """Must come before any step, while the buffer holds nothing but padding."""
        self._buckets = _BUCKETS[: bisect_left(_BUCKETS, self._rows) + 1]
        self._plan.run(self._pass(self._buckets[0]))  # Compiling is not allowed while recording.
        pool = torch.cuda.graph_pool_handle()
        for rows in reversed(self._buckets):  # Smaller graphs reuse the memory of larger ones.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[rows] = graph, self._plan.run(self._pass(rows))

    def __call__(self, batch: Batch) -> Hidden:
        bucket = bisect_left(self._buckets, batch.size)
        if batch.given or bucket == len(self._buckets):
            rows = _aligned(batch.size)
            self._send(batch, rows)
            return self._plan.run(self._pass(rows, batch))
        self._send(batch, self._buckets[bucket])
        graph, hidden = self._graphs[self._buckets[bucket]]
        graph.replay()
        return hidden

    def _send(self, batch: Batch, rows: int) -> None:
        """The last step has been waited for, so its copy no longer needs the staging buffer."""
        fields = self._host[: _FIELDS * rows].reshape(_FIELDS, rows)
        fields[:, : batch.size] = batch.fields
        fields[:, batch.size :] = 0
        end = fields.size + len(batch.block_tables)
        self._host[fields.size : end] = batch.block_tables
        self._buffer[:end].copy_(self._staging[:end], non_blocking=True)

    def _pass(self, rows: int, batch: Batch | None = None) -> Pass:
        fields, tables = self._buffer[: _FIELDS * rows], self._buffer[_FIELDS * rows :]
        given = batch.given if batch else ()
        return Pass(Rows(*fields.view(_FIELDS, rows)), tables, given, self._state)


def _aligned(rows: int) -> int:
    """Triton compiles a kernel afresh for a pointer that is not aligned to 16 bytes."""
    return rows + -rows % 4
