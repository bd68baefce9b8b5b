"""A prompt as the policies see it: a length, and the keys of its blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from hashlib import blake2b
from typing import Literal

import orjson

from shunter.backends.step import BLOCK_SIZE
from shunter.errors import RequestError
from shunter.protocols import PROMPT_FIELDS
from shunter.router.request import UpstreamRequest

BYTES_PER_TOKEN = 4
MAX_PROMPT_BLOCKS = 1 << 14
"""A prompt is matched by its first 262,144 tokens."""

_ENCODED_FILE = re.compile(rb'"(?:data:[^,"]{0,64},)?[\w+/\\-]{256}[^"]*"')
"""Base64 in either alphabet, perhaps with escaped line breaks."""


class Keyspace(Enum):
    SHUNTER = auto()
    """Our engines' own hashes, cache scope included."""
    TOKENS = auto()
    """Hashes of the tokens and the salt, which can be derived from any publisher's events."""
    TEXT = auto()
    """Hashes of the request's text. No event speaks of these."""


Source = Literal["tokenizer", "engine", "text", "unread"]


@dataclass(frozen=True, slots=True)
class HashedPrompt:
    tokens: int
    keys: Sequence[int] = ()
    keyspace: Keyspace = Keyspace.TEXT
    source: Source = "unread"
    """Who made the tokens: the router's tokenizer, an engine's `/tokenize`, or nobody."""


def hash_text(request: UpstreamRequest) -> HashedPrompt:
    """Needs no tokenizer: requests that open with the same JSON open with the same tokens."""
    body = request.body
    text = orjson.dumps([body[name] for name in PROMPT_FIELDS if name in body])
    text = _ENCODED_FILE.sub(lambda file: blake2b(file[0]).digest(), text)
    # A caller is told the predicted hit, so a match across scopes would confirm another's prompt.
    try:
        chain = blake2b(request.scope(), digest_size=8)
    except RequestError:
        return HashedPrompt(len(text) // BYTES_PER_TOKEN, source="text")
    step, keys = BLOCK_SIZE * BYTES_PER_TOKEN, []
    for end in range(step, min(len(text), step * MAX_PROMPT_BLOCKS) + 1, step):
        chain.update(text[end - step : end])
        keys.append(int.from_bytes(chain.digest()))
    return HashedPrompt(len(text) // BYTES_PER_TOKEN, keys, Keyspace.TEXT, "text")
