"""What a back end offers. Its methods are called from one thread at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from shunter.backends.step import Segment, StepResult
from shunter.plan import Floats, Plan

Progress = Callable[[int, int], None]
"""Told the bytes loaded so far, and the total."""


@dataclass(frozen=True, slots=True)
class Capacity:
    """How much a program must be able to hold."""

    rows: int
    """Tokens in one step."""
    sequences: int
    """Segments in one step."""
    context: int
    """Positions in one sequence."""
    blocks: int | None = None
    """Pages of state. None leaves it to the back end, which knows the free memory."""
    slots: int = 0
    """Slots of recurrent state."""


class Program(Protocol):
    """A plan, loaded with its weights and its state."""

    @property
    def blocks(self) -> int:
        """The pages of state that it holds."""

    @property
    def streams_experts(self) -> bool:
        """Whether experts are read from disk on demand, which makes every extra row costly."""

    def run(self, segments: Sequence[Segment]) -> StepResult:
        """A row's result depends on its own sequence alone, bit for bit."""

    def copy_slot(self, source: int, target: int) -> None: ...

    def counters(self) -> Mapping[str, float]:
        """Figures for the metrics, such as the expert cache's. Safe to call from any thread."""

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def description(self) -> str:
        """For people, such as "cpu (avx2, 2 threads)"."""

    @property
    def arithmetic(self) -> str:
        """Equal for two back ends only if they compute the same bits from the same plan."""

    def load(self, plan: Plan, capacity: Capacity, progress: Progress | None = None) -> Program: ...

    def load_function(self, plan: Plan, max_rows: int) -> "Function":
        """For a stateless plan that starts from `Input`, such as a stage of a vision tower."""


class Function(Protocol):
    def __call__(self, rows: Floats, lengths: Sequence[int]) -> Floats:
        """The hidden state of every row. `lengths` divides the rows into sequences."""
