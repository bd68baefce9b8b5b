"""JSON Schema as people and libraries write it, restated in the part that llguidance enforces."""

from shunter.generation.schemas.faults import faults
from shunter.generation.schemas.restating import Restater

__all__ = ["Restater", "faults"]
