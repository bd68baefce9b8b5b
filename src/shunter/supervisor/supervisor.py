"""Keeps the models' processes in step with the requests for them.

Whatever happens ends in `_reconcile`, which works out afresh what should now start and stop. No
decision outlasts its reason: a model that was making way carries on if the other's callers leave.
"""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import astuple, dataclass
from typing import Annotated, Any

import aiohttp
import orjson
from fastapi import Depends
from starlette.requests import HTTPConnection

from shunter.backends.limits import Demand
from shunter.errors import LoadError, OverloadedError, ShunterError
from shunter.http.errors import ApiError
from shunter.router.launch.process import EngineProcess
from shunter.router.settings import DynamicConfig, Logic, RouterSettings, Routing
from shunter.router.state import RouterState
from shunter.supervisor.child import Child, describe
from shunter.supervisor.model import Lease, ServedModel
from shunter.supervisor.placement import allowance, place, thread_shares
from shunter.validation import Json

RETRY_SECONDS = 5
"""For so long a failed load is not tried again, since each try can unload other models."""
SURVEY_SECONDS = 20
"""How long the start waits for descriptions. One that needs a long download comes later."""

_MB = 1 << 20
_FROZEN_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SupervisorSettings:
    budget: int
    """In bytes, for the models' processes together."""
    shared: bool
    """Whether that is merely what was free at the start."""
    free_memory: Callable[[], int]
    threads: int
    api_key: str | None
    """The children's too: it is part of the cache scope, which must outlast this process."""
    variables: Mapping[str, str]
    """The children's environment."""


class Supervisor(RouterState):
    def __init__(self, models: Sequence[ServedModel], options: SupervisorSettings) -> None:
        relaying = RouterSettings(
            backend_api_key=options.api_key, failovers=0, health_timeout=_FROZEN_SECONDS
        )
        super().__init__(relaying, DynamicConfig(routing=Routing(Logic.ROUNDROBIN)))
        self.models = models
        self.options = options
        self.never_served = False
        """No model passed its checks at the start, so the server stopped there."""
        self._spare: asyncio.Task[EngineProcess] | None = None
        """A process that has done its imports, which take longer than most loads."""
        self._surveying: asyncio.Task[None] | None = None
        self._unloading: set[ServedModel] = set()
        self._alarm: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.connect()
        try:
            if not self.closing:
                self._surveying = self._spawn(self._survey())
                await asyncio.wait([self._surveying])
            if all(model.failure for model in self.models) and not self.closing:
                self.never_served = True
                signal.raise_signal(signal.SIGTERM)  # An exception here would be logged as a bug.
            yield
        finally:
            self.abort()
            children = [model.child for model in self.models if model.child]
            for child in children:
                child.stop()
            await asyncio.gather(*(child.gone.wait() for child in children))
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if spare := await self._take_spare():
                await spare.stop(0)
            await self.http.close()

    def abort(self) -> None:
        """Ends every request with an error, and cuts the start short."""
        self.closing = True
        if self._surveying:
            self._surveying.cancel()
        for model in self.models:
            if model.pool:
                model.pool.backends[0].abort_requests()
        self._reconcile()

    @contextmanager
    def lease(self, model: ServedModel) -> Iterator[Lease]:
        if time.monotonic() < model.retry_at:
            raise _failed(model)
        lease: Lease = asyncio.get_running_loop().create_future()
        model.waiting[lease] = time.monotonic()
        try:
            self._reconcile()
            yield lease
        finally:
            model.release(lease)
            self._reconcile()

    async def unload(self, model: ServedModel) -> None:
        """Once it has finished the requests in hand. Later ones load it again."""
        if child := model.child:
            self._unloading.add(model)
            self._reconcile()
            await child.gone.wait()

    async def change_adapters(
        self, model: ServedModel, request: Json, *, loads: bool
    ) -> tuple[int, bytes]:
        """The engine's answer. It is noted even if the caller, who holds a lease, leaves first."""

        async def change(child: Child) -> tuple[int, bytes]:
            status, reply = await child.ask(f"/v1/lora/{'load' if loads else 'unload'}", request)
            if status == 200:
                model.adapter_changes[orjson.loads(reply)["adapter_id"]] = (
                    request if loads else None
                )
                model.cards = await child.cards()
            return status, reply

        assert model.child
        return await asyncio.shield(change(model.child))

    def _reconcile(self) -> None:
        if self.closing:
            for model in self.models:
                model.refuse(OverloadedError("The server is shutting down."))
            return
        wanted = self._wanted()
        leaving = {*self._unloading, *self._expired(), *self._place(wanted)}
        for model in self.models:
            if model.waiting and not (model.description or model.describing):
                model.describing = True
                self._spawn(self._describe(model))
            elif model not in leaving and model.pool:
                model.admit(model.pool)
            elif model in leaving and model.child and not model.is_busy:
                model.child.stop()
        busy = [model.child for model in self.models if model.child and model.is_busy]
        for child, threads in zip(
            busy, thread_shares(self.options.threads, len(busy)), strict=True
        ):
            child.limit_threads(threads)
        # Its imports would slow the models that are at work, which only a waiting request is worth.
        timely = not busy or any(model.child is None for model in wanted)
        if timely and not self._spare and any(model.is_absent for model in self.models):
            self._spare = asyncio.create_task(self._new_process())

    def _wanted(self) -> dict[ServedModel, int]:
        """The models that need a new process, longest waiting first, with their allowances."""
        queue = [model for model in self.models if model.is_absent and model.waiting]
        queue.sort(key=lambda model: next(iter(model.waiting.values())))
        return {model: self._allowance(model) for model in queue}

    def _allowance(self, model: ServedModel) -> int:
        demands = {each: each.demand for each in self.models if each.demand}
        own, options = demands.pop(model), self.options
        nbytes = allowance(own, demands.values(), options.budget, shared=options.shared)
        return min(nbytes + -nbytes % _MB, options.budget)

    def _place(self, wanted: Mapping[ServedModel, int]) -> list[ServedModel]:
        """Starts those that there is room for, and returns those that must make way."""
        if not wanted:
            return []
        held = {model: model.child.nbytes for model in self.models if model.child}
        evictable = [model for model in held if model.child and not model.child.stopping]
        evictable.sort(key=lambda model: (model.is_busy, model.last_used))
        # Other programs may have taken memory since the start. One model is tried in any case.
        present = self.options.free_memory() + sum(held.values())
        budget = min(self.options.budget, max(present, *wanted.values()))
        evicted, started = place(budget, held, evictable, wanted)
        for model in started:
            model.child = Child(self, model.name, wanted[model])
            assert model.description
            arguments = [*model.description.arguments, *model.arguments]
            self._spawn(self._serve(model, model.child, arguments))
        return evicted

    def _expired(self) -> list[ServedModel]:
        """Those that have been idle for too long. It sets the alarm for the next."""
        if self._alarm:
            self._alarm.cancel()
        left = {
            model: model.last_used + model.idle_seconds - time.monotonic()
            for model in self.models
            if model.idle_seconds and model.pool and not model.in_use
        }
        if delays := [delay for delay in left.values() if delay > 0]:
            self._alarm = asyncio.get_running_loop().call_later(min(delays), self._reconcile)
        return [model for model, delay in left.items() if delay <= 0]

    async def _survey(self) -> None:
        """Each model's allowance depends on the others' sizes, so those are learnt first."""
        turns = asyncio.Semaphore(max(1, min(self.options.threads, self.options.budget >> 28)))

        async def in_turn(model: ServedModel) -> None:
            async with turns:  # A download gives up its turn, so that the others need not wait.
                describing = self._spawn(self._describe(model))
                await asyncio.wait([describing], timeout=SURVEY_SECONDS / 4)
            await asyncio.wait([describing], timeout=SURVEY_SECONDS)

        for model in self.models:
            model.describing = True
        await asyncio.gather(*map(in_turn, self.models))

    async def _describe(self, model: ServedModel) -> None:
        try:
            most = min(model.most_bytes or self.options.budget, self.options.budget)
            description = await describe(await self._process(), model.name, model.arguments, most)
            if (least := description.demand.least) > most:
                needs = f"it needs {-(-least // _MB)} MB of memory"
                raise LoadError(f"{needs}, and can have {most // _MB} (see --memory-mb)")
            model.demand = description.demand
            if most < self.options.budget:
                model.demand = Demand(*(min(n, most) for n in astuple(model.demand)))
            model.description, model.cards = description, model.cards or description.cards
        except (ShunterError, OSError) as error:
            self._fail_load(model, error)
        finally:
            model.describing = False
            self._reconcile()

    async def _serve(self, model: ServedModel, child: Child, arguments: Sequence[str]) -> None:
        began = time.monotonic()
        try:
            await child.load(await self._process(), arguments)
            await self._restore_adapters(model, child)
            model.cards = await child.cards()
            child.serving = not child.stopping
            model.failure, model.last_used, model.loads = None, time.monotonic(), model.loads + 1
            seconds, megabytes = model.last_used - began, child.nbytes // _MB
            log.info("%s is loaded, in %.1f s and up to %d MB", model.name, seconds, megabytes)
            if model.pool:
                model.admit(model.pool)
            self._reconcile()
            await child.watch()
        except (ShunterError, OSError, aiohttp.ClientError) as error:
            if child.stopping:
                log.info("%s is unloaded", model.name)
            elif child.serving:
                model.failure = str(error)
                log.error("%s stopped: %s. Its next request loads it again", model.name, error)
            else:
                self._fail_load(model, error)
        finally:
            await child.close()
            model.child = None
            self._unloading.discard(model)
            child.gone.set()
            self._reconcile()

    @staticmethod
    async def _restore_adapters(model: ServedModel, child: Child) -> None:
        """Every id is first freed, since a name can have passed from one to another."""
        changes = model.adapter_changes
        for id_ in changes:
            await child.ask("/v1/lora/unload", {"adapter_id": id_})
        for id_, body in changes.items():
            if body and (answer := await child.ask("/v1/lora/load", body))[0] != 200:
                log.error("%s is without its adapter %d: %s", model.name, id_, answer[1].decode())

    def _fail_load(self, model: ServedModel, error: Exception) -> None:
        """Its files may be put right, so the next try describes it anew."""
        model.failure, model.description = str(error), None
        model.retry_at = time.monotonic() + RETRY_SECONDS
        log.error("%s", failure := _failed(model))
        model.refuse(failure)

    async def _process(self) -> EngineProcess:
        return await self._take_spare() or await self._new_process()

    async def _take_spare(self) -> EngineProcess | None:
        """What kept it from starting, or killed it, may have passed since."""
        spare, self._spare = self._spare, None
        with suppress(OSError):
            if spare and (process := await spare).alive:
                return process
        return None

    async def _new_process(self) -> EngineProcess:
        return await EngineProcess.start("127.0.0.1", self.options.variables, piped=True)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _supervisor(connection: HTTPConnection) -> Any:
    return connection.app.state.supervisor


CurrentSupervisor = Annotated[Supervisor, Depends(_supervisor)]


def _failed(model: ServedModel) -> ApiError:
    message = f"{model.name} cannot be loaded: {model.failure}"
    return ApiError(500, message, kind="server_error", param="model", code="model_failed")
