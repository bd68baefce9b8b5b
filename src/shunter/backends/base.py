"""What a back end offers. Its methods are called from one thread at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from shunter.backends.limits import Limits
from shunter.backends.step import Segment, StepResult
from shunter.plan import Floats, Plan, StateKind
from shunter.settings import Precision

Progress = Callable[[int, int], None]
"""Told the bytes loaded so far, and the total."""


class Program(Protocol):
    """A plan, loaded with its weights and its state."""

    blocks: int
    """Of context. `Limits.pool_sizes` gives what it then holds of each kind of state."""
    streams_experts: bool
    """Whether experts are read from disk on demand, which makes every extra row costly."""

    def run(self, segments: Sequence[Segment]) -> StepResult:
        """A row's result depends on its own sequence alone, bit for bit."""

    def read_state(self, kind: StateKind, index: int) -> bytes:
        """A complete block, or a slot, for any program of the same plan and `arithmetic`."""

    def write_state(self, kind: StateKind, index: int, saved: bytes) -> None:
        """Raises `ValueError`, and changes nothing, if `saved` has the wrong size."""

    def copy_slot(self, source: int, target: int) -> None: ...

    def counters(self) -> Mapping[str, float]:
        """Figures for the metrics, such as the expert cache's. Safe to call from any thread."""

    def close(self) -> None: ...


class Backend(Protocol):
    description: str
    """For people, such as "cpu (avx2, 2 threads)"."""
    arithmetic: str
    """Equal for two back ends only if they compute the same bits from the same plan."""
    dtype: Precision
    """What it made of `--dtype`. Never `AUTO`."""
    quantizes: bool
    """Whether it obeys `--quantization`."""

    def load(self, plan: Plan, limits: Limits, progress: Progress | None = None) -> Program: ...

    def load_function(self, plan: Plan, max_rows: int) -> "Function":
        """For a stateless plan that starts from `Input`, such as a stage of a vision tower."""


class Function(Protocol):
    def __call__(self, rows: Floats, lengths: Sequence[int]) -> Floats:
        """The hidden state of every row. `lengths` divides the rows into sequences."""
