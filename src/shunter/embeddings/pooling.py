"""From a text's hidden states to one row, with the same bits on every machine.

NumPy adds a matrix's rows one after another, and its other operations here round in only one way.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np

from shunter.backends.cpu import CpuBackend
from shunter.backends.step import NOT_FINITE
from shunter.choices import Pooling
from shunter.errors import EngineError
from shunter.plan import Floats, Plan
from shunter.settings import Settings

_HEAD_ROWS = 96


def pool(modes: Sequence[Pooling], rows: Floats, skipped: int = 0) -> Floats:
    """The first `skipped` rows take no part, unless there are no others."""
    skipped = min(skipped, len(rows) - 1)
    return np.concatenate([_pool(mode, rows[skipped:], skipped) for mode in modes], dtype="f4")


def normalised(vector: Floats) -> Floats:
    exact = vector.astype(np.float64)
    length = math.sqrt(math.fsum((exact * exact).tolist()))
    return (exact / max(length, 1e-12)).astype(np.float32)


class Head:
    """Runs the layers that follow the pooling, on the calling thread, beside the engine's steps."""

    def __init__(self, plan: Plan) -> None:
        self._run = None
        self._lock = threading.Lock()
        if plan.hidden is not plan.source:
            self._run = CpuBackend(Settings("", threads=1)).load_function(plan, _HEAD_ROWS)
            self([np.zeros(plan.source.width, np.float32)])  # It loads at its first call.

    def __call__(self, pooled: Sequence[Floats]) -> Floats:
        rows = np.stack(pooled)
        if run := self._run:
            parts = np.split(rows, range(_HEAD_ROWS, len(rows), _HEAD_ROWS))
            with self._lock:
                rows = np.concatenate([run(part, [len(part)], 1) for part in parts])
        if not np.isfinite(rows).all():
            raise EngineError(NOT_FINITE)
        return rows


def _pool(mode: Pooling, rows: Floats, first: int) -> np.typing.NDArray[np.floating]:
    match mode:
        case Pooling.CLS:
            return np.asarray(rows[0])
        case Pooling.LAST:
            return np.asarray(rows[-1])
        case Pooling.MAX:
            return np.asarray(rows.max(0))
        case Pooling.MEAN:
            return np.asarray(rows.sum(0, np.float64) / len(rows))
        case Pooling.MEAN_SQRT:
            return np.asarray(rows.sum(0, np.float64) / math.sqrt(len(rows)))
        case Pooling.WEIGHTED_MEAN:
            weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float64)
            return np.asarray((rows * weights[:, None]).sum(0) / weights.sum())
