"""Picks the back end for a plan, and says why. PyTorch is imported only if it will be of use."""

import ctypes
import logging
from importlib.util import find_spec

from shunter.backends.base import Backend, Capacity
from shunter.backends.cpu import CpuBackend
from shunter.errors import LoadError
from shunter.plan import Plan
from shunter.settings import BackendChoice, Quantization, Settings

log = logging.getLogger(__name__)

_INSTALL = "pip install 'shunter[cuda]'"


class _UnusableGpuError(Exception):
    """There is a GPU, but it cannot serve this model. The message says why."""


def choose_backend(settings: Settings, plan: Plan, capacity: Capacity) -> Backend:
    try:
        backend, reason = _choose(settings, plan, capacity)
    except _UnusableGpuError as error:
        backend = CpuBackend(settings)
        log.warning("Back end: %s, not the NVIDIA GPU, because %s", backend.description, error)
        return backend
    log.info("Back end: %s, because %s", backend.description, reason)
    if not isinstance(backend, CpuBackend):
        if settings.quantization is not Quantization.NONE:
            log.warning("--quantization has no effect on the torch back end")
        if settings.streaming.forced:
            log.warning("--moe-stream has no effect on the torch back end")
    return backend


def count_gpus() -> int:
    """Asks NVIDIA's driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _choose(settings: Settings, plan: Plan, capacity: Capacity) -> tuple[Backend, str]:
    if settings.backend is BackendChoice.CPU:
        return CpuBackend(settings), "of --backend cpu"
    if settings.backend is BackendChoice.AUTO and settings.streaming.forced:
        return CpuBackend(settings), "only it streams experts"
    if count_gpus():
        return _on_gpu(settings, plan, capacity), "an NVIDIA GPU is visible"
    if settings.backend is BackendChoice.AUTO:
        return CpuBackend(settings), "no NVIDIA GPU is visible"
    if not find_spec("torch"):
        raise LoadError(f"--backend torch needs PyTorch: {_INSTALL}")
    from shunter.backends.torch.plain import PlainBackend

    return PlainBackend(settings), "of --backend torch, with no NVIDIA GPU visible"


def _on_gpu(settings: Settings, plan: Plan, capacity: Capacity) -> Backend:
    if not (find_spec("torch") and find_spec("triton")):
        raise _UnusableGpuError(f"the cuda extra is not installed: {_INSTALL}")
    import torch

    if not torch.cuda.is_available():
        raise _UnusableGpuError(
            f"PyTorch {torch.__version__} cannot reach it: install a build for this CUDA driver"
        )
    from shunter.backends.torch import cuda

    if obstacle := cuda.obstacle():
        raise _UnusableGpuError(obstacle)
    backend = cuda.CudaBackend(settings)
    if shortfall := backend.shortfall(plan, capacity):
        raise _UnusableGpuError(shortfall)
    return backend
