"""The torch back end on an NVIDIA GPU."""

import logging
from array import array
from subprocess import CalledProcessError

import torch
import triton

from shunter.backends.base import Capacity, Progress
from shunter.backends.step import BLOCK_SIZE, Draw, Readout, Sampling, Segment
from shunter.backends.torch import memory
from shunter.backends.torch.fused import FusedPlan
from shunter.backends.torch.graphs import GraphedForward
from shunter.backends.torch.program import TorchFunction, TorchProgram
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights, type_name
from shunter.errors import LoadError
from shunter.plan import Plan
from shunter.settings import Precision, Settings

log = logging.getLogger(__name__)

_GPU = torch.device("cuda")
_OLDEST_CAPABILITY = (8, 0)


def obstacle() -> str | None:
    """Why the kernels cannot run on the visible GPU, if they cannot."""
    if torch.cuda.get_device_capability() < _OLDEST_CAPABILITY:
        return f"{torch.cuda.get_device_name()} is older than Ampere, which the kernels need"
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, CalledProcessError) as error:
        return f"Triton needs a C compiler and Python's headers ({error})"
    return None


class CudaBackend:
    def __init__(self, settings: Settings) -> None:
        precision = Precision.BFLOAT16 if settings.dtype is Precision.AUTO else settings.dtype
        self._dtype: torch.dtype = getattr(torch, precision)
        self.description = f"torch ({torch.cuda.get_device_name()}, {type_name(self._dtype)})"
        self.arithmetic = f"{self.description} {torch.__version__} triton {triton.__version__}"

    def shortfall(self, plan: Plan, capacity: Capacity) -> str | None:
        """Says so if the model does not fit."""
        needed, free = memory.needed_bytes(plan, capacity, self._dtype), memory.free_bytes()
        if needed <= free:
            return None
        return (
            f"the model needs {needed / 2**30:.1f} GB of GPU memory in {type_name(self._dtype)}, "
            f"and {free / 2**30:.1f} GB can be had"
        )

    def load(
        self, plan: Plan, capacity: Capacity, progress: Progress | None = None
    ) -> TorchProgram:
        try:
            return self._load(plan, capacity, progress)
        except torch.OutOfMemoryError as error:
            raise LoadError(
                "the GPU ran out of memory while loading: lower --max-kv-blocks, "
                "or use --backend cpu"
            ) from error

    def load_function(self, plan: Plan, max_rows: int) -> TorchFunction:
        fused = FusedPlan(plan, Weights(plan, self._dtype, _GPU))
        state = State(plan, max_rows, 0, self._dtype, _GPU, scratch=True)
        capacity = Capacity(rows=max_rows, sequences=1, context=max_rows)
        return TorchFunction(GraphedForward(fused, state, capacity, _GPU))

    def _load(self, plan: Plan, capacity: Capacity, progress: Progress | None) -> TorchProgram:
        fused = FusedPlan(plan, Weights(plan, self._dtype, _GPU, progress))
        free = memory.free_bytes()
        blocks = capacity.blocks or memory.pool_blocks(plan, capacity, self._dtype, free)
        cells = capacity.rows if plan.bidirectional else blocks * BLOCK_SIZE
        state = State(plan, cells, capacity.slots, self._dtype, _GPU, scratch=plan.bidirectional)
        log.info("Compiling kernels and recording CUDA graphs")
        forward = GraphedForward(fused, state, capacity, _GPU)
        forward.record()
        program = TorchProgram(plan, forward, state, blocks)
        program.run([_rehearsal(plan)])
        return program


def _rehearsal(plan: Plan) -> Segment:
    """Uses every part of the readout, so that no request waits for its code to be loaded."""
    sampling = Sampling(1.0, 2, 0.5, 0.5, 0.5, 2.0, 1.0, 1.0, {0: 1.0}, logprobs=1)
    readout = Readout.TOKENS if plan.head else Readout.HIDDEN
    return Segment(array("i", [0]), 0, 1, 1, array("i", [0]), Draw(sampling, 0, 1), readout)
