"""The native back end: a plan is handed to C++ once, and each step is then one call."""

from shunter.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
