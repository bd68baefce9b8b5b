"""The torch back end on an NVIDIA GPU."""

import gc
import logging
from array import array
from contextlib import suppress
from subprocess import CalledProcessError
from typing import Any

import torch
import triton

from shunter.backends.base import Backend, Progress
from shunter.backends.limits import Limits
from shunter.backends.step import Readout, SamplingMetadata, Segment
from shunter.backends.torch import memory
from shunter.backends.torch.fused import FusedPlan
from shunter.backends.torch.graphs import GraphedForward
from shunter.backends.torch.program import TorchProgram
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights, type_name
from shunter.errors import LoadError
from shunter.plan import Plan
from shunter.sampling import Sampling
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


class CudaBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self.dtype = Precision.BFLOAT16 if settings.dtype is Precision.AUTO else settings.dtype
        self._dtype: torch.dtype = getattr(torch, self.dtype)
        self.description = f"torch ({torch.cuda.get_device_name()}, {type_name(self._dtype)})"
        self.arithmetic = f"{self.description} {torch.__version__} triton {triton.__version__}"

    def shortfall(self, plan: Plan, limits: Limits) -> str | None:
        """Says so if the model does not fit."""
        free = memory.free_bytes()
        limits = memory.with_slots(plan, limits, self._dtype, free)
        needed = memory.needed_bytes(plan, limits, self._dtype)
        if needed <= free:
            return None
        return (
            f"the model needs {needed / 2**30:.1f} GB of GPU memory in {type_name(self._dtype)}, "
            f"and {free / 2**30:.1f} GB can be had"
        )

    def load(self, plan: Plan, limits: Limits, progress: Progress | None = None) -> TorchProgram:
        limits = memory.with_slots(plan, limits, self._dtype, memory.free_bytes())
        try:
            fused = FusedPlan(plan, Weights(plan, self._dtype, _GPU, progress))
            free = memory.free_bytes()
            blocks = limits.blocks or memory.pool_blocks(plan, limits, self._dtype, free)
            state = State(plan, limits, blocks, self._dtype, _GPU)
            forward = GraphedForward(fused, state, limits, _GPU)
            if plan.vocab_size:  # Steps that bring their own rows never replay a graph.
                log.info("Compiling kernels and recording CUDA graphs")
                forward.record()
            program = TorchProgram(plan, forward, state, limits, blocks)
            _rehearse(program, plan)
        except torch.OutOfMemoryError as error:
            raise LoadError(
                "the GPU ran out of memory: lower --max-kv-blocks, or use --backend cpu"
            ) from error
        return program


def _rehearse(program: TorchProgram, plan: Plan) -> None:
    """Uses every part of the readout, so that no request is the first to wait or fail there."""
    filters: dict[str, Any] = {"top_k": 2, "top_p": 0.5, "min_p": 0.5, "typical_p": 0.5}
    filters |= {"repetition_penalty": 2.0, "frequency_penalty": 1.0, "logit_bias": {0: 1.0}}
    metadata, zero = SamplingMetadata(Sampling(**filters, logprobs=1), 0, 1), array("i", [0])
    readout = Readout.TOKENS if plan.head else Readout.HIDDEN
    segment = Segment(zero, 0, 1, 1, zero, metadata, readout, window_blocks=zero)
    (outcome,) = program.run([segment]).outcomes
    if outcome.error:
        raise LoadError(f"a trial step on the GPU failed. {outcome.error}")
