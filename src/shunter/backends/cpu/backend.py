"""Loads plans onto the processor."""

from shunter.backends.base import Capacity, Function, Progress
from shunter.backends.cpu import _native, host
from shunter.backends.cpu.lowering import Lowering
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.cpu.weights import Formats, ResidentWeights
from shunter.backends.step import BLOCK_SIZE
from shunter.errors import LoadError
from shunter.plan import Plan
from shunter.settings import Precision, Settings

DEFAULT_POOL_BYTES = 2 << 30
"""The prefix cache grows to fill the pool, so by default that stays modest."""


class CpuBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._half_kv = settings.dtype is not Precision.FLOAT32
        self.threads = host.thread_count(settings.threads)
        instruction_set = host.instruction_set()
        self.device = _native.Device(instruction_set, self.threads)
        self.description = f"cpu ({instruction_set}, {self.threads} threads)"
        self.arithmetic = f"cpu {settings.quantization} half_kv={self._half_kv}"

    def load(self, plan: Plan, capacity: Capacity, progress: Progress | None = None) -> CpuProgram:
        weights = ResidentWeights(Formats(plan, self._settings.quantization))
        lowered = Lowering(plan, weights, self._half_kv)
        spare = host.free_memory() - weights.nbytes
        if spare <= 0:
            raise LoadError(
                f"the weights need {weights.nbytes >> 20} MB, {-spare >> 20} MB more than is free"
            )
        blocks = capacity.blocks or _default_blocks(capacity, lowered.page_bytes, spare)
        weights.load(self.device, self.threads, progress)
        return CpuProgram(self.device, lowered, capacity, blocks)

    def load_function(self, plan: Plan, max_rows: int) -> Function:
        return self.load(plan, Capacity(max_rows, max_rows, context=max_rows))


def _default_blocks(capacity: Capacity, page_bytes: int, spare: int) -> int:
    one_sequence = -(-capacity.context // BLOCK_SIZE)
    wanted = min(one_sequence * capacity.sequences, DEFAULT_POOL_BYTES // max(1, page_bytes))
    return max(1, min(max(one_sequence, wanted), spare // 2 // max(1, page_bytes)))
