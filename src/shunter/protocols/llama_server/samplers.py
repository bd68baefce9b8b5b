"""`samplers`: llama-server's list of the samplers that are on."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from shunter.errors import unsupported
from shunter.sampling import Sampling

MAX_SAMPLERS = 64

_ORDERED = {
    "top_k": "top_k",
    "typ_p": "typical_p",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temperature",
}
"""llama-server's default order, without those that are off or refused. Each has its field."""
USUAL = ("penalties", *_ORDERED)
_LETTERS = dict(zip("ekypmti", (*USUAL, "infill"), strict=True))
_SPELLINGS = {name.replace("_", ""): name for name in _LETTERS.values()} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}


def _listed(value: object) -> object:
    """A string has a letter for each, or else names between semicolons, as the flag has."""
    if not isinstance(value, str):
        return value
    text = value[: MAX_SAMPLERS * 16]
    return text.split(";") if ";" in text else [_LETTERS.get(letter, letter) for letter in text]


def _canonical(name: str) -> str:
    return _SPELLINGS.get(re.sub("[-_]", "", name.lower()), name)


_Names = Annotated[
    list[Annotated[str, Field(max_length=64), AfterValidator(_canonical)]],
    Field(max_length=MAX_SAMPLERS, fail_fast=True),
]
Samplers = Annotated[_Names, BeforeValidator(_listed, json_schema_input_type=str | _Names)]


def switched_off(samplers: Sequence[str]) -> dict[str, float]:
    """The values of request fields that turn off those which are left out."""
    off: dict[str, float] = {} if "penalties" in samplers else {"repeat_last_n": 0}
    if "infill" in samplers:
        return off | {"temperature": 0}
    listed = [each for each in samplers if each in _ORDERED]
    if listed != [each for each in _ORDERED if each in listed]:
        raise unsupported("samplers", f"their order must be {', '.join(_ORDERED)}")
    unlisted = (field for sampler, field in _ORDERED.items() if sampler not in listed)
    return off | {field: Sampling.model_fields[field].default for field in unlisted}
