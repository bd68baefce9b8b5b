"""The keys of the prefix cache. A router computes the same ones to predict hits."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from shunter.backends.step import BLOCK_SIZE


def scope_key(scope: bytes, adapter: bytes = b"") -> bytes:
    """The parent of a sequence's first block. `adapter` is the digest of one, if it has one."""
    return blake2b(scope, digest_size=16, key=adapter, person=b"scope").digest()


def block_key(parent: bytes, tokens: "array[int]", media: bytes = b"") -> bytes:
    """Names a block and all before it. At 128 bits, nobody can make two prefixes share a key."""
    return blake2b(parent + tokens.tobytes() + media, digest_size=16).digest()


def short_hash(key: bytes) -> int:
    """The 64 bits of a key that cache events carry."""
    return int.from_bytes(key[:8], "little")


def prompt_hashes(prompt: Sequence[int], scope: bytes, adapter: bytes = b"") -> list[int]:
    """The short hash of each whole block of a prompt without media."""
    tokens, key, hashes = array("i", prompt), scope_key(scope, adapter), []
    for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
        key = block_key(key, tokens[end - BLOCK_SIZE : end])
        hashes.append(short_hash(key))
    return hashes
