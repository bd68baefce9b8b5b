"""The bounds within which a back end and the engine work, and the memory that they imply."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from shunter.backends.step import blocks_for
from shunter.plan import Plan, StateKind

SNAPSHOT_BYTES = 1 << 30
"""Snapshots grow to fill their slots, so by default those stay modest."""
LEAST_SNAPSHOTS, MOST_SNAPSHOTS = 4, 256
"""One conversation needs four: after its system text, its turn's start, its prompt and reply."""


@dataclass(frozen=True, slots=True)
class Limits:
    rows: int
    """Tokens in one step."""
    sequences: int
    """Sequences that run together."""
    context: int
    """Positions in one sequence."""
    blocks: int = 0
    """KV blocks of context, over all sequences. 0 asks the back end, which knows the memory."""
    slots: int = 0
    """Of recurrent state: one for each sequence, and the rest for snapshots."""
    queue: int = 0
    """Sequences that may wait."""
    prefix_caching: bool = True
    draft: int = 0
    """The most tokens to draft at once; 0 turns speculation off."""
    slides: bool = False
    reserved_bytes: int = 0
    """Memory that looks free, but that another program has been promised."""
    most_rows: int = 0
    """What a back end that streams experts may raise `rows` to."""
    lowers_sequences: bool = False
    """Whether a back end may run fewer, for lack of memory for their slots."""
    adds_snapshots: bool = False
    """Whether a back end is to add the slots for snapshots."""

    def with_slots_within(self, nbytes: int, slot_bytes: int) -> "Limits":
        """Settles what was left to the back end. Snapshots get up to half of the bytes."""
        if not (self.lowers_sequences or self.adds_snapshots):
            return self
        slot_bytes = max(slot_bytes, 1)  # A convolution of one tap remembers nothing.
        count, sequences = nbytes // slot_bytes, self.sequences
        snapshots = self.slots - sequences
        if self.adds_snapshots:
            most = min(count // 2, SNAPSHOT_BYTES // slot_bytes, MOST_SNAPSHOTS)
            snapshots = max(LEAST_SNAPSHOTS, most)
        if self.lowers_sequences:
            sequences = max(1, min(sequences, count - snapshots))
        settled = replace(self, lowers_sequences=False, adds_snapshots=False)
        return replace(settled, sequences=sequences, slots=sequences + snapshots)

    def pool_sizes(self, blocks: int, plan: Plan) -> dict[StateKind, int]:
        """The blocks or slots of each kind that go with `blocks` blocks of context."""
        windowed = blocks if plan.window else 0
        if plan.window and plan.full:
            # A quarter of the context, but no more bytes than the full layers have for all of it.
            widths = plan.key_widths
            share = min(blocks // 4, blocks * widths[StateKind.FULL] // widths[StateKind.WINDOWED])
            windows = max(4 * (blocks_for(plan.window) + 1), share)
            windowed = min(blocks, windows + blocks_for(self.rows))
        return {
            StateKind.FULL: blocks,
            StateKind.WINDOWED: windowed,
            StateKind.RECURRENT: self.slots,
        }


@dataclass(frozen=True, slots=True)
class Demand:
    """The bytes that a process takes to serve a model on the CPU."""

    least: int
    """With less, it is refused."""
    whole: int
    """With less, its experts are streamed or its context is less than a useful one."""
    most: int
    """It has no use for more."""


@dataclass(frozen=True, slots=True)
class KvFootprint:
    """Converts between blocks of context and the bytes of both KV pools."""

    limits: Limits
    plan: Plan
    block_bytes: dict[StateKind, int]

    def nbytes(self, blocks: int) -> int:
        sizes = self.limits.pool_sizes(blocks, self.plan)
        return sum(sizes[k] * self.block_bytes[k] for k in (StateKind.FULL, StateKind.WINDOWED))

    def blocks_within(self, nbytes: int) -> int:
        return bisect_right(range(1, 1 << 31), nbytes, key=self.nbytes)

    def ample_blocks(self, nbytes: int) -> int:
        """For a full batch as far as `nbytes` go, and for one whole context in any case."""
        sequence = blocks_for(self.limits.context)
        return max(sequence, min(sequence * self.limits.sequences, self.blocks_within(nbytes)))
