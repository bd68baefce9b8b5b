"""Engines and a router as one Ray Serve application.

Ray places, restarts and scales the replicas. Each holds an ordinary `shunter serve`, which the
router reaches directly, so routing, KV events and failover are just as they are without Ray.
"""

import asyncio
import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp
from yarl import URL

from shunter import environment
from shunter.errors import EngineError, ShunterError
from shunter.http.settings import ServerSettings
from shunter.router.app import create_router_app
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.launch.process import EngineProcess
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.settings import DynamicConfig, RouterSettings, Routing, Target

_LISTING_SECONDS = 5
_DRAIN_SECONDS = 35
_ROUTER_REQUESTS = 10_000


@dataclass(frozen=True, slots=True)
class Deployment:
    name: str
    arguments: Sequence[str]
    """Of `shunter serve`, the model first."""
    replicas: int
    max_replicas: int
    target_requests: float
    """On each replica, which autoscaling aims for."""
    cpus: float
    gpus: float


class EngineReplica:
    async def __init__(self, arguments: Sequence[str], key: str) -> None:  # type: ignore[misc]
        host = ray.util.get_node_ip_address()
        self._process = await EngineProcess.start(host, environment.for_child(), piped=False)
        anywhere = f"tcp://{URL(self._process.url).host_subcomponent}:*"
        events = {"enable_kv_cache_events": True, "endpoint": anywhere, "replay_endpoint": anywhere}
        own = ["--host", host, "--api-key", key, "--kv-events-config", json.dumps(events)]
        self._process.serve([*arguments, *own])
        self._http = aiohttp.ClientSession()
        settings = RouterSettings(backend_api_key=key)
        self._probe = Probe(self._http, Target(self._process.url), settings)
        while True:
            try:
                return await self.check_health()
            except (aiohttp.ClientError, TimeoutError, UnhealthyError):
                await asyncio.sleep(0.2)

    async def url(self) -> str:
        return self._process.url

    async def check_health(self) -> None:
        if not self._process.alive:
            raise EngineError(f"{await self._process.ending()}; see the replica's log")
        await self._probe.require_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        requests, _ = await self._probe.gauges()
        return {"requests": requests}

    async def __del__(self) -> None:
        await self._http.close()
        await self._process.stop(_DRAIN_SECONDS)


class ByRequests:
    """Ray's own policy counts the calls made through it, and requests go around it."""

    def __init__(self, target: float) -> None:
        self._target = target

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        by_replica = (context.aggregated_metrics or {}).get("requests")
        if not by_replica:
            return context.target_num_replicas, {}
        return max(1, math.ceil(sum(by_replica.values()) / self._target)), {}


class RouterReplica:
    def __init__(
        self,
        engines: DeploymentHandle[Any],
        settings: RouterSettings,
        routing: Routing,
        server: ServerSettings,
    ) -> None:
        self._engines = engines
        self._routing = routing
        self._app = create_router_app(BackendRegistry(settings, self._list_replicas), server)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def _list_replicas(self) -> DynamicConfig:
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                answers = await self._engines.broadcast("url").results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException) as error:
            raise ShunterError(f"Ray did not list the replicas: {error!r}") from None
        return DynamicConfig(
            [Target(url) for url in answers if isinstance(url, str)], {}, self._routing
        )


def deploy(
    address: str,
    deployment: Deployment,
    settings: RouterSettings,
    routing: Routing,
    server: ServerSettings,
) -> None:
    """Returns once the application runs. It outlives this process."""
    try:
        ray.init(address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise ShunterError(f"No Ray cluster answers at {address}: {error}") from None
    # Engines listen on their nodes' addresses, so they get a key that only the router knows.
    key = secrets.token_urlsafe()
    engines = serve.deployment(
        name="engine",
        ray_actor_options={"num_cpus": deployment.cpus, "num_gpus": deployment.gpus},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        **_scale(deployment),
    )(EngineReplica)
    router = serve.deployment(
        name="router", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=_ROUTER_REQUESTS
    )(serve.ingress()(RouterReplica))
    application = router.bind(
        engines.bind(deployment.arguments, key),
        replace(settings, backend_api_key=key),
        routing,
        server,
    )
    try:
        serve.start(
            proxy_location="HeadOnly", http_options={"host": server.host, "port": server.port}
        )
        # Ray would log every listing of the replicas.
        serve.run(application, name=deployment.name, logging_config={"enable_access_log": False})
    except (RuntimeError, RayError, RayServeException) as error:
        raise ShunterError(f"Ray could not deploy: {str(error).strip().splitlines()[-1]}") from None


def _scale(deployment: Deployment) -> dict[str, Any]:
    if deployment.max_replicas == deployment.replicas:
        return {"num_replicas": deployment.replicas}
    policy = AutoscalingPolicy(
        policy_function=f"{__name__}:{ByRequests.__name__}",
        policy_kwargs={"target": deployment.target_requests},
    )
    config = AutoscalingConfig(
        min_replicas=deployment.replicas, max_replicas=deployment.max_replicas, policy=policy
    )
    return {"autoscaling_config": config}
