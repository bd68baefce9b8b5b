"""Loads plans onto a device."""

import logging

import torch

from shunter.backends.base import Capacity, Progress
from shunter.backends.torch.batch import pages_for
from shunter.backends.torch.program import TorchFunction, TorchProgram
from shunter.backends.torch.reference import ReferenceForward
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights
from shunter.plan import Plan
from shunter.settings import Precision, Quantization, Settings

logger = logging.getLogger(__name__)


class TorchBackend:
    def __init__(self, settings: Settings) -> None:
        self._device = torch.device("cpu")
        self._cache = torch.float32 if settings.dtype is Precision.FLOAT32 else torch.float16
        if settings.quantization is not Quantization.NONE:
            logger.warning("--quantization has no effect on the torch back end")
        self.description = "torch (cpu)"
        self.arithmetic = f"torch {torch.__version__} cpu {self._cache}"

    def load(
        self, plan: Plan, capacity: Capacity, progress: Progress | None = None
    ) -> TorchProgram:
        blocks = capacity.blocks or capacity.sequences * pages_for(capacity.context)
        held = pages_for(capacity.rows) + capacity.sequences if plan.bidirectional else blocks
        state = State(plan, held, capacity.slots, self._cache, self._device)
        weights = Weights(plan, torch.float32, self._device, progress)
        return TorchProgram(plan, ReferenceForward(plan, weights, state), state, blocks)

    def load_function(self, plan: Plan, max_rows: int) -> TorchFunction:
        state = State(plan, max_rows, 0, self._cache, self._device)
        weights = Weights(plan, torch.float32, self._device)
        return TorchFunction(ReferenceForward(plan, weights, state))
