"""The bytes of a message: a topic, a sequence number, and msgpack `[time, events, rank]`."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent

END_OF_REPLAY = -1
MAX_MESSAGE_BYTES = 64 << 20

# Older publishers send an event as an array: its type, then these fields in this order.
_FIELDS = {
    "BlockStored": (
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
    ),
    "BlockRemoved": ("block_hashes", "medium"),
    "AllBlocksCleared": (),
}
_WORKING_MEDIUM = "GPU"
"""vLLM's name for the memory that attention reads, on any device. Others are offloaded copies."""


class MalformedEventsError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class SaltedBlocksStored(BlocksStored):
    """The start of a vLLM request that had a `cache_salt`."""

    salt: str


def pack_number(number: int) -> bytes:
    return number.to_bytes(8, signed=True)


def unpack_number(frame: bytes) -> int:
    if len(frame) != 8:
        raise MalformedEventsError("a sequence number must have 8 bytes")
    return int.from_bytes(frame, signed=True)


def encode(events: Iterable[CacheEvent]) -> bytes:
    return bytes(msgpack.packb([time.time(), [_as_map(event) for event in events], 0]))


def decode(payload: bytes) -> list[CacheEvent]:
    """Reads both encodings, and skips events of unknown types and of other media."""
    try:
        batch = msgpack.unpackb(payload)
    except (ValueError, msgpack.UnpackException) as error:
        raise MalformedEventsError(f"not msgpack: {error!r}") from None
    if not isinstance(batch, list) or len(batch) < 2 or not isinstance(batch[1], list):
        raise MalformedEventsError("a batch must be [time, events, rank]")
    return [event for item in batch[1] if (event := _read_event(_named_fields(item)))]


def _as_map(event: CacheEvent) -> dict[str, Any]:
    match event:
        case BlocksStored(hashes, parent, tokens):
            kind = "BlockStored"
            values: Sequence[object] = (
                hashes,
                parent,
                tokens,
                BLOCK_SIZE,
                None,
                _WORKING_MEDIUM,
                None,
            )
        case BlocksRemoved(hashes):
            kind, values = "BlockRemoved", (hashes, _WORKING_MEDIUM)
        case CacheCleared():
            kind, values = "AllBlocksCleared", ()
    return {"type": kind, **dict(zip(_FIELDS[kind], values, strict=False))}


def _named_fields(item: object) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    if isinstance(item, list) and item and isinstance(item[0], str):
        return {"type": item[0], **dict(zip(_FIELDS.get(item[0], ()), item[1:], strict=False))}
    raise MalformedEventsError("an event must be a map, or an array led by its type")


def _read_event(fields: dict[str, Any]) -> CacheEvent | None:
    if fields.get("medium") not in (None, _WORKING_MEDIUM):
        return None
    match fields.get("type"):
        case "BlockStored":
            return _read_stored(fields)
        case "BlockRemoved":
            return BlocksRemoved(_read_hashes(fields))
        case "AllBlocksCleared":
            return CacheCleared()
    return None


def _read_stored(fields: dict[str, Any]) -> BlocksStored:
    hashes, tokens = _read_hashes(fields), fields.get("token_ids")
    if not isinstance(tokens, list) or not all(type(t) is int and 0 <= t < 2**31 for t in tokens):
        raise MalformedEventsError("token_ids must be a list of token ids")
    if (parent := fields.get("parent_block_hash")) is not None:
        return BlocksStored(hashes, _read_hash(parent), tokens)
    # The first block's extra keys are an adapter's name, pairs for images, then the salt.
    match fields.get("extra_keys"):
        case [[*_, str(salt)], *_] if salt != fields.get("lora_name"):
            return SaltedBlocksStored(hashes, None, tokens, salt)
    return BlocksStored(hashes, None, tokens)


def _read_hashes(fields: dict[str, Any]) -> list[int]:
    hashes = fields.get("block_hashes")
    if not isinstance(hashes, list):
        raise MalformedEventsError("block_hashes must be a list")
    return [_read_hash(value) for value in hashes]


def _read_hash(value: object) -> int:
    if isinstance(value, bytes):
        return int.from_bytes(value[-8:])
    if type(value) is not int:
        raise MalformedEventsError("a block's hash must be an integer or bytes")
    return value
