"""What the engine tells observers about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class EngineStats:
    """Counts are of sequences and tokens since the start, unless they describe the present."""

    waiting: int = 0
    running: int = 0
    peak_running: int = 0
    finished: int = 0
    preempted: int = 0
    steps: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    """Of every request that has left the queue."""
    cached_prompt_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    blocks: int = 0
    """Of context. Each stands for its tokens in every layer, of whatever kind."""
    used_blocks: int = 0
    """Held by running sequences."""
    cached_blocks: int = 0
    """Reachable through the prefix cache, held or not."""
    evicted_blocks: int = 0
    window_blocks: int = 0
    """The size of the windowed layers' own pool, if there are any."""
    used_window_blocks: int = 0
    busy_seconds: float = 0.0
    schedule_seconds: float = 0.0
    forward_seconds: float = 0.0
    """In the back end, sampling included."""
    disk: Mapping[str, int] = field(default_factory=dict)
    """Of the prefix cache on disk, if there is one."""
    backend: Mapping[str, float] = field(default_factory=dict)

    @property
    def kv_usage(self) -> float:
        """The share that is held of the fuller pool, which is what makes requests wait."""
        windowed = self.used_window_blocks / max(1, self.window_blocks)
        return max(windowed, self.used_blocks / max(1, self.blocks))


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks from which the engine can resume. Hashes are `engine.hashing`'s."""

    hashes: Sequence[int]
    parent: int | None
    tokens: Sequence[int]
    adapter: str | None = None


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    hashes: Sequence[int]


@dataclass(frozen=True, slots=True)
class CacheCleared:
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared
CacheListener = Callable[[Sequence[CacheEvent]], None]
"""Called on the engine's thread after each step that changed the prefix cache."""
