"""The fields of a request that decide how its prompt is continued."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from shunter.chat.inputs import UNLIMITED, ChatInput, InfillInput, RawInput, TokenId
from shunter.chat.stops import LineLimits, StopMatcher
from shunter.generation.shapes import ShapeOptions
from shunter.sampling import MAX_LISTED_TOKENS, Sampling
from shunter.validation import Json

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_StopList = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOP_STRINGS)
]
Stops = Annotated[
    _StopList,
    BeforeValidator(
        lambda stop: [stop] if isinstance(stop, str) else stop,
        json_schema_input_type=str | _StopList,
    ),
]
RANDOM_SEEDS = (-1, 2**32 - 1)
"""vLLM's and llama-server's."""


class GenerationOptions(Sampling, ShapeOptions):
    """A sampling field that is left out takes the model's default, or else OpenAI's."""

    can_only_read: ClassVar[bool] = False
    """Whether a limit of 0 reads the prompt into the prefix cache. Otherwise it needs `echo`."""

    model: Any = None
    """Chooses a model or an adapter. A server that can have only one does not check it."""
    repeat_last_n: int = Field(default=UNLIMITED, ge=UNLIMITED)
    """0 turns the penalties off. A number that would leave out some tokens is refused."""
    seed: Annotated[
        int | None, AfterValidator(lambda seed: None if seed in RANDOM_SEEDS else seed)
    ] = None
    """The same request with the same seed gets the same answer, bit for bit. -1 is random."""
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    thinking_token_budget: int | None = Field(
        default=None,
        ge=UNLIMITED,
        validation_alias=AliasChoices(
            "thinking_token_budget",
            "reasoning_budget_tokens",
            "thinking_budget_tokens",
            AliasPath("thinking", "budget_tokens"),
            AliasPath("reasoning", "max_tokens"),
        ),
    )
    """A thought is closed after this many tokens, so that the answer begins. -1 is no limit."""
    include_reasoning: bool = True
    """With false, a thought is left out of the reply."""
    reasoning_format: str = "auto"
    """A model that thinks refuses any but "auto" and "deepseek", which give the thought apart."""

    stop: Stops = Field(default=[], validation_alias=AliasChoices("stop", "stop_sequences"))
    """Matched in the answer's text, not in a thought or a call."""
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_LISTED_TOKENS, fail_fast=True)
    include_stop_str_in_output: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    min_tokens: int = Field(default=0, ge=0)
    """Nothing but `max_tokens` ends the answer within this many tokens."""
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    echo: bool = False
    """Begin the answer, and its log-probabilities, with the prompt."""

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        """The usual fields come first. A generated client would send any default that it saw."""
        super().amend_schema(schema)
        fields = schema["properties"]
        fields["model"]["type"] = ["string", "null"]
        for name in Sampling.model_fields:
            fields[name].pop("default", None)
        usual = (
            *schema.get("required", ()),
            "model",
            "max_tokens",
            "stream",
            *Sampling.model_fields,
        )
        schema["properties"] = {name: fields[name] for name in usual if name in fields} | fields

    @model_serializer(mode="wrap")
    def _leave_open(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A sampling field that was left out is the model's to decide, also in a copy."""
        left_out = Sampling.model_fields.keys() - self.model_fields_set
        return {name: None if name in left_out else v for name, v in serialize(self).items()}

    @property
    def has_grammar(self) -> bool:
        return bool(self.shapes())

    def stop_matcher(self) -> StopMatcher:
        return StopMatcher(self.stop, keep_stop=self.include_stop_str_in_output)


class RawRequest(RawInput, GenerationOptions):
    """Prompts to continue. Every dialect makes one of these, or one of the two below."""

    @model_validator(mode="after")
    def _check_echo(self) -> Self:
        if self.echo and self.suffix:
            raise ValueError("echo and suffix exclude each other")
        return self


class InfillRequest(InfillInput, GenerationOptions):
    can_only_read = True

    n_indent: int = Field(default=0, ge=0)
    """The answer ends before a line with fewer leading spaces or tabs."""
    t_max_predict_ms: float = 0
    """If positive, the answer ends at the first line break after so long."""

    def stop_matcher(self) -> StopMatcher:
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else math.inf
        keep_stop = self.include_stop_str_in_output
        return LineLimits(self.stop, keep_stop=keep_stop, indent=self.n_indent, seconds=seconds)


class ChatRequest(ChatInput, GenerationOptions):
    can_only_read = True

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or self.tool_use().enforced


TypedRequest = ChatRequest | InfillRequest | RawRequest
