"""The torch back end on an NVIDIA GPU."""

import gc
import logging
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import CalledProcessError

import numpy as np
import torch
import triton

from shunter.backends.base import Capacity, Progress
from shunter.backends.step import Draw, Readout, Sampling, Segment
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


def release_memory() -> None:
    """Gives back what a failed load took, unless the device has stopped answering."""
    gc.collect()
    with suppress(RuntimeError):
        torch.cuda.empty_cache()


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
        with _explaining_lack_of_memory():
            fused = FusedPlan(plan, Weights(plan, self._dtype, _GPU, progress))
            free = memory.free_bytes()
            blocks = capacity.blocks or memory.pool_blocks(plan, capacity, self._dtype, free)
            state = State.of_program(plan, capacity, blocks, self._dtype, _GPU)
            log.info("Compiling kernels and recording CUDA graphs")
            forward = GraphedForward(fused, state, capacity, _GPU)
            forward.record()
            program = TorchProgram(plan, forward, state, blocks)
            _rehearse(program, plan)
        return program

    def load_function(self, plan: Plan, max_rows: int) -> TorchFunction:
        with _explaining_lack_of_memory():
            fused = FusedPlan(plan, Weights(plan, self._dtype, _GPU))
            state = State(plan, max_rows, 0, self._dtype, _GPU, scratch=True)
            capacity = Capacity(rows=max_rows, sequences=1, context=max_rows)
            function = TorchFunction(GraphedForward(fused, state, capacity, _GPU), state)
            function(np.zeros((1, plan.source.width), np.float32), [1])  # Compiles its kernels.
        return function


def _rehearse(program: TorchProgram, plan: Plan) -> None:
    """Uses every part of the readout, so that no request is the first to wait or fail there."""
    sampling = Sampling(1.0, 2, 0.5, 0.5, 0.5, 2.0, 1.0, 1.0, {0: 1.0}, logprobs=1)
    readout = Readout.TOKENS if plan.head else Readout.HIDDEN
    segment = Segment(array("i", [0]), 0, 1, 1, array("i", [0]), Draw(sampling, 0, 1), readout)
    (outcome,) = program.run([segment]).outcomes
    if outcome.error:
        raise LoadError(f"a trial step on the GPU failed. {outcome.error}")


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "the GPU ran out of memory: lower --max-kv-blocks, or use --backend cpu"
        ) from error
