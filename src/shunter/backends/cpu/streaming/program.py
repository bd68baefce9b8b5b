"""A native program with an expert cache."""

import time
from collections.abc import Mapping, Sequence

from shunter.backends.cpu import _native
from shunter.backends.cpu.budget import Budget
from shunter.backends.cpu.lowering import Lowering
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.cpu.streaming.cache import ExpertCache
from shunter.backends.cpu.streaming.upkeep import Upkeep
from shunter.backends.limits import Limits
from shunter.backends.step import CANCELLED, Segment, StepResult


class StreamingProgram(CpuProgram):
    streams_experts = True

    def __init__(
        self,
        device: _native.Device,
        lowered: Lowering,
        limits: Limits,
        budget: Budget,
        cache: ExpertCache,
    ) -> None:
        super().__init__(device, lowered, limits, budget.blocks)
        self.rows = limits.rows
        self._cache = cache
        self._rows_run = 0
        self._upkeep = Upkeep(cache, device, budget.reserve)

    def run(self, segments: Sequence[Segment]) -> StepResult:
        """Raises `EngineError` once a file has changed. A step of no segments only checks that."""
        self._upkeep.start()
        if segments:
            self._upkeep.idle_since = None
        result = super().run(segments)
        if segments:
            if result.outcomes[0].error == CANCELLED:
                self._cache.native.abandon()
            self._upkeep.idle_since = time.monotonic()
            self._rows_run += sum(segment.count for segment in segments)
            self._cache.log_failures()
        # After the reads and before any result leaves. The cache may hold either file's experts.
        self._cache.files.check()
        return result

    def counters(self) -> Mapping[str, float]:
        counts = self._cache.native.counters()
        hits, misses = counts["expert_cache_hits"], counts["expert_cache_misses"]
        return counts | {
            "expert_cache_hit_rate": hits / max(1, hits + misses),
            "expert_read_bytes_per_token": counts["expert_read_bytes"] / max(1, self._rows_run),
        }

    def close(self) -> None:
        self._upkeep.close()
        self._cache.close()
        super().close()
