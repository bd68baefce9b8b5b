"""The engine's statistics, in the shapes that vllm-i64's clients read."""

from typing import NotRequired, cast

from typing_extensions import TypedDict

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.reports import EngineStats


class SchedulerReport(TypedDict):
    pending: int
    running: int
    finished: int
    preempted: int
    free_kv_blocks: int
    total_steps: int


class CacheReport(TypedDict):
    num_blocks: int
    used_blocks: int
    free_blocks: int
    block_size: int
    active_seqs: int
    pool_usage: float
    usage_pct: float
    prefix_cached_blocks: int
    prefix_unique_hashes: int
    lru_evictions_total: int


class PerfReport(TypedDict):
    """Sampling is part of the back end's step, so `forward_ms` holds it and `sample_ms` is 0."""

    total_ms: float
    forward_ms: float
    schedule_ms: float
    sample_ms: float
    overhead_ms: float
    forward_pct: float
    avg_step_ms: float
    tok_per_s: float


class _EngineCounts(SchedulerReport, CacheReport):
    total_tokens_generated: int
    active_requests: int
    peak_batch_size: int
    drafted_tokens: int
    accepted_draft_tokens: int
    backend: dict[str, float]


class EngineReport(_EngineCounts):
    perf: NotRequired[PerfReport]


class GpuReport(TypedDict):
    free_mb: int
    total_mb: int
    used_mb: int
    utilization_pct: float


def scheduler(stats: EngineStats) -> SchedulerReport:
    return SchedulerReport(
        pending=stats.waiting,
        running=stats.running,
        finished=stats.finished,
        preempted=stats.preempted,
        free_kv_blocks=stats.blocks - stats.used_blocks,
        total_steps=stats.steps,
    )


def cache(stats: EngineStats) -> CacheReport:
    usage = stats.kv_usage
    return CacheReport(
        num_blocks=stats.blocks,
        used_blocks=stats.used_blocks,
        free_blocks=stats.blocks - stats.used_blocks,
        block_size=BLOCK_SIZE,
        active_seqs=stats.running,
        pool_usage=round(usage, 4),
        usage_pct=round(100 * usage, 1),
        prefix_cached_blocks=stats.cached_blocks,
        prefix_unique_hashes=stats.cached_blocks,
        lru_evictions_total=stats.evicted_blocks,
    )


def engine(stats: EngineStats) -> EngineReport:
    counts: _EngineCounts = {
        **scheduler(stats),
        **cache(stats),
        "total_tokens_generated": stats.generated_tokens,
        "active_requests": stats.waiting + stats.running,
        "peak_batch_size": stats.peak_running,
        "drafted_tokens": stats.drafted_tokens,
        "accepted_draft_tokens": stats.accepted_draft_tokens,
        "backend": dict(stats.backend),
    }
    if stats.steps and stats.busy_seconds:
        return {**counts, "perf": _perf(stats)}
    return cast(EngineReport, counts)


def gpu(stats: EngineStats) -> GpuReport | None:
    """None unless the back end reports a device's memory."""
    if "gpu_total_bytes" not in stats.backend:
        return None
    free, total = (int(stats.backend[f"gpu_{name}_bytes"]) >> 20 for name in ("free", "total"))
    used = total - free
    share = round(100 * used / total, 1)
    return GpuReport(free_mb=free, total_mb=total, used_mb=used, utilization_pct=share)


def _perf(stats: EngineStats) -> PerfReport:
    busy, forward, schedule = stats.busy_seconds, stats.forward_seconds, stats.schedule_seconds
    return PerfReport(
        total_ms=round(1000 * busy, 2),
        forward_ms=round(1000 * forward, 2),
        schedule_ms=round(1000 * schedule, 2),
        sample_ms=0.0,
        overhead_ms=round(1000 * max(0.0, busy - forward - schedule), 2),
        forward_pct=round(100 * forward / busy, 1),
        avg_step_ms=round(1000 * busy / stats.steps, 2),
        tok_per_s=round(stats.generated_tokens / busy, 1),
    )
