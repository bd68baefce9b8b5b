"""Picks the back end for a plan, and says why. PyTorch is imported only if it will be of use."""

import ctypes
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeVar

from shunter.backends.agreement import CheckedBackend
from shunter.backends.base import Backend
from shunter.backends.cpu import CpuBackend
from shunter.backends.limits import Limits
from shunter.errors import LoadError
from shunter.plan import Plan
from shunter.settings import BackendChoice, Settings

log = logging.getLogger(__name__)

_INSTALL = "pip install 'shunter[cuda]'"

_Loaded = TypeVar("_Loaded")


class _UnusableGpuError(Exception):
    """There is a GPU, but it cannot serve this model. The message says why."""


def load_on_best_backend(
    settings: Settings, plan: Plan, limits: Limits, load: Callable[[Backend], _Loaded]
) -> tuple[Backend, _Loaded]:
    """Under `--backend auto`, whatever goes wrong on the GPU leaves the work to the CPU."""
    backend = choose_backend(settings, plan, limits)
    if isinstance(backend, CpuBackend) or not count_gpus():
        return backend, load(backend)
    checked = CheckedBackend(backend, settings)
    if settings.backend is not BackendChoice.AUTO:
        return backend, load(checked)
    try:
        return backend, load(checked)
    except Exception as error:  # PyTorch, Triton and the driver each fail in their own ways.
        reason = f"loading the model there failed ({_summary(error)})"
    # Only here has the traceback let go of what was loaded.
    from shunter.backends.torch import cuda

    cuda.release_memory()
    backend = _fall_back(settings, reason)
    return backend, load(backend)


def choose_backend(settings: Settings, plan: Plan, limits: Limits) -> Backend:
    if settings.backend is BackendChoice.CPU:
        return _chosen(CpuBackend(settings), "of --backend cpu")
    if settings.backend is BackendChoice.AUTO and settings.streaming.forced:
        return _chosen(CpuBackend(settings), "only it streams experts")
    if settings.uses_adapters:
        if settings.backend is BackendChoice.TORCH:
            raise LoadError("the torch back end applies no adapters: leave --backend torch out")
        return _chosen(CpuBackend(settings), "only it applies adapters")
    if count_gpus():
        return _prefer_gpu(settings, plan, limits)
    if settings.backend is BackendChoice.AUTO:
        return _chosen(CpuBackend(settings), "no NVIDIA GPU is visible")
    if not find_spec("torch"):
        raise LoadError(f"--backend torch needs PyTorch: {_INSTALL}")
    from shunter.backends.torch.plain import PlainBackend

    return _chosen(PlainBackend(settings), "of --backend torch, with no NVIDIA GPU visible")


def count_gpus() -> int:
    """Asks NVIDIA's driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _prefer_gpu(settings: Settings, plan: Plan, limits: Limits) -> Backend:
    try:
        backend = _on_gpu(settings, plan, limits)
    except _UnusableGpuError as error:
        return _fall_back(settings, str(error))
    except Exception as error:  # Such as a Triton that is too old to import the kernels.
        return _fall_back(settings, f"PyTorch or Triton did not start ({_summary(error)})")
    _chosen(backend, "an NVIDIA GPU is visible")
    log.warning(
        "The CUDA back end is unproven: it has never been tested on a real GPU. "
        "--backend cpu avoids it"
    )
    return backend


def _on_gpu(settings: Settings, plan: Plan, limits: Limits) -> Backend:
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
    if shortfall := backend.shortfall(plan, limits):
        raise _UnusableGpuError(shortfall)
    return backend


def _chosen(backend: Backend, reason: str) -> Backend:
    log.info("Back end: %s, because %s", backend.description, reason)
    return backend


def _fall_back(settings: Settings, reason: str) -> Backend:
    backend = CpuBackend(settings)
    log.warning("Back end: %s, not the NVIDIA GPU, because %s", backend.description, reason)
    return backend


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, LoadError) else f"{type(error).__name__}: {first_line}"
