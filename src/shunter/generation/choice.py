"""One sequence's updates, turned into text."""

from collections.abc import Sequence
from typing import NamedTuple

from shunter.backends.step import Logprobs
from shunter.chat import Detokenizer, Prompt, StopMatcher
from shunter.chat.spelling import Spellings
from shunter.engine import Finish, Request, Update
from shunter.errors import EngineError
from shunter.generation.options import GenerationOptions


class Score(NamedTuple):
    token: int
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""
    top: Sequence[tuple[int, float]]
    """The likeliest tokens with their log-probabilities, best first."""
    offset: int
    """How many characters of the choice's text come before it."""


class Delta(NamedTuple):
    """What one token, or an echoed prompt, adds to a choice. The one that finishes adds nothing."""

    choice: int
    text: str
    scores: Sequence[Score] = ()
    finish: Finish | None = None


class Choice:
    """It ends at the token that completes a stop string, however far the engine has run ahead."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: Prompt,
        options: GenerationOptions,
        spellings: Spellings,
    ) -> None:
        self.index = index
        self.request = request
        self.prompt = prompt
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.finish: Finish | None = None
        self.latest = Update(request)
        """For its figures: cached tokens, steps and the time at which work began."""

        self._spellings = spellings
        self._scored = options.logprobs is not None
        self._owes_echo = options.echo
        self._detokenizer = Detokenizer(
            spellings,
            opens_text=prompt.opens_reply,
            skip_special_tokens=options.skip_special_tokens,
        )
        self._stops = StopMatcher(options.stop, keep_stop=options.include_stop_str_in_output)
        self._pieces: list[str] = []
        self._offset = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def absorb(self, update: Update) -> list[Delta]:
        if update.finish is Finish.ERROR:
            raise EngineError(update.error or "The engine failed")
        self.latest = update
        deltas = []
        if self._owes_echo:
            self._owes_echo = False
            deltas.append(self._echo(update.prompt_logprobs))
        for position, token in enumerate(update.tokens):
            deltas.append(self._advance(token, update.logprobs[position] if self._scored else None))
            if self._stops.stopped:
                break
        if update.finish or self._stops.stopped:
            deltas += self._end(update.finish)
        self._pieces += [delta.text for delta in deltas]
        return [delta for delta in deltas if delta.text or delta.scores or delta.finish]

    def _advance(self, token: int, logprobs: Logprobs | None) -> Delta:
        self.tokens.append(token)
        scores = [Score(token, *logprobs, self._offset)] if logprobs else []
        self.scores += scores
        text = "" if token in self.request.stop_tokens else self._detokenizer.push(token)
        self._offset += len(text)
        if len(self.tokens) > self.request.min_tokens:
            text = self._stops.push(text)
        return Delta(self.index, text, scores)

    def _end(self, finish: Finish | None) -> list[Delta]:
        held = "" if self._stops.stopped else self._stops.push(self._detokenizer.flush())
        self.finish = Finish.STOP if self._stops.stopped else finish
        return [
            Delta(self.index, held + self._stops.flush()),
            Delta(self.index, "", finish=self.finish),
        ]

    def _echo(self, logprobs: Sequence[Logprobs]) -> Delta:
        detokenizer = Detokenizer(self._spellings, opens_text=True, skip_special_tokens=False)
        pieces = [detokenizer.push(token) for token in self.prompt.tokens]
        if self._scored:
            offset = 0
            # A request that is cancelled before its prompt has been read has no scores for it.
            entries = [(None, ()), *logprobs]
            for token, piece, entry in zip(self.prompt.tokens, pieces, entries, strict=False):
                self.scores.append(Score(token, entry[0], entry[1], offset))
                offset += len(piece)
        text = self.prompt.text or "".join(pieces) + detokenizer.flush()
        self._offset = len(text)
        return Delta(self.index, text, tuple(self.scores))
