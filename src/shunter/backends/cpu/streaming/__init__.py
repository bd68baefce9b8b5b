"""Runs a plan whose experts stay on disk, and are read in mid-step as the routers choose them."""

from shunter.backends.cpu.streaming.program import StreamingProgram
from shunter.backends.cpu.streaming.shelves import transit_bytes
from shunter.backends.cpu.streaming.supply import ExpertSupply

__all__ = ["ExpertSupply", "StreamingProgram", "transit_bytes"]
