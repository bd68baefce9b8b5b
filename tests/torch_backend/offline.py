"""The CUDA back end without a GPU. Triton settles its mode on import, so a job needs a process."""

import os
from array import array
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from shunter.backends.agreement import CheckedBackend
from shunter.plan import Plan, Tensor, ops
from shunter.settings import Precision, Settings
from tests.torch_backend.plans import LIMITS, VOCABULARY
from tests.torch_backend.steps import exercise, sequence


class Graph:
    """Stands in for a CUDA graph: it reads the memory that it read, and fills what it filled."""

    def replay(self):
        again = self.plan.run(replace(self.step, values={}))
        for recorded, fresh in zip(self.hidden, again, strict=True):
            if recorded is not None:
                recorded.copy_(fresh)


@contextmanager
def recording(graph, pool, capture_error_mode):
    from shunter.backends.torch.fused import FusedPlan

    run = FusedPlan.run

    def noted(plan, step):
        graph.plan, graph.step, graph.hidden = plan, step, run(plan, step)
        return graph.hidden

    with mock.patch.object(FusedPlan, "run", noted):
        yield


def unwritten(shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype)


@contextmanager
def cuda_backend(dtype):
    """On tensors in ordinary memory. State that is read before it has been written is NaN."""
    from shunter.backends.torch import cuda, graphs, state

    answers = {
        "get_device_name": lambda: "none",
        "mem_get_info": lambda: (1 << 30, 1 << 30),
        "graph_pool_handle": lambda: None,
        "CUDAGraph": Graph,
        "graph": recording,
    }
    with (
        mock.patch.multiple(torch.cuda, **answers),
        mock.patch.object(cuda, "_GPU", torch.device("cpu")),
        mock.patch.object(graphs, "_BUCKETS", (4,)),
        mock.patch.object(state, "torch", mock.Mock(empty=unwritten, float32=torch.float32)),
    ):
        yield cuda.CudaBackend(Settings("", dtype=Precision(dtype)))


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
    with cuda_backend(dtype) as backend:
        return exercise(backend, build, *schedule)


def load_checked(build, dtype):
    with cuda_backend(dtype) as backend:
        checked = CheckedBackend(backend, Settings("", dtype=Precision(dtype)))
        return checked.load(build(), LIMITS).blocks


def overflow_one_key():
    """The errors of two sequences. Every query scores the second one's last key at -infinity."""
    table = np.ones((VOCABULARY, 16))
    table[7, 0] = 1000
    x = ops.Embed(Tensor.of(table))
    plan = Plan(ops.Attention(x * -1e-3, x * 100.0, x, 16, 1.0), Tensor.of(table))
    segments = [sequence(3, slot) for slot in range(2)]
    for segment, last in zip(segments, (6, 7), strict=True):
        segment.tokens, segment.outputs = array("i", [1, 2, last]), 0
    with cuda_backend("float16") as backend:
        return [outcome.error for outcome in backend.load(plan, LIMITS).run(segments).outcomes]


def compile_for(capability, build, dtype):
    """Compiles what the plan launches, and runs none of it. Gives names, code and shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    from shunter.backends.torch import cuda
    from shunter.backends.torch.kernels import launch

    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton keeps a target for each device.
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    compiled = set()

    def compile_only(kernel, grid):
        return lambda *arguments, **rest: compiled.add(kernel.warmup(*arguments, grid=grid, **rest))

    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(launch, "starts_early", lambda: capability >= 90),
        mock.patch.object(cuda, "_rehearse", lambda *_: None),  # Nothing is computed to check.
    ):
        interpret(build, dtype)
    return [(each.name, each.asm["cubin"], each.metadata.shared) for each in compiled]
