"""Picks the back end for a plan."""

from shunter.backends.base import Backend
from shunter.backends.cpu import CpuBackend
from shunter.plan import Plan
from shunter.settings import Settings


def choose_backend(settings: Settings, plan: Plan) -> Backend:
    return CpuBackend(settings)
