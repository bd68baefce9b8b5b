"""The bounds within which the scheduler works."""

from dataclasses import dataclass

SNAPSHOTS = 8
"""Recurrent states kept for prefix hits. One can be tens of megabytes, so there are few."""


@dataclass(frozen=True, slots=True)
class Limits:
    context: int
    """Positions in one sequence."""
    rows: int
    """Tokens in one step."""
    sequences: int
    """Sequences that run together."""
    queue: int
    """Sequences that may wait."""
    prefix_caching: bool = True
    draft: int = 0
    """The most tokens to draft at once; 0 turns speculation off."""
    slides: bool = False
    recurrent: bool = False
    bidirectional: bool = False

    @property
    def slots(self) -> int:
        if not self.recurrent:
            return 0
        return self.sequences + (SNAPSHOTS if self.prefix_caching else 0)
