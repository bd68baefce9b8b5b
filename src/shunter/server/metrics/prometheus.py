"""Prometheus metrics under vLLM's names, which routers and dashboards already read."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shunter.backends.step import BLOCK_SIZE
from shunter.engine import Engine
from shunter.generation import Generation

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)
_TOKENS = tuple(4**power for power in range(10))
_BACKEND_TOTALS = (
    "expert_cache_hits",
    "expert_cache_misses",
    "expert_read_bytes",
    "expert_wasted_read_bytes",
    "expert_reads_ahead",
    "expert_read_errors",
    "expert_stall_seconds",
)
"""What a back end counts that only grows. Each is a counter, `NAME_total`, not a gauge."""


class Metrics(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._finished = Counter(
            "vllm:request_success",
            "Choices that have finished, or requests that generate nothing.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        for reason in ("stop", "length"):
            self._finished.labels(**self._labels, finished_reason=reason)
        make = self._histogram
        self.token_gap = make("inter_token_latency_seconds", "Time between steps of a choice.")
        self._first_token = make("time_to_first_token_seconds", "Time to the first token.")
        self._whole = make("e2e_request_latency_seconds", "Time to the last token.")
        self._per_token = make("request_time_per_output_token_seconds", "Mean time per token.")
        self._queue = make("request_queue_time_seconds", "Time spent waiting for the batch.")
        self._prefill = make("request_prefill_time_seconds", "Time spent reading the prompt.")
        self._decode = make("request_decode_time_seconds", "Time from first to last token.")
        self._prompt = make("request_prompt_tokens", "Prompt tokens per request.", _TOKENS)
        self._output = make("request_generation_tokens", "Output tokens per request.", _TOKENS)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record(self, generation: Generation) -> None:
        now, submitted, first = (
            time.monotonic(),
            generation.submitted_at,
            generation.first_update_at,
        )
        started = min(choice.latest.started for choice in generation.choices)
        for choice in generation.choices:
            if choice.finish:
                self._finished.labels(**self._labels, finished_reason=choice.finish.value).inc()
        if not (generation.finished and started and first):
            return
        usage = generation.usage()
        self._prompt.observe(usage.prompt_tokens)
        self._output.observe(usage.completion_tokens)
        self._queue.observe(started - submitted)
        self._prefill.observe(first - started)
        self._first_token.observe(first - submitted)
        self._decode.observe(now - first)
        self._whole.observe(now - submitted)
        if (gaps := max(len(choice.tokens) for choice in generation.choices) - 1) > 0:
            self._per_token.observe((now - first) / gaps)

    def record_reading(self, tokens: int, seconds: float) -> None:
        """A request that generates nothing, such as one for embeddings."""
        self._finished.labels(**self._labels, finished_reason="stop").inc()
        self._prompt.observe(tokens)
        self._whole.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts. Older routers read the `gpu_` names, whatever the device."""
        stats = self._engine.stats()
        used = stats.kv_usage
        hits, queries = stats.cached_prompt_tokens, stats.prompt_tokens
        gauges = [
            ("num_requests_running", "Sequences in the batch.", stats.running),
            ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "Share of KV blocks in use.", used),
            ("gpu_cache_usage_perc", "Share of KV blocks in use.", used),
            ("gpu_prefix_cache_hit_rate", "Share of prompt tokens cached.", hits / max(1, queries)),
        ]
        counters = [
            ("prefix_cache_hits", "Prompt tokens found in the cache.", hits),
            ("prefix_cache_queries", "Prompt tokens looked up.", queries),
            ("gpu_prefix_cache_hits", "Prompt tokens found in the cache.", hits),
            ("gpu_prefix_cache_queries", "Prompt tokens looked up.", queries),
            ("prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("generation_tokens", "Generated tokens.", stats.generated_tokens),
            ("num_preemptions", "Sequences put back in the queue.", stats.preempted),
            ("spec_decode_num_draft_tokens", "Tokens guessed.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses kept.", stats.accepted_draft_tokens),
        ]
        for name, meaning, value in gauges:
            yield self._sample(GaugeMetricFamily, f"vllm:{name}", meaning, value)
        for name, meaning, value in counters:
            yield self._sample(CounterMetricFamily, f"vllm:{name}", meaning, value)
        for name, value in stats.backend.items():
            kind = CounterMetricFamily if name in _BACKEND_TOTALS else GaugeMetricFamily
            yield self._sample(kind, f"shunter:{name}", "From the back end.", value)
        for name, value in stats.disk.items():
            kind = GaugeMetricFamily if name == "pending_entries" else CounterMetricFamily
            yield self._sample(kind, f"shunter:disk_cache_{name}", "Of --cache-dir.", value)
        pool = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(stats.blocks)}
        yield self._sample(GaugeMetricFamily, "vllm:cache_config_info", "The KV pool.", 1, **pool)

    def _sample(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        meaning: str,
        value: float,
        **labels: str,
    ) -> Metric:
        labels = self._labels | labels
        family = kind(name, meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(
            f"vllm:{name}", meaning, list(self._labels), buckets=buckets, registry=self._registry
        ).labels(**self._labels)
