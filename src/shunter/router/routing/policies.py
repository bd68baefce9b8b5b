"""Chooses a back end. Nothing here waits, and nothing touches the network."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shunter.backends.step import BLOCK_SIZE
from shunter.router.routing.backend import Backend, stable_hash
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import BYTES_PER_TOKEN, HashedPrompt
from shunter.router.settings import Logic, Routing

_SHARING_TOKENS = 64
"""What sharing steps with one more request costs, in tokens of prefill."""
_RECOMPUTE_WEIGHT = 2
"""Computing what another engine holds delays this request, and then those behind it."""
_POPULAR_BRANCHES = 3
_NEAR_TIE = 1.25
_GOLDEN_RATIO = 0x9E3779B97F4A7C15

Reason = Literal["cache", "load", "miss", "roundrobin", "session", "no-session-key"]


class RoutingDecision(NamedTuple):
    backend: Backend
    reason: Reason
    cached_tokens: int = 0
    """Predicted."""


def choose(
    routing: Routing,
    pool: BackendPool,
    candidates: Sequence[Backend],
    prompt: HashedPrompt,
    session: str = "",
) -> RoutingDecision:
    """`candidates` are some of the pool's back ends, and at least one."""
    pool.turn += 1
    if routing.logic is Logic.ROUNDROBIN:
        return RoutingDecision(candidates[pool.turn % len(candidates)], "roundrobin")
    if routing.logic is Logic.SESSION:
        if not session:
            return RoutingDecision(_idlest(candidates), "no-session-key")
        return RoutingDecision(_session_owner(candidates, session), "session")

    by_slot = pool.index.match(prompt.keys)
    depths = [by_slot[backend.cache.slot] for backend in candidates]
    if routing.logic is Logic.KVAWARE:
        backend = _soonest(pool, candidates, depths, prompt)
    elif routing.logic is Logic.LOADAWARE:
        backend = _best_scoring(candidates, depths, prompt, routing.loadaware_beta)
    elif max(depths) * BLOCK_SIZE * BYTES_PER_TOKEN < routing.prefix_min_match_length:
        return RoutingDecision(_idlest(candidates), "miss")
    else:
        backend = _highest(candidates, depths)
    depth, longest = by_slot[backend.cache.slot], max(depths)
    reason: Reason = "miss" if not longest else "cache" if depth == longest else "load"
    return RoutingDecision(backend, reason, depth * BLOCK_SIZE)


def _soonest(
    pool: BackendPool, candidates: Sequence[Backend], depths: Sequence[int], prompt: HashedPrompt
) -> Backend:
    """Minimises the wait in the queue plus the time to prefill what is not cached."""
    longest = max(depths)
    branches = pool.branch(prompt.keys, longest)
    unseen = prompt.tokens - longest * BLOCK_SIZE
    # Copying a prefix to another engine serves all who will share it, so they split the bill.
    copy = _RECOMPUTE_WEIGHT * BLOCK_SIZE / (1 + branches)
    typical = pool.typical_token_seconds()

    delays = []
    for backend, depth in zip(candidates, depths, strict=True):
        load = backend.load
        tokens = backend.queued_tokens + unseen + (longest - depth) * copy + load * _SHARING_TOKENS
        delay = (tokens + BLOCK_SIZE) * (backend.token_seconds or typical)
        if load >= backend.batch:
            delay += (load + 1 - backend.batch) / backend.batch * backend.request_seconds
        delays.append(delay)

    # Near ties go to the cache that has taken in least, so that all caches fill evenly. That is
    # never a reason to part a chat from its own history.
    least = min(delays)
    bound = least * _NEAR_TIE
    least_depth = 0 if branches >= _POPULAR_BRANCHES else longest
    near = [
        backend
        for backend, depth, delay in zip(candidates, depths, delays, strict=True)
        if delay <= bound and depth >= least_depth
    ]
    return _idlest(near) if near else candidates[delays.index(least)]


def _best_scoring(
    candidates: Sequence[Backend], depths: Sequence[int], prompt: HashedPrompt, beta: float
) -> Backend:
    """The cached share of the prompt, less `beta` times the load relative to the mean."""
    per_block = BLOCK_SIZE / max(1, prompt.tokens)
    per_request = beta / max(1, sum(backend.load for backend in candidates) / len(candidates))
    scores = [
        depth * per_block - backend.load * per_request
        for backend, depth in zip(candidates, depths, strict=True)
    ]
    return _highest(candidates, scores)


def _highest(candidates: Sequence[Backend], scores: Sequence[float]) -> Backend:
    best = max(scores)
    return _idlest([b for b, score in zip(candidates, scores, strict=True) if score == best])


def _idlest(candidates: Sequence[Backend]) -> Backend:
    return min(candidates, key=lambda backend: (backend.load, backend.assigned_tokens))


def _session_owner(candidates: Sequence[Backend], session: str) -> Backend:
    """Rendezvous hashing: a back end's coming or going moves only its own sessions."""
    key = stable_hash(session)
    return max(candidates, key=lambda backend: (backend.identity ^ key) * _GOLDEN_RATIO % 2**64)
