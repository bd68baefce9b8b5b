"""The supervisor's decisions, with stand-ins for the processes so that the test sets the order."""

import asyncio
from contextlib import ExitStack

import pytest

from shunter.backends.limits import Demand
from shunter.errors import EngineError, LoadError
from shunter.http.errors import ApiError
from shunter.router.routing.backend import Backend
from shunter.router.routing.pool import BackendPool
from shunter.supervisor import supervisor as supervising
from shunter.supervisor.child import Child
from shunter.supervisor.description import Description
from shunter.supervisor.model import ServedModel
from shunter.supervisor.supervisor import Supervisor, SupervisorSettings

MB = 1 << 20


class Process:
    alive = True

    async def stop(self, seconds):
        pass


class InstantChild(Child):
    async def load(self, process, arguments):
        self.pool, self.told = BackendPool(self.model), asyncio.Event()
        self.pool.backends.append(Backend(self.model, None))
        if self.stopping or "--faulty" in arguments:
            raise LoadError("it did not load")

    async def cards(self):
        return []

    async def watch(self):
        await self.told.wait()
        raise EngineError("it stopped")

    def stop(self):
        super().stop()
        if hasattr(self, "told"):
            self.told.set()


@pytest.fixture
def run(monkeypatch):
    """Plays a scene with models that need so many MB, or between a pair of sizes."""

    def run(scene, budget, start=None, **sizes):
        async def describe(process, name, arguments, nbytes):
            least, most = sizes[name] if isinstance(sizes[name], tuple) else [sizes[name]] * 2
            demand = Demand(least * MB, least * MB, most * MB)
            return Description(demand=demand, cards=[], arguments=[])

        async def process(*_, **__):
            return start() if start else Process()

        async def play():
            models = [ServedModel([name], []) for name in sizes]
            options = SupervisorSettings(budget * MB, False, lambda: budget * MB, 2, None, {})
            supervisor = Supervisor(models, options)
            async with supervisor.running():
                await scene(supervisor, *models)

        monkeypatch.setattr(supervising, "describe", describe)
        monkeypatch.setattr(supervising, "Child", InstantChild)
        monkeypatch.setattr(supervising.EngineProcess, "start", process)
        asyncio.run(play())

    return run


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def ask(supervisor, model):
    held = ExitStack()
    lease = held.enter_context(supervisor.lease(model))
    await settle()
    return held, lease


async def use_once(supervisor, model):
    with supervisor.lease(model) as lease:
        await lease
        return model.child.nbytes // MB


@pytest.mark.parametrize(
    ("sizes", "clients"),
    [({"a": 5, "b": 5}, [2, 2]), ({"a": 3, "b": 3, "c": 4}, [1, 3, 1])],
    ids=["either could make way", "two must make way"],
)
def test_a_model_gets_its_turn_among_others_whose_clients_never_pause(run, sizes, clients):
    async def scene(supervisor, late, *others):
        asked = [
            (model, *await ask(supervisor, model))
            for turn in range(max(clients))
            for model, count in zip(others, clients, strict=True)
            if turn < count
        ]
        held, patient = await ask(supervisor, late)
        for _ in range(2 * len(asked)):
            if oldest := next((each for each in asked if each[2].done()), None):
                asked.remove(oldest)
                model, finished, _ = oldest
                finished.close()
                asked.append((model, *await ask(supervisor, model)))
        assert patient.done()
        for each in held, *(each for _, each, _ in asked):
            each.close()

    run(scene, 10, late=5 if len(sizes) == 2 else 6, **sizes)


def test_a_models_share_does_not_change_when_another_fails_to_load(run):
    async def scene(supervisor, chat, other):
        before = await use_once(supervisor, chat)
        other.arguments = ["--faulty"]
        with pytest.raises(ApiError, match="it did not load"):
            await use_once(supervisor, other)
        await supervisor.unload(chat)
        assert await use_once(supervisor, chat) == before == 7

    run(scene, 10, chat=(2, 50), other=3)


def test_a_spare_process_that_could_not_start_fails_neither_a_request_nor_the_exit(run):
    refusing = False

    def start():
        if refusing:
            raise OSError("Too many open files")
        return Process()

    async def scene(supervisor, a, b, _):
        nonlocal refusing
        for model in a, b:
            with supervisor.lease(model) as lease:
                await lease
                await settle()
                refusing = True
            await settle()
            refusing = False

    run(scene, 10, start, a=3, b=3, unused=3)
