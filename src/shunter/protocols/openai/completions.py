"""`/v1/completions`: raw prompts, never shortened."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from typing_extensions import TypedDict

from shunter.chat.spelling import Spellings
from shunter.engine import Finish
from shunter.generation import Delta, Generation, RawRequest, Score
from shunter.generation.options import TopCount
from shunter.protocols.openai.common import (
    Envelope,
    OpenAIRequest,
    OpenAIWriter,
    prompt_report,
    usage_report,
)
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
        spellings = generation.choices[delta.choice].spellings
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": _logprobs(delta.scores, spellings) if delta.scores else None,
            "finish_reason": delta.finish,
        }


class FrameWriter(CompletionWriter):
    """For vllm-i64's WebSocket, where an answer's last frame says so and has the totals."""

    _finished = 0

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            frame = self.heading("text_completion.chunk")
            frame["choices"] = [self.whole_choice(generation, delta)]
            self._finished += delta.finish is not None
            if self._finished == len(generation.choices):
                frame |= {"done": True, "usage": usage_report(generation)} | prompt_report(
                    generation
                )
            yield frame


def _logprobs(scores: Sequence[Score], spellings: Spellings) -> TextLogprobs:
    return TextLogprobs(
        tokens=(spellings.label(score.token) for score in scores),
        token_logprobs=(score.logprob for score in scores),
        top_logprobs=(_alternatives(score, spellings) for score in scores),
        text_offset=(score.offset for score in scores),
    )


def _alternatives(score: Score, spellings: Spellings) -> dict[str, float] | None:
    """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier shows."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for token, logprob in (*score.top, (score.token, score.logprob)):
        alternatives.setdefault(spellings.label(token), logprob)
    return alternatives
