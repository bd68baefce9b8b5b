"""What the engine tells observers about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Counts are of sequences and tokens since the start, unless they describe the present."""

    waiting: int
    running: int
    peak_running: int
    finished: int
    preempted: int
    steps: int
    generated_tokens: int
    prompt_tokens: int
    """Of every request that has left the queue."""
    cached_prompt_tokens: int
    drafted_tokens: int
    accepted_draft_tokens: int
    blocks: int
    """Of context. Each stands for its tokens in every layer, of whatever kind."""
    used_blocks: int
    """Held by running sequences."""
    cached_blocks: int
    """Reachable through the prefix cache, held or not."""
    evicted_blocks: int
    window_blocks: int
    """The size of the windowed layers' own pool, if there are any."""
    used_window_blocks: int
    busy_seconds: float
    schedule_seconds: float
    forward_seconds: float
    """In the back end, sampling included."""
    backend: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks from which the engine can resume. Hashes are `engine.hashing`'s."""

    hashes: Sequence[int]
    parent: int | None
    tokens: Sequence[int]


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    hashes: Sequence[int]


@dataclass(frozen=True, slots=True)
class CacheCleared:
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared
CacheListener = Callable[[Sequence[CacheEvent]], None]
"""Called on the engine's thread after each step that changed the prefix cache."""
