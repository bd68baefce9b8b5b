"""One Prometheus page for all of the models. Each engine labels its series with its model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from shunter.supervisor.supervisor import Supervisor


def own_families(supervisor: Supervisor) -> Iterator[Metric]:
    labels = ["model_name"]
    held = GaugeMetricFamily("shunter:model_memory_bytes", "Allowed to its process.", labels=labels)
    waiting = GaugeMetricFamily("shunter:model_requests_waiting", "For a load.", labels=labels)
    loads = CounterMetricFamily("shunter:model_loads", "Times it was loaded.", labels=labels)
    for model in supervisor.models:
        held.add_metric([model.name], model.child.nbytes if model.child else 0)
        waiting.add_metric([model.name], len(model.waiting))
        loads.add_metric([model.name], model.loads)
    budget = supervisor.options.budget
    yield GaugeMetricFamily("shunter:memory_budget_bytes", "For all models together.", budget)
    yield from (held, waiting, loads)


def merge(families: Iterable[Metric], pages: Iterable[bytes]) -> bytes:
    """The format wants all of a family's samples together."""
    merged = {family.name: family for family in families}
    for page in pages:
        for family in text_string_to_metric_families(page.decode()):
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return generate_latest(_Collected(merged.values()))


@dataclass(frozen=True, slots=True)
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
