"""The torch back end without a GPU. It is there to be checked against, not to be fast."""

import torch

from shunter.backends.base import Backend, Progress
from shunter.backends.cpu import host
from shunter.backends.limits import Limits
from shunter.backends.step import blocks_for
from shunter.backends.torch import memory
from shunter.backends.torch.program import TorchProgram
from shunter.backends.torch.reference import ReferenceForward
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights
from shunter.plan import Plan
from shunter.settings import Precision, Settings

_CPU = torch.device("cpu")


class PlainBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self._half_kv = settings.dtype is not Precision.FLOAT32
        self.dtype = Precision.FLOAT16 if self._half_kv else Precision.FLOAT32
        self.description = f"torch (cpu, {torch.get_num_threads()} threads)"
        instruction_set = torch.backends.cpu.get_cpu_capability()
        self.arithmetic = (
            f"{self.description} {torch.__version__} {instruction_set} half_kv={self._half_kv}"
        )

    def load(self, plan: Plan, limits: Limits, progress: Progress | None = None) -> TorchProgram:
        limits = memory.with_slots(plan, limits, torch.float32, host.free_memory())
        blocks = limits.blocks or limits.sequences * blocks_for(limits.context)
        state = State(plan, limits, blocks, torch.float32, _CPU)
        weights = Weights(plan, torch.float32, _CPU, progress)
        forward = ReferenceForward(plan, weights, state, self._half_kv)
        return TorchProgram(plan, forward, state, limits, blocks)
