"""How the server is doing. Nothing here waits for the engine, or is refused under load."""

import time
from typing import Literal, NotRequired

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from shunter.http.calls import KEYED, CurrentCall
from shunter.http.errors import ApiError
from shunter.http.responses import JsonResponse
from shunter.server.metrics import engine as reports
from shunter.server.metrics.engine import CacheReport, EngineReport, GpuReport
from shunter.server.metrics.experts import ExpertReport
from shunter.server.metrics.requests import ContextTotals, Latency, UsageTotals
from shunter.server.service import AnyModel, Service

health_router = APIRouter()
"""These need no key."""
router = APIRouter(dependencies=[KEYED])

_DEGRADED_PERCENT = 95
_FAILED = "The engine has failed."


class ResponseCache(TypedDict):
    """vllm-i64 caches whole responses. Shunter does not, so this is always empty."""

    cached_entries: int
    max_size: int


class Totals(TypedDict):
    uptime_seconds: int
    requests_served: int
    engine: EngineReport
    cache: ResponseCache
    usage: UsageTotals


class Checks(TypedDict):
    model_loaded: bool
    kv_cache_usage_pct: float
    gpu: GpuReport | Literal["not_available"]


class Health(Totals, Checks):
    status: Literal["ok", "degraded", "failed"]
    version: str
    model: str
    queue: dict[str, int]
    checks: Checks
    latency: Latency
    kv_cache: CacheReport


class Readiness(TypedDict):
    ready: bool


class MetricsReport(Totals):
    latency: dict[str, Latency]
    context: ContextTotals


class AdapterReport(TypedDict):
    loaded_adapters: int
    adapters: list[str]


class Monitor(TypedDict):
    timestamp: float
    uptime_s: int
    requests_served: int
    active_requests: int
    peak_batch_size: int
    scheduler: reports.SchedulerReport
    engine: EngineReport
    context: ContextTotals
    kv_cache: CacheReport
    perf: NotRequired[reports.PerfReport]
    gpu: NotRequired[GpuReport]
    lora: NotRequired[AdapterReport]


class NoExperts(TypedDict):
    error: str


@health_router.get(
    "/health", response_model=Health, responses={503: {"model": Health, "description": _FAILED}}
)
async def health(service: AnyModel) -> Response:
    """200 for as long as the engine runs. It is `degraded` when memory is nearly full."""
    stats, failed = service.engine.stats(), service.engine.failure is not None
    pool, gpu = reports.cache(stats), reports.gpu(stats)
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
        "latency": service.requests.latency(),
        "kv_cache": pool,
        **checks,
        **_totals(service, reports.engine(stats)),
    }
    return JsonResponse(report, 503 if failed else 200)


@health_router.get(
    "/ready",
    response_model=Readiness,
    responses={503: {"model": Readiness, "description": _FAILED}},
)
async def ready(service: AnyModel) -> Response:
    """Whether the engine runs. The port opens only once the model has loaded."""
    running = service.engine.failure is None
    return JsonResponse(Readiness(ready=running), 200 if running else 503)


@router.get("/v1/metrics")
async def metrics(service: AnyModel) -> MetricsReport:
    """Latency by route, and totals since the start."""
    return {
        "latency": service.requests.latencies(),
        "context": service.requests.context(),
        **_totals(service, reports.engine(service.engine.stats())),
    }


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus(service: AnyModel) -> Response:
    """Prometheus metrics, under vLLM's names."""
    return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")


@router.get("/v1/monitor")
async def monitor(service: AnyModel) -> Monitor:
    """A snapshot for dashboards."""
    stats = service.engine.stats()
    engine = reports.engine(stats)
    report = Monitor(
        timestamp=time.time(),
        uptime_s=service.uptime,
        requests_served=service.requests.usage["requests"],
        active_requests=engine["active_requests"],
        peak_batch_size=stats.peak_running,
        scheduler=reports.scheduler(stats),
        engine=engine,
        context=service.requests.context(),
        kv_cache=reports.cache(stats),
    )
    if "perf" in engine:
        report["perf"] = engine["perf"]
    if gpu := reports.gpu(stats):
        report["gpu"] = gpu
    if service.adapters.enabled:
        names = list(service.adapters.entries)
        report["lora"] = AdapterReport(loaded_adapters=len(names), adapters=names)
    return report


@router.get("/v1/cache/stats")
async def cache_stats(service: AnyModel) -> CacheReport:
    """The KV pool and the prefix cache in it."""
    return reports.cache(service.engine.stats())


@router.get(
    "/v1/experts",
    response_model=ExpertReport,
    responses={400: {"model": NoExperts, "description": "The model has no experts."}},
)
async def experts(service: AnyModel, call: CurrentCall, id: str | None = None) -> object:
    """The experts that the generated tokens took, of the caller's own reply that `?id=` names.

    Without an id it counts nothing or, with `--public-routes`, every running reply.
    """
    log = service.experts
    if not log.layers:
        return JsonResponse(NoExperts(error="This model has no experts."), 400)
    if id is None:
        return log.report(log.live() if call.guards.settings.public_routes else [])
    if usage := log.find(id, call.caller.api_key):
        return log.report([usage])
    message = "No reply that is running or recent has this id and was made with this API key."
    raise ApiError(404, message, kind="not_found_error", param="id", code="reply_not_found")


def _totals(service: Service, engine: EngineReport) -> Totals:
    return Totals(
        uptime_seconds=service.uptime,
        requests_served=service.requests.usage["requests"],
        engine=engine,
        cache=ResponseCache(cached_entries=0, max_size=0),
        usage=service.requests.usage,
    )
