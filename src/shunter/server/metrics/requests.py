"""Totals and latencies of the requests served, as the JSON status routes report them."""

from collections import Counter, defaultdict, deque
from dataclasses import asdict
from typing import NotRequired

from typing_extensions import TypedDict

from shunter.chat import ContextMetrics
from shunter.generation import Usage

_LATENCY_WINDOW = 1000


class Latency(TypedDict):
    """Over the last 1,000 requests."""

    p50_ms: float
    p95_ms: float
    p99_ms: float
    count: int
    avg_ms: NotRequired[float]


class UsageTotals(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    requests: int


class ContextTotals(TypedDict):
    requests: int
    compressed_requests: int
    original_tokens: int
    prompt_tokens: int
    summary_tokens: int
    tokens_saved: int
    summarized_messages: int
    dropped_messages: int
    cut_messages: int
    compression_ratio: float
    last: ContextMetrics | None


class RequestStats:
    def __init__(self) -> None:
        self.usage = UsageTotals(prompt_tokens=0, completion_tokens=0, requests=0)
        self._milliseconds: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_LATENCY_WINDOW)
        )
        self._context: Counter[str] = Counter()
        self._last_context: ContextMetrics | None = None

    def record_context(self, metrics: ContextMetrics) -> None:
        counts = {name: n for name, n in asdict(metrics).items() if isinstance(n, int)}
        self._context.update(counts, requests=1)
        self._last_context = metrics

    def record(self, route: str, usage: Usage, milliseconds: float) -> None:
        self.usage["prompt_tokens"] += usage.prompt_tokens
        self.usage["completion_tokens"] += usage.completion_tokens
        self.usage["requests"] += 1
        self._milliseconds["overall"].append(milliseconds)
        self._milliseconds[route].append(milliseconds)

    def latency(self, route: str = "overall") -> Latency:
        times = sorted(self._milliseconds[route])
        if not times:
            return Latency(p50_ms=0.0, p95_ms=0.0, p99_ms=0.0, count=0)
        p50, p95, p99 = (round(times[len(times) * percent // 100], 2) for percent in (50, 95, 99))
        mean = round(sum(times) / len(times), 2)
        return Latency(p50_ms=p50, p95_ms=p95, p99_ms=p99, count=len(times), avg_ms=mean)

    def latencies(self) -> dict[str, Latency]:
        return {route: self.latency(route) for route in ("overall", *self._milliseconds)}

    def context(self) -> ContextTotals:
        total = self._context
        ratio = (
            total["prompt_tokens"] / total["original_tokens"] if total["original_tokens"] else 1.0
        )
        return ContextTotals(
            requests=total["requests"],
            compressed_requests=total["compressed"],
            original_tokens=total["original_tokens"],
            prompt_tokens=total["prompt_tokens"],
            summary_tokens=total["summary_tokens"],
            tokens_saved=total["tokens_saved"],
            summarized_messages=total["summarized_messages"],
            dropped_messages=total["dropped_messages"],
            cut_messages=total["cut_messages"],
            compression_ratio=round(ratio, 4),
            last=self._last_context,
        )
