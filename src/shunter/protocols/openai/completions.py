"""`/v1/completions`: raw prompts, never shortened."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from typing_extensions import TypedDict

from shunter.chat.pieces import TokenPieces
from shunter.engine import Finish
from shunter.generation import Delta, Generation, RawRequest, Score
from shunter.protocols.openai.common import (
    Envelope,
    OpenAIRequest,
    OpenAIWriter,
    prompt_report,
    usage_report,
)
from shunter.sampling import TopCount
from shunter.validation import Json


class CompletionRequest(RawRequest, OpenAIRequest):
    n_probs: TopCount = 0
    """Unless it is 0, the same as `logprobs`."""

    def model_post_init(self, context: Any) -> None:
        self.logprobs = self.n_probs or self.logprobs


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float] | None]
    text_offset: Iterable[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Finish | None


class Completion(Envelope):
    choices: list[TextChoice]


class CompletionWriter(OpenAIWriter):
    document_type = event_type = "text_completion"

    def whole_choice(self, generation: Generation, delta: Delta) -> TextChoice:
        token_pieces = generation.choices[delta.choice].token_pieces
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": _logprobs(delta.scores, token_pieces) if delta.scores else None,
            "finish_reason": delta.finish,
        }


class FrameWriter(CompletionWriter):
    """For vllm-i64's WebSocket, where an answer's last frame says so and has the totals."""

    event_type = "text_completion.chunk"
    _finished = 0

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            frame = self.heading(self.event_type)
            frame["choices"] = [self.whole_choice(generation, delta)]
            self._finished += delta.finish is not None
            if self._finished == len(generation.choices):
                frame |= {"done": True, "usage": usage_report(generation)} | prompt_report(
                    generation
                )
            yield frame


def _logprobs(scores: Sequence[Score], token_pieces: TokenPieces) -> TextLogprobs:
    return TextLogprobs(
        tokens=(token_pieces.label(score.token) for score in scores),
        token_logprobs=(score.logprob for score in scores),
        top_logprobs=(_alternatives(score, token_pieces) for score in scores),
        text_offset=(score.offset for score in scores),
    )


def _alternatives(score: Score, token_pieces: TokenPieces) -> dict[str, float] | None:
    """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier shows."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for token, logprob in (*score.top, (score.token, score.logprob)):
        alternatives.setdefault(token_pieces.label(token), logprob)
    return alternatives
