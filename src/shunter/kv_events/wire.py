"""The bytes of a message: a topic, a sequence number, and msgpack `[time, events, rank]`."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent

END_OF_REPLAY = -1
MAX_MESSAGE_BYTES = 64 << 20
MAX_GROUPS = 1024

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
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
        "locality",
        "ownership",
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx", "locality", "ownership"),
    "AllBlocksCleared": (),
}
_WORKING_MEDIUM = "GPU"
"""vLLM's name for the memory that attention reads, on any device. Others are offloaded copies."""


class MalformedEventsError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Stored(BlocksStored):
    """`tokens` cover a run of blocks. `hashes` leave out those that the group did not keep."""

    block_size: int = BLOCK_SIZE
    group: int = 0
    """The layers whose cache this is."""
    kind: str | None = None
    """Of those layers, by vLLM's name for it."""
    window: int | None = None
    adapter: str | None = None
    salt: str = ""
    """The request's `cache_salt`, if this has its first block."""
    media: Mapping[int, bytes] = field(default_factory=dict)
    """By place in `hashes`, the images or embeddings that a block holds in place of its tokens."""

    @property
    def skipped(self) -> int:
        return len(self.tokens) // self.block_size - len(self.hashes)


@dataclass(frozen=True, slots=True)
class Removed(BlocksRemoved):
    group: int = 0


Event = Stored | Removed | CacheCleared
"""As it is received. Other servers say more than our engines do."""


def pack_number(number: int) -> bytes:
    return number.to_bytes(8, signed=True)


def unpack_number(frame: bytes) -> int:
    if len(frame) != 8:
        raise MalformedEventsError("a sequence number must have 8 bytes")
    return int.from_bytes(frame, signed=True)


def encode(events: Iterable[CacheEvent]) -> bytes:
    return bytes(msgpack.packb([time.time(), [_as_map(event) for event in events], 0]))


def decode(payload: bytes) -> list[Event]:
    """Reads both encodings, and skips events of unknown types and of copies kept elsewhere."""
    try:
        batch = msgpack.unpackb(payload)
    except (ValueError, msgpack.UnpackException) as error:
        raise MalformedEventsError(f"not msgpack: {error!r}") from None
    match batch:
        case [_, list(items), *_] | {"events": list(items)}:
            return [event for item in items if (event := _read_event(_named_fields(item)))]
    raise MalformedEventsError("a batch must be [time, events, rank]")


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


def _read_event(fields: dict[str, Any]) -> Event | None:
    # An owner is a tier of offloaded copies.
    elsewhere = fields.get("locality") == "REMOTE" or fields.get("ownership")
    if elsewhere or fields.get("medium") not in (None, _WORKING_MEDIUM):
        return None
    match fields.get("type"):
        case "BlockStored":
            return _read_stored(fields)
        case "BlockRemoved":
            return Removed(_read_hashes(fields), _read_count(fields, "group_idx", MAX_GROUPS))
        case "AllBlocksCleared":
            return CacheCleared()
    return None


def _read_stored(fields: dict[str, Any]) -> Stored:
    """`session_id` and `lookahead_token_ids` change nothing about which prefix a block holds."""
    hashes, tokens = _read_hashes(fields), fields.get("token_ids")
    if not isinstance(tokens, list) or not all(type(t) is int and 0 <= t < 2**31 for t in tokens):
        raise MalformedEventsError("token_ids must be a list of token ids")
    size = _read_count(fields, "block_size")
    if not size or len(tokens) % size or len(tokens) < len(hashes) * size:
        raise MalformedEventsError("token_ids must fill whole blocks, and one for each hash")
    parent, kind = fields.get("parent_block_hash"), fields.get("kv_cache_spec_kind")
    adapter = fields.get("lora_name") or fields.get("lora_id")
    salt, media = _read_extra_keys(fields.get("extra_keys"), adapter)
    return Stored(
        hashes,
        None if parent is None else _read_hash(parent),
        tokens,
        block_size=size,
        group=_read_count(fields, "group_idx", MAX_GROUPS),
        kind=None if kind in (None, "unknown") else str(kind),
        window=_read_count(fields, "kv_cache_spec_sliding_window") or None,
        adapter=str(adapter) if adapter else None,
        salt=salt,
        media=media,
    )


def _read_extra_keys(by_block: object, adapter: object) -> tuple[str, dict[int, bytes]]:
    """A block's are its adapter's name, pairs for images, the salt, and a digest of embeddings."""
    salt, media = "", {}
    for index, keys in enumerate(by_block if isinstance(by_block, list) else ()):
        own = keys[bool(adapter) :] if isinstance(keys, list) else []
        salt = next((key for key in own if isinstance(key, str)), salt)
        if held := [key for key in own if not isinstance(key, str)]:
            media[index] = msgpack.packb(held)
    return salt, media


def _read_count(fields: dict[str, Any], name: str, limit: int = 2**31) -> int:
    value = fields.get(name) or 0
    if type(value) is not int or not 0 <= value < limit:
        raise MalformedEventsError(f"{name} must be a whole number below {limit}")
    return value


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
