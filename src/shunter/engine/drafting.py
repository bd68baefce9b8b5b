"""Guesses the next tokens from an earlier place where the text ran the same way.

A guess only ever saves time: the model draws every token as it would have anyway, and a guessed
row is kept only if the draw before it agreed.
"""

from array import array

MIN_MATCH = 3
MAX_PAUSE = 32


class NgramProposer:
    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._end_of: dict[tuple[int, ...], int] = {}
        """Where each run of `MIN_MATCH` tokens last ended."""
        self._indexed = MIN_MATCH
        self._pause = 0
        self._resume_at = 0

    def propose(self, limit: int) -> "array[int]":
        tokens, known = self._tokens, len(self._tokens)
        if known < self._resume_at:
            return array("i")
        for end in range(self._indexed, known):
            self._end_of[tuple(tokens[end - MIN_MATCH : end])] = end
        self._indexed = max(self._indexed, known)
        source = self._end_of.get(tuple(tokens[-MIN_MATCH:]))
        if source is None:
            return array("i")
        # The longer the two places have agreed, the further they are likely to go on agreeing.
        match = MIN_MATCH
        while (
            match <= limit and match < source and tokens[source - match - 1] == tokens[-match - 1]
        ):
            match += 1
        return tokens[source : source + min(limit, match - 1)]

    def learn(self, accepted: int) -> None:
        """Each miss in a row doubles the number of tokens to sit out, which starts at one."""
        self._pause = 0 if accepted else min(2 * self._pause + 1, MAX_PAUSE)
        self._resume_at = len(self._tokens) + self._pause
