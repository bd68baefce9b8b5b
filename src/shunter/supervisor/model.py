"""One of the models that are served, whether or not it is in memory."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from shunter.backends.limits import Demand
from shunter.router.routing.pool import BackendPool
from shunter.supervisor.child import Child
from shunter.supervisor.description import Description
from shunter.validation import Json

Lease = asyncio.Future[BackendPool]
"""A request's hold on a model. It is done once the model is loaded, and keeps it so."""

Status = Literal["unloaded", "loading", "loaded", "failed"]


@dataclass(eq=False, slots=True)
class ServedModel:
    names: Sequence[str]
    """Its id, and then its aliases."""
    arguments: Sequence[str]
    """Of `shunter serve`."""
    idle_seconds: float | None = None
    most_bytes: int | None = None
    """Its own `--memory-mb`."""

    description: Description | None = None
    describing: bool = False
    demand: Demand | None = None
    """It outlasts a failed load, or that would change the other models' allowances."""
    cards: list[Json] = field(default_factory=list)
    """Its entry of `/v1/models`, and its adapters'. They outlast its process."""
    adapter_changes: dict[int, Json | None] = field(default_factory=dict)
    """For each id that requests have changed, the body that loaded it. None if it was unloaded."""
    child: Child | None = None
    waiting: dict[Lease, float] = field(default_factory=dict)
    """With the times of their arrival, earliest first."""
    admitted: set[Lease] = field(default_factory=set)
    last_used: float = 0.0
    """When it last took a request or fell idle. One that is making way takes none, and so stays
    the least recently used until it has stopped."""
    loads: int = 0
    failure: str | None = None
    retry_at: float = -math.inf
    """Until then, requests get the failure."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def in_use(self) -> bool:
        return bool(self.admitted or self.waiting)

    @property
    def is_busy(self) -> bool:
        """A load serves the requests that waited for it, or two models could take turns in vain."""
        loading = self.child and not (self.child.serving or self.child.stopping)
        return bool(self.admitted or (loading and self.waiting))

    @property
    def is_absent(self) -> bool:
        """It could be loaded, and its next request needs a new process."""
        return bool(self.description) and (not self.child or self.child.stopping)

    @property
    def pool(self) -> BackendPool | None:
        """Of its one engine, while that answers."""
        return self.child.pool if self.child and self.child.serving else None

    @property
    def status(self) -> Status:
        if self.pool:
            return "loaded"
        if self.waiting or (self.child and not self.child.stopping):
            return "loading"
        return "failed" if self.failure else "unloaded"

    def listing(self) -> list[Json]:
        status: Json = {"value": self.status}
        if self.status == "failed":
            status["error"] = self.failure
        if self.child and self.child.pid:
            status |= {"memory_mb": self.child.nbytes >> 20, "pid": self.child.pid}
        usual = {"object": "model", "created": 0, "owned_by": "shunter", "capabilities": []}
        return [usual | card | {"status": status} for card in self.cards or [{"id": self.name}]]

    def answers_to(self, name: object) -> bool:
        return name in self.names or any(card["id"] == name for card in self.cards)

    def lacks(self, capability: str | None) -> bool:
        """False for as long as that is not known."""
        return bool(capability and self.cards and capability not in self.cards[0]["capabilities"])

    def admit(self, pool: BackendPool) -> None:
        for lease in self._take_waiting():
            lease.set_result(pool)
            self.admitted.add(lease)
            self.last_used = time.monotonic()

    def release(self, lease: Lease) -> None:
        self.waiting.pop(lease, None)
        self.admitted.discard(lease)
        if not self.admitted:
            self.last_used = time.monotonic()

    def refuse(self, error: Exception) -> None:
        for lease in self._take_waiting():
            lease.set_exception(error)

    def _take_waiting(self) -> list[Lease]:
        waiting, self.waiting = self.waiting, {}
        return [lease for lease in waiting if not lease.done()]
