"""The fields of a request that decide how its prompt is continued."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from shunter.backends.step import MAX_TOP_LOGPROBS
from shunter.chat.inputs import TokenId
from shunter.generation.shapes import ShapeOptions

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 16_384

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
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class GenerationOptions(ShapeOptions):
    """A sampling field that is left out takes the model's default, or else OpenAI's."""

    temperature: float | None = Field(default=None, ge=0)
    """0 always takes the likeliest token."""
    top_k: int | None = Field(default=None, ge=0)
    """0 is off."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    typical_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    """Counts the prompt and the output. The other penalties count the output alone."""
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[int, _Bias] = Field(default={}, max_length=MAX_LISTED_TOKENS, fail_fast=True)
    seed: int | None = None
    """The same request with the same seed gets the same answer, bit for bit."""
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)

    stop: Stops = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_LISTED_TOKENS, fail_fast=True)
    include_stop_str_in_output: bool = False
    min_tokens: int = Field(default=0, ge=0)
    """Nothing but `max_tokens` ends the answer within this many tokens."""
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    logprobs: TopCount | None = None
    """How many alternatives to report for each token, from the raw model's distribution."""
    echo: bool = False
    """Begin the answer, and its log-probabilities, with the prompt."""
