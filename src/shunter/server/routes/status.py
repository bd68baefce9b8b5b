"""How the server is doing. Nothing here waits for the engine, or is refused under load."""

import time
from typing import Literal, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from shunter.server import figures
from shunter.server.errors import ApiError
from shunter.server.expert_usage import ExpertReport
from shunter.server.figures import EngineFigures, GpuFigures, PoolFigures
from shunter.server.ledger import ContextTotals, Latency, UsageTotals
from shunter.server.replies import json_reply
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service

router = Router[Service]()

_DEGRADED_PERCENT = 95


class ResponseCache(TypedDict):
    """vllm-i64 caches whole responses. Shunter does not, so this is always empty."""

    cached_entries: int
    max_size: int


class Totals(TypedDict):
    uptime_seconds: int
    requests_served: int
    engine: EngineFigures
    cache: ResponseCache
    usage: UsageTotals


class Checks(TypedDict):
    model_loaded: bool
    kv_cache_usage_pct: float
    gpu: GpuFigures | Literal["not_available"]


class Health(Totals, Checks):
    status: Literal["ok", "degraded", "failed"]
    version: str
    model: str
    queue: dict[str, int]
    checks: Checks
    latency: Latency
    kv_cache: PoolFigures


class Readiness(TypedDict):
    ready: bool


class MetricsReport(Totals):
    latency: dict[str, Latency]
    context: ContextTotals


class Monitor(TypedDict):
    timestamp: float
    uptime_s: int
    requests_served: int
    active_requests: int
    peak_batch_size: int
    scheduler: figures.SchedulerFigures
    engine: EngineFigures
    context: ContextTotals
    kv_cache: PoolFigures
    perf: NotRequired[figures.PerfFigures]
    gpu: NotRequired[GpuFigures]


class NoExperts(TypedDict):
    error: str


@router.get("/health", reply=Health, failures={503: Health}, public=True)
async def health(service: Service, call: Call) -> Reply:
    """200 for as long as the engine runs. It is `degraded` when memory is nearly full."""
    stats, failed = service.engine.stats(), service.engine.failure is not None
    pool, gpu = figures.pool(stats), figures.gpu(stats)
    fullest = max(pool["usage_pct"], gpu["utilization_pct"] if gpu else 0)
    checks = Checks(
        model_loaded=not failed, kv_cache_usage_pct=pool["usage_pct"], gpu=gpu or "not_available"
    )
    report: Health = {
        "status": "failed" if failed else "degraded" if fullest > _DEGRADED_PERCENT else "ok",
        "version": service.version,
        "model": service.name,
        "queue": {
            "pending": stats.waiting,
            "running": stats.running,
            "active_requests": stats.waiting + stats.running,
        },
        "checks": checks,
        "latency": service.ledger.latency(),
        "kv_cache": pool,
        **checks,
        **_totals(service, figures.engine(stats)),
    }
    return json_reply(report, 503 if failed else 200)


@router.get("/ready", reply=Readiness, failures={503: Readiness}, public=True)
async def ready(service: Service, call: Call) -> Reply:
    """Whether the engine runs. The port opens only once the model has loaded."""
    running = service.engine.failure is None
    return json_reply(Readiness(ready=running), 200 if running else 503)


@router.get("/v1/metrics", reply=MetricsReport)
async def metrics(service: Service, call: Call) -> MetricsReport:
    """Latency by route, and totals since the start."""
    return {
        "latency": service.ledger.latencies(),
        "context": service.ledger.context(),
        **_totals(service, figures.engine(service.engine.stats())),
    }


@router.get("/metrics", reply="text/plain")
async def prometheus(service: Service, call: Call) -> Reply:
    """Prometheus metrics, under vLLM's names."""
    return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")


@router.get("/v1/monitor", reply=Monitor)
async def monitor(service: Service, call: Call) -> Monitor:
    """A snapshot for dashboards."""
    stats = service.engine.stats()
    engine = figures.engine(stats)
    report = Monitor(
        timestamp=time.time(),
        uptime_s=service.uptime,
        requests_served=service.ledger.usage["requests"],
        active_requests=engine["active_requests"],
        peak_batch_size=stats.peak_running,
        scheduler=figures.scheduler(stats),
        engine=engine,
        context=service.ledger.context(),
        kv_cache=figures.pool(stats),
    )
    if "perf" in engine:
        report["perf"] = engine["perf"]
    if gpu := figures.gpu(stats):
        report["gpu"] = gpu
    return report


@router.get("/v1/cache/stats", reply=PoolFigures)
async def cache_stats(service: Service, call: Call) -> PoolFigures:
    """The KV pool and the prefix cache in it."""
    return figures.pool(service.engine.stats())


@router.get("/v1/experts", reply=ExpertReport, failures={400: NoExperts})
async def experts(service: Service, call: Call) -> Reply:
    """The experts that the generated tokens took, of the caller's own reply that `?id=` names.

    Without an id it counts nothing or, with `--public-routes`, every running reply.
    """
    log = service.experts
    if not log.layers:
        return json_reply(NoExperts(error="This model has no experts."), 400)
    reply_id = call.connection.query_params.get("id")
    if reply_id is None:
        return log.report(log.live() if call.gate.settings.public_routes else [])
    if usage := log.find(reply_id, call.caller.api_key):
        return log.report([usage])
    message = "No reply that is running or recent has this id and was made with this API key."
    raise ApiError(404, message, kind="not_found_error", param="id", code="reply_not_found")


def _totals(service: Service, engine: EngineFigures) -> Totals:
    return Totals(
        uptime_seconds=service.uptime,
        requests_served=service.ledger.usage["requests"],
        engine=engine,
        cache=ResponseCache(cached_entries=0, max_size=0),
        usage=service.ledger.usage,
    )
