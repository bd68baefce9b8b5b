"""A request while it is inside the engine."""

from array import array
from hashlib import blake2b

from shunter.backends.step import (
    BLOCK_SIZE,
    ImageSpan,
    Logprobs,
    Readout,
    SamplingMetadata,
    Segment,
)
from shunter.engine.hashing import block_key, scope_key
from shunter.engine.request import Listener, ProgressListener, Request
from shunter.plan import Floats


class Sequence:
    """Three indices into `tokens` say where it stands: origin <= computed <= len(tokens).

    State exists for `tokens[origin:computed]`. Rows from `unread` on have yet to be read out, so
    they must be computed even if the cache holds them.
    """

    def __init__(
        self, request: Request, listener: Listener, on_progress: ProgressListener | None = None
    ) -> None:
        self.request = request
        self.adapter = request.adapter
        self.listener = listener
        self.on_progress = on_progress
        self.tokens = array("i", request.prompt)
        self.prompt_length = len(self.tokens)
        self.images = [
            ImageSpan(span.start, span.stop, media.columns)
            for media in request.media
            for span in media.spans
        ]
        self.origin = 0
        self.computed = 0
        if request.readout is not Readout.TOKENS:
            self.unread = request.readout_from
        else:
            self.unread = 0 if request.score_prompt else self.prompt_length - 1
        self.metadata = SamplingMetadata(
            request.sampling,
            key=_random_key(request.seed, request.choice),
            prompt_length=self.prompt_length,
            banned=tuple(sorted(request.stop_tokens)),
            banned_until=self.prompt_length + request.min_tokens,
        )

        self.blocks = array("i")
        self.window_blocks = array("i")
        self.slot = 0
        self.complete = 0
        """How many blocks the cache knows to be computed to their ends."""
        self.reserved = 0
        """Every kind of state has room for the tokens before this index."""
        self.branch_points: list[int] = []
        """Where later requests may branch off, in blocks and in order."""
        shared = request.branches[0] if request.branches else self.prompt_length - 1 - BLOCK_SIZE
        self.shared_blocks = shared // BLOCK_SIZE
        """What other conversations may open with too: if it is not told, all but its end."""
        self.own_snapshots: set[bytes] = set()
        """The keys of those that its conversation's next turn supersedes."""
        self.last_snapshot = 0
        """In blocks."""
        self.rolling_snapshot = b""
        """The key of the newest snapshot, unless that lies at a branch point."""
        self.staged_snapshots: dict[int, int] = {}
        """For the branch points within its present chunk, the slots that the step is to fill."""
        self._keys: list[bytes] = []

        self.drafted = 0
        """How many of `tokens`, at their end, are guesses. There are none between steps."""
        self.cancelled = array("i", [0])
        """Set from any thread, but only after the command that will end it has been posted."""
        self.finished = False
        self.error: str | None = None
        self.cached_tokens = 0
        self.started = 0.0
        self.reported = -1
        """How many tokens of the prompt have been reported as read."""
        self.logged = 0.0
        """When its progress was last logged."""
        self.steps = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.rows: list[Floats] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def gap(self) -> int:
        """Tokens known but not computed."""
        return len(self.tokens) - self.computed

    def segment(self, count: int) -> Segment:
        """For its next `count` rows."""
        end = self.computed + count
        return Segment(
            self.tokens,
            self.computed,
            count,
            max(0, end - max(self.computed, self.unread)),
            self.blocks,
            self.metadata,
            self.request.readout,
            self.origin,
            self.slot,
            self.window_blocks,
            images=self.images,
            adapter=self.adapter,
            second_text=self.request.second_text,
        )

    def shadow(self, metadata: SamplingMetadata) -> "Sequence":
        """The same tokens, now and as they change, for another model to compute."""
        shadow = Sequence(self.request, self.listener)
        shadow.tokens, shadow.unread, shadow.metadata = self.tokens, len(self.tokens) - 1, metadata
        shadow.adapter = None
        return shadow

    def add_guess(self, token: int) -> None:
        self.tokens.append(token)
        self.drafted += 1

    def take_back_draft(self) -> "array[int]":
        known = len(self.tokens) - self.drafted
        draft = self.tokens[known:]
        del self.tokens[known:]
        self.drafted = 0
        return draft

    def keys(self, count: int) -> list[bytes]:
        """The cache keys of the first `count` blocks at least. The tokens must fill them."""
        keys = self._keys
        adapter = self.adapter.digest if self.adapter else b""
        for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
            parent = keys[-1] if keys else scope_key(self.request.scope, adapter)
            end = start + BLOCK_SIZE
            media = b"".join(
                item.digest + span.start.to_bytes(4) + span.stop.to_bytes(4)
                for item in self.request.media
                for span in item.spans
                if span.start < end and start < span.stop
            )
            keys.append(block_key(parent, self.tokens[start:end], media))
        return keys


def _random_key(seed: int, choice: int) -> int:
    return int.from_bytes(blake2b(f"{seed:x} {choice}".encode(), digest_size=8).digest())
