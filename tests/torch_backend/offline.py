"""The kernels without a GPU. Triton settles its mode on import, so each job needs a new process."""

import os
from unittest import mock

import torch

from shunter.backends.step import BLOCK_SIZE
from tests.torch_backend.plans import CAPACITY
from tests.torch_backend.steps import exercise

CPU = torch.device("cpu")


class KernelsOnCpu:
    """The parts of the CUDA back end, graphs aside, on tensors in ordinary memory."""

    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)

    def load(self, plan, capacity):
        from shunter.backends.torch.program import TorchProgram

        return TorchProgram(plan, *self._forward(plan, capacity), capacity.blocks)

    def load_function(self, plan, max_rows):
        from shunter.backends.torch.program import TorchFunction

        return TorchFunction(self._forward(plan, CAPACITY)[0])

    def _forward(self, plan, capacity):
        from shunter.backends.torch.fused import FusedPlan
        from shunter.backends.torch.graphs import GraphedForward
        from shunter.backends.torch.state import State
        from shunter.backends.torch.weights import Weights

        # Whatever is read before it has been written is NaN.
        with mock.patch("torch.empty", lambda shape, **how: torch.full(shape, torch.nan, **how)):
            state = State(plan, capacity.blocks * BLOCK_SIZE, capacity.slots, self.dtype, CPU)
        fused = FusedPlan(plan, Weights(plan, self.dtype, CPU))
        return GraphedForward(fused, state, capacity, CPU), state


def use_interpreter():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        """It keeps scalars in arrays of one element, which `int` refuses from NumPy 2.4 on."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def interpret(build, dtype, *schedule):
    return exercise(KernelsOnCpu(dtype), build, *schedule)


def compile_for_hopper(build, dtype):
    """Compiles what the plan launches, and runs none of it. Gives names, code and shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    from shunter.backends.torch.kernels import launch

    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    compiled = set()

    def compile_only(kernel, grid):
        return lambda *arguments, **rest: compiled.add(kernel.warmup(*arguments, grid=grid, **rest))

    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(launch, "starts_early", lambda: True),
    ):
        exercise(KernelsOnCpu(dtype), build)
    return [(each.name, each.asm["cubin"], each.metadata.shared) for each in compiled]
