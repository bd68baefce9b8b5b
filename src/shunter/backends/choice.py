"""Picks the back end for a plan."""

from shunter.backends.base import Backend
from shunter.plan import Plan
from shunter.settings import BackendChoice, Settings


def choose_backend(settings: Settings, plan: Plan) -> Backend:
    if settings.backend is BackendChoice.TORCH:
        from shunter.backends.torch import TorchBackend

        return TorchBackend(settings)
    from shunter.backends.cpu import CpuBackend

    return CpuBackend(settings)
