"""The router's own Prometheus series. No label holds anything from a request."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_GAUGES = {
    "backend_healthy": "1 while it takes requests.",
    "backend_requests": "Requests on it, ours and others'.",
    "indexed_blocks": "Blocks that it is believed to hold.",
    "tokenizer_mismatch": "1 if its token ids are not ours.",
    "fingerprint_mismatch": "1 if it may answer otherwise than its model's other back ends.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._counters: list[Counter] = []
        self.decisions = self._counter("decisions", "Requests sent.", "reason", "prompt", "index")
        self.failovers = self._counter("failovers", "Requests that it failed.", "outcome")
        self.predicted = self._counter(
            "predicted_cached_tokens", "Expected to be cached, of requests that reported usage."
        )
        self.actual = self._counter("actual_cached_tokens", "Cached, of the same requests.")
        self.resyncs = self._counter("event_resyncs", "Catching up with KV events.", "cause")
        self.malformed_events = self._counter("malformed_events", "Unreadable KV-event messages.")
        self.hashing_seconds = Histogram(
            "shunter_router_reading_seconds",
            "Parsing, rendering, tokenising and hashing a request.",
            buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.05, 0.25, 1, 10),
            registry=self.registry,
        )
        self._gauges = {
            name: Gauge(f"shunter_router_{name}", text, ["backend"], registry=self.registry)
            for name, text in _GAUGES.items()
        }

    def observe(self, statuses: Iterable[Mapping[str, Any]]) -> None:
        """Sets the gauges from the entries of `/engines`."""
        for status in statuses:
            values = {**status, "tokenizer_mismatch": status["tokenizer"] == "mismatch"}
            for name, gauge in self._gauges.items():
                gauge.labels(status["url"]).set(values[name.removeprefix("backend_")])

    def forget(self, url: str) -> None:
        """Addresses come and go in a cluster, and their series must not pile up."""
        for family in (*self._counters, *self._gauges.values()):
            family.remove_by_labels({"backend": url})

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        names = ["backend", *labels]
        self._counters.append(
            Counter(f"shunter_router_{name}", text, names, registry=self.registry)
        )
        return self._counters[-1]
