"""The router's own Prometheus series. No label holds anything from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_READING_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.05, 0.25, 1, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._by_backend: list[Counter | Gauge] = []

        self.decisions = self._counter("decisions", "Requests sent.", "reason", "prompt", "index")
        self.failovers = self._counter("failovers", "Requests that it failed.", "outcome")
        self.predicted = self._counter(
            "predicted_cached_tokens", "Expected to be cached, of requests that reported usage."
        )
        self.actual = self._counter("actual_cached_tokens", "Cached, of the same requests.")
        self.resyncs = self._counter("event_resyncs", "Catching up with KV events.", "cause")
        self.malformed_events = self._counter("malformed_events", "Unreadable KV-event messages.")

        self.healthy = self._gauge("backend_healthy", "1 while it takes requests.")
        self.load = self._gauge("backend_requests", "Requests on it, ours and others'.")
        self.blocks = self._gauge("indexed_blocks", "Blocks that it is believed to hold.")
        self.mismatch = self._gauge("tokenizer_mismatch", "1 if its token ids are not ours.")
        self.fingerprint_mismatch = self._gauge(
            "fingerprint_mismatch", "1 if it may answer otherwise than its model's other back ends."
        )

        self.reading_seconds = Histogram(
            "shunter_router_reading_seconds",
            "Parsing, rendering, tokenising and hashing a request.",
            buckets=_READING_BUCKETS,
            registry=self.registry,
        )

    def forget(self, url: str) -> None:
        """Addresses come and go in a cluster, and their series must not pile up."""
        for family in self._by_backend:
            family.remove_by_labels({"backend": url})

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        counter = Counter(
            f"shunter_router_{name}", text, ["backend", *labels], registry=self.registry
        )
        self._by_backend.append(counter)
        return counter

    def _gauge(self, name: str, text: str) -> Gauge:
        gauge = Gauge(f"shunter_router_{name}", text, ["backend"], registry=self.registry)
        self._by_backend.append(gauge)
        return gauge
