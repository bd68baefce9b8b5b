"""What a back end offers. Its methods are called from one thread at a time."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shunter.backends.limits import Limits
from shunter.backends.step import (
    Embeddings,
    ImageSpan,
    Outcome,
    Readout,
    SamplingMetadata,
    Segment,
    StepResult,
    TokenMask,
)
from shunter.errors import EngineError
from shunter.plan import Adapter, Floats, Plan, StateKind
from shunter.settings import Precision

Progress = Callable[[int, int], None]
"""Told the bytes loaded so far, and the total."""

Function = Callable[[Floats, Sequence[int], int], Floats]
"""Gives the hidden state of every input row.

The lengths divide the rows into sequences, each an image with the given number of columns.
"""


class Program(ABC):
    """A plan, loaded with its weights and its state."""

    limits: Limits
    """Those that it was loaded with, and its own choice of sequences and slots."""
    blocks: int
    """Of context. `Limits.pool_sizes` gives what it then holds of each kind of state."""
    rows = 0
    """Tokens in one step, if the back end has chosen them. See `Limits.most_rows`."""
    streams_experts = False
    """Whether experts are read from disk on demand, which makes every extra step costly.

    Its steps are long, so it takes segments with `snapshots` and with a `cancelled` flag.
    """
    replays = False
    """Whether it takes tentative segments, without which a recurrent model cannot speculate."""
    promised_bytes = 0
    """Memory that it will take as it is used, and that looks free until then."""

    @abstractmethod
    def run(self, segments: Sequence[Segment]) -> StepResult:
        """A row's result depends on its own sequence alone, bit for bit."""

    def replay(self, segments: Sequence[Segment]) -> None:
        """Advances the slots of the last step's tentative segments, cut to their kept rows."""
        raise NotImplementedError

    @abstractmethod
    def sample(
        self, metadata: SamplingMetadata, tokens: "array[int]", mask: TokenMask, logits: Floats
    ) -> Outcome:
        """Draws the token after `tokens` from a row of logits, exactly as a step would have."""

    @abstractmethod
    def read_state(self, kind: StateKind, index: int, into: memoryview | None = None) -> memoryview:
        """A complete block, or a slot, for any program of the same plan, drafter and arithmetic.

        The bytes go `into` a buffer of their size, or else into a new one.
        """

    @abstractmethod
    def write_state(self, kind: StateKind, index: int, saved: memoryview) -> None:
        """Raises `ValueError`, and changes nothing, if `saved` has the wrong size."""

    @abstractmethod
    def copy_slot(self, source: int, target: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def load_adapter(self, adapter: Adapter) -> object:
        """Gives `LoadedAdapter.weights`. Safe to call from any thread."""
        raise NotImplementedError

    def counters(self) -> Mapping[str, float]:
        """For the metrics, such as the expert cache's. Safe to call from any thread."""
        return {}

    def __call__(self, rows: Floats, lengths: Sequence[int], columns: int = 1) -> Floats:
        """Runs a stateless plan as a `Function`."""
        parts = np.split(np.ascontiguousarray(rows, np.float32), np.cumsum(lengths)[:-1])
        segments = [Segment(array("i", [0]) * n, 0, n, n, array("i")) for n in map(len, parts)]
        for segment, part in zip(segments, parts, strict=True):
            segment.readout, segment.embeddings = Readout.HIDDEN, [Embeddings(0, part)]
            segment.images = [ImageSpan(0, len(part), columns)]
        outcomes = self.run(segments).outcomes
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise EngineError(error)
        return np.concatenate([outcome.rows for outcome in outcomes if outcome.rows is not None])


class Backend(ABC):
    description: str
    """For people, such as "cpu (avx2, 2 threads)"."""
    arithmetic: str
    """Equal for two back ends only if they compute the same bits from the same plan."""
    dtype: Precision
    """What it made of `--dtype`. Never `AUTO`."""
    promised_bytes = 0
    """Memory that its functions will take once they are called."""

    @abstractmethod
    def load(self, plan: Plan, limits: Limits, progress: Progress | None = None) -> Program: ...

    def load_function(self, plan: Plan, max_rows: int) -> Function:
        """For a stateless plan that starts from `Input`, such as a stage of a vision tower."""
        return self.load(plan, Limits(rows=max_rows, sequences=1, context=max_rows))
