"""The experts that each reply's generated tokens took.

Routes give tokens away: a token-routed model's follow from the token alone, and two polls of a
running total differ by one token's routes. So counts are kept by reply, and shown to its caller.
"""

import hmac
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NotRequired

import numpy as np
from typing_extensions import TypedDict

from shunter.plan import Array, Plan

MAX_FINISHED = 256
"""Replies whose counts outlast them."""


class LayerRoute(TypedDict):
    layer: int
    experts: list[int]


class LatestToken(TypedDict):
    token_id: int
    routes: list[LayerRoute]


class ExpertReport(TypedDict):
    num_experts: int
    num_layers: int
    top_k: int
    active: bool
    total_tokens: int
    total_activations: int
    distribution: list[float]
    counts: list[int]
    counts_by_layer: list[list[int]]
    imbalance: NotRequired[float]
    latest: LatestToken | None


@dataclass(slots=True, eq=False)
class ExpertUsage:
    """Of one reply, over all of its choices."""

    owner: bytes = field(repr=False)
    counts: Array
    """`[layer, expert]`."""
    active: bool = True
    tokens: int = 0
    latest: tuple[int, Array] | None = None
    """The newest token to have passed through the model, and its experts by layer."""

    def add(self, routes: Array, latest_token: int) -> None:
        layers = np.arange(len(self.counts))[:, None]
        np.add.at(self.counts, (layers, routes), np.int32(1))
        self.tokens += len(routes)
        self.latest = latest_token, routes[-1].copy()


class ExpertLog:
    """Used only on the event loop."""

    def __init__(self, plan: Plan) -> None:
        self.layers = plan.expert_layers
        self._shape = len(self.layers), max((len(op.experts) for op in self.layers), default=0)
        self._running: dict[str, ExpertUsage] = {}
        self._finished: OrderedDict[str, ExpertUsage] = OrderedDict()

    @contextmanager
    def following(self, reply_id: str, api_key: str) -> Iterator[ExpertUsage]:
        usage = ExpertUsage(_digest(api_key), np.zeros(self._shape, np.int32))
        self._running[reply_id] = usage
        try:
            yield usage
        finally:
            usage.active = False
            self._finished[reply_id] = self._running.pop(reply_id)
            if len(self._finished) > MAX_FINISHED:
                self._finished.popitem(last=False)

    def find(self, reply_id: str, api_key: str) -> ExpertUsage | None:
        usage = self._running.get(reply_id) or self._finished.get(reply_id)
        return usage if usage and hmac.compare_digest(usage.owner, _digest(api_key)) else None

    def live(self) -> list[ExpertUsage]:
        """Everybody's running replies or, when none has routed a token, the last that did."""
        running = [usage for usage in self._running.values() if usage.tokens]
        return running or [usage for usage in self._finished.values() if usage.tokens][-1:]

    def report(self, replies: Sequence[ExpertUsage]) -> ExpertReport:
        by_layer = sum((usage.counts for usage in replies), np.zeros(self._shape, np.int64))
        counts = by_layer.sum(axis=0).tolist()
        total = sum(counts)
        shares = [round(count / max(1, total), 4) for count in counts]
        report = ExpertReport(
            num_experts=len(counts),
            num_layers=len(self.layers),
            top_k=self.layers[0].route.top_k,
            active=any(usage.active for usage in replies),
            total_tokens=sum(usage.tokens for usage in replies),
            total_activations=total,
            distribution=shares,
            counts=counts,
            counts_by_layer=by_layer.tolist(),
            latest=None,
        )
        if replies and replies[-1].latest:
            token, experts = replies[-1].latest
            routes = [LayerRoute(layer=i, experts=each) for i, each in enumerate(experts.tolist())]
            report["latest"] = LatestToken(token_id=token, routes=routes)
            report["imbalance"] = round(max(shares) - min(shares), 4)
        return report


def _digest(api_key: str) -> bytes:
    return sha256(api_key.encode()).digest()
