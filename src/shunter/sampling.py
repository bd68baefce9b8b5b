"""The sampler's options: one type from the request to the kernels.

A new option is a field here. It also needs its name and its arithmetic in csrc/sampler.h and
csrc/sampler.cpp, and its arithmetic in backends/torch/sampler.py.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from shunter.validation import Input

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 16_384

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

BAN = -100
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=BAN, le=100)]
_Biases = Annotated[
    dict[int, _Bias],
    Field(max_length=MAX_LISTED_TOKENS, fail_fast=True),
]
_SentBiases = dict[int, _Bias | Literal[False]] | list[tuple[int, _Bias | Literal[False]]]


def _as_biases(biases: object) -> object:
    """llama-server also takes pairs, and false for a token that is never to be drawn."""
    if isinstance(biases, list):
        try:
            biases = dict(biases)
        except (TypeError, ValueError):
            raise ValueError("a list must hold pairs of a token id and a bias") from None
    if isinstance(biases, dict):
        return {token: BAN if bias is False else bias for token, bias in biases.items()}
    return biases


class Sampling(Input):
    """How logits become a token. In this order:

    1. `repetition_penalty` divides the positive logits, and multiplies the others, of tokens in
       the prompt or the output. The other two penalties count the output alone.
    2. `logit_bias` is added, and banned or masked tokens are removed.
    3. At temperature 0 the highest logit wins, the lower id on a tie.
    4. Otherwise logits are divided by the temperature and filtered by `top_k` (ties stay),
       `min_p`, `typical_p` and `top_p`, each on the renormalised survivors. The last two rank
       ties by id, and keep a token if the mass ranked before it is below their threshold. The
       first in rank always stays.
    5. The survivors, in id order, divide [0, 1) by probability, and a uniform number picks one.
    """

    temperature: float = Field(default=1.0, ge=0)
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] = 0
    """0 and -1 are off."""
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    typical_p: _Share = 1.0
    repetition_penalty: float = Field(
        default=1.0, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    """Also `repeat_penalty`. It counts the prompt too; the other penalties, the output alone."""
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        _Biases, BeforeValidator(_as_biases, json_schema_input_type=_SentBiases)
    ] = Field(default={})
    logprobs: TopCount | None = None
    """How many alternatives to report for each token, from the raw model's distribution."""
