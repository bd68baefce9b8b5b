"""What `LLM` returns for a prompt or a conversation: whole, or in the chunks of a stream."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from shunter.chat import ContextMetrics
from shunter.chat.markup import Kind
from shunter.generation import Choice, Generation, Score
from shunter.protocols.openai.chat import ReplyCall, finish_reason, whole_message
from shunter.validation import Json


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[Score]
    """Empty unless asked for. With `echo`, those of the prompt come first."""
    reasoning: str = ""
    """What the model thought before a chat's answer. It is not part of `text`."""
    tool_calls: list[ReplyCall] = field(default_factory=list)
    """As the HTTP API gives them."""

    @property
    def message(self) -> Json:
        """The answer, to be appended to its conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        given = {name: value for name, value in extras.items() if value}
        return {"role": "assistant", "content": self.text, **given}


@dataclass(frozen=True, slots=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Completion]
    """One for each of the `n` choices."""
    context: ContextMetrics | None
    """How a conversation was fitted into the window."""
    dropped_characters: int | None = None
    """How many of the prompt's the vocabulary could not spell. None if it can spell anything."""
    omitted_attachments: int = 0
    """Images and files of earlier messages that the model could not read."""

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def tool_calls(self) -> list[ReplyCall]:
        return self.outputs[0].tool_calls

    @property
    def message(self) -> Json:
        return self.outputs[0].message


@dataclass(frozen=True, slots=True)
class Chunk:
    """What a token adds to one choice of a stream."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[Score] = ()
    result: Result | None = None
    """In the last chunk, which adds nothing: all of the answer, with any tool calls."""


def result_of(generation: Generation, custom_tools: Collection[str]) -> Result:
    """For a generation of one prompt that has finished."""
    (prompt,) = generation.prompts
    return Result(
        prompt.tokens,
        [_completion(choice, custom_tools) for choice in generation.choices],
        prompt.context,
        prompt.dropped_characters,
        prompt.omitted_attachments,
    )


def chunks_of(generation: Generation, custom_tools: Collection[str]) -> Iterator[Chunk]:
    for delta in generation.run():
        text, thought = (delta.text * (delta.kind is kind) for kind in (Kind.TEXT, Kind.REASONING))
        if text or thought or delta.scores:
            yield Chunk(delta.choice, text, thought, delta.scores)
    yield Chunk(result=result_of(generation, custom_tools))


def _completion(choice: Choice, custom_tools: Collection[str]) -> Completion:
    message = whole_message(choice, custom_tools)
    return Completion(
        choice.text,
        choice.tokens,
        str(finish_reason(choice)),
        choice.scores,
        message.get("reasoning", ""),
        message.get("tool_calls", []),
    )
