"""One sequence's updates, turned into text."""

from collections.abc import Sequence
from typing import NamedTuple

from shunter.backends.step import Logprobs
from shunter.chat import Detokenizer, Prompt
from shunter.chat.markup import Fragment, Kind, ReplyParser, merged
from shunter.chat.pieces import TokenPieces
from shunter.engine import Finish, PromptProgress, Request, Update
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
    kind: Kind = Kind.TEXT
    """What the text is. A token that adds several kinds gives a delta for each."""
    progress: PromptProgress | None = None
    """In a delta that only says how far the prompt has been read."""


class Choice:
    """It ends at the token that completes a stop string, however far the engine has run ahead."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: Prompt,
        options: GenerationOptions,
        token_pieces: TokenPieces,
    ) -> None:
        self.index = index
        self.request = request
        self.prompt = prompt
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.finish: Finish | None = None
        self.calls = 0
        self.reasoning_tokens = 0
        self.latest = Update(request)
        """It has the cached tokens, the steps and the time at which work began."""
        self.first_token_at: float | None = None
        self.updated: float | None = None
        """When it last got tokens."""

        self.token_pieces = token_pieces
        self._scored = options.logprobs is not None
        self._owes_echo = options.echo
        self._hidden = None if options.include_reasoning else Kind.REASONING
        self._detokenizer = Detokenizer(
            token_pieces,
            opens_text=prompt.opens_reply,
            skip_special_tokens=options.skip_special_tokens,
            markers=prompt.form.marker_tokens if prompt.form else (),
        )
        self._parser = prompt.form and ReplyParser(prompt.form, shaped=bool(options.shapes()))
        self._stops = options.stop_matcher()
        self._deltas: list[Delta] = []
        self._offset = 0

    @property
    def text(self) -> str:
        """Without the reasoning and the calls."""
        return "".join([delta.text for delta in self._deltas if delta.kind is Kind.TEXT])

    @property
    def fragments(self) -> list[Fragment]:
        return merged(Fragment(delta.kind, delta.text) for delta in self._deltas)

    @property
    def stop_string(self) -> str | None:
        return self._stops.stopped or None

    @property
    def was_cut(self) -> bool:
        """It did not end where the model ended it."""
        return self.finish is not Finish.STOP or self.stop_string is not None

    def absorb(self, update: Update) -> list[Delta]:
        if update.finish is Finish.ERROR:
            raise EngineError(update.error or "The engine failed")
        self.latest = update
        deltas = []
        if self._owes_echo:
            self._owes_echo = False
            deltas.append(self._echo(update.prompt_logprobs))
        for position, token in enumerate(update.tokens):
            deltas += self._advance(token, update.logprobs[position] if self._scored else None)
            if self._stops.stopped:
                break
        if update.finish or self._stops.stopped:
            deltas += self._end(update.finish)
        self._deltas += deltas
        return [delta for delta in deltas if delta.text or delta.scores or delta.finish]

    def _advance(self, token: int, logprobs: Logprobs | None) -> list[Delta]:
        self.tokens.append(token)
        scores = [Score(token, *logprobs, self._offset)] if logprobs else []
        self.scores += scores
        text = "" if token in self.request.stop_tokens else self._detokenizer.push(token)
        self._offset += len(text)
        fragments = self._parser.push(text) if self._parser else [Fragment(Kind.TEXT, text)]
        self.reasoning_tokens += bool(self._parser and self._parser.is_reasoning)
        if len(self.tokens) > self.request.min_tokens:
            fragments = self._until_stop(fragments)
        deltas = self._as_deltas(fragments) or [Delta(self.index, "")]
        return [deltas[0]._replace(scores=scores), *deltas[1:]]

    def _until_stop(self, fragments: Sequence[Fragment]) -> list[Fragment]:
        """Stop strings match the answer's text alone, and not across a thought or a call."""
        passed = []
        for fragment in fragments:
            if fragment.kind is Kind.TEXT:
                passed.append(Fragment(Kind.TEXT, self._stops.push(fragment.text)))
            else:
                passed += [Fragment(Kind.TEXT, self._stops.flush()), fragment]
            if self._stops.stopped:
                break
        return passed

    def _as_deltas(self, fragments: Sequence[Fragment]) -> list[Delta]:
        self.calls += sum(fragment.kind is Kind.CALL for fragment in fragments)
        shown = (fragment for fragment in fragments if fragment.kind is not self._hidden)
        return [Delta(self.index, text, kind=kind) for kind, text in merged(shown)]

    def _end(self, finish: Finish | None) -> list[Delta]:
        fragments = []
        if not self._stops.stopped:
            fragments = [Fragment(Kind.TEXT, rest := self._detokenizer.flush())]
            if self._parser:
                fragments = self._parser.push(rest) + self._parser.finish(
                    cut=finish is not Finish.STOP
                )
            fragments = [*self._until_stop(fragments), Fragment(Kind.TEXT, self._stops.flush())]
        self.finish = Finish.STOP if self._stops.stopped else finish
        return [*self._as_deltas(fragments), Delta(self.index, "", finish=self.finish)]

    def _echo(self, logprobs: Sequence[Logprobs]) -> Delta:
        detokenizer = Detokenizer(self.token_pieces, opens_text=True, skip_special_tokens=False)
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
