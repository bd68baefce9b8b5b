"""The bytes of a message: a topic, a sequence number, and msgpack `[time, events, rank]`.

The structs have vLLM's names, and its order of fields. An event is a map, or else an array of its
type and then its fields.
"""

import struct
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheEvent

SEQUENCE_NUMBER = struct.Struct(">q")
END_OF_REPLAY = -1
MAX_MESSAGE_BYTES = 64 << 20

_WORKING_MEDIUM = "GPU"
"""vLLM's name for the memory that attention reads, on any device. Others are offloaded copies."""

BlockHash = int | bytes
Int31 = Annotated[int, Meta(ge=0, lt=2**31)]
_GroupIndex = Annotated[int, Meta(ge=0, lt=1024)]


class MalformedEventsError(ValueError):
    pass


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True):
    block_hashes: list[BlockHash]
    """They leave out the blocks that the group did not keep, which `token_ids` still cover."""
    parent_block_hash: BlockHash | None
    token_ids: list[Int31]
    block_size: Annotated[int, Meta(gt=0)]
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    extra_keys: list[list[Any] | None] | None = None
    """For each hash: the adapter's name, pairs for images, the salt, and a digest of embeddings."""
    group_idx: _GroupIndex | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Int31 | None = None
    locality: str | None = None
    ownership: str | None = None

    def __post_init__(self) -> None:
        if len(self.token_ids) % self.block_size or self.skipped < 0:
            raise ValueError("token_ids must fill whole blocks, and one for each hash")

    @property
    def skipped(self) -> int:
        return len(self.token_ids) // self.block_size - len(self.block_hashes)


class BlockRemoved(msgspec.Struct, tag=True, omit_defaults=True):
    block_hashes: list[BlockHash]
    medium: str | None
    group_idx: _GroupIndex | None = None
    locality: str | None = None
    ownership: str | None = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared

_TYPES = {each.__name__: each for each in (BlockStored, BlockRemoved, AllBlocksCleared)}


def encode(events: Iterable[CacheEvent]) -> bytes:
    return msgspec.msgpack.encode([time.time(), [_as_struct(event) for event in events], 0])


def decode(payload: bytes) -> list[Event]:
    """Skips events of unknown types, and those about offloaded or remote copies."""
    try:
        match msgspec.msgpack.decode(payload):
            case [_, list(items), *_] | {"events": list(items)}:
                return list(_read_events(items))
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise MalformedEventsError(str(error)) from None
    raise MalformedEventsError("a batch must be [time, events, rank]")


def as_int(block_hash: BlockHash) -> int:
    """As vLLM shortens a hash when it is told to publish integers."""
    return block_hash if isinstance(block_hash, int) else int.from_bytes(block_hash[-8:])


def _as_struct(event: CacheEvent) -> Event:
    match event:
        case BlocksStored(hashes, parent, tokens, adapter):
            return BlockStored(
                [*hashes], parent, [*tokens], BLOCK_SIZE, None, _WORKING_MEDIUM, adapter
            )
        case BlocksRemoved(hashes):
            return BlockRemoved([*hashes], _WORKING_MEDIUM)
    return AllBlocksCleared()


def _read_events(items: list[Any]) -> Iterator[Any]:
    for item in items:
        match item:
            case [str(tag), *values] if tag in _TYPES:
                fields = dict(zip(_TYPES[tag].__struct_fields__, values, strict=False))
            case {"type": str(tag), **fields} if tag in _TYPES:
                pass
            case [str(), *_] | {}:
                continue
            case _:
                raise ValueError("an event must be a map, or an array led by its type")
        # Each release of vLLM has added fields, so any that is absent counts as null.
        fields = dict.fromkeys(_TYPES[tag].__struct_fields__) | fields
        # An owner is a tier of offloaded copies, whose events need not be whole.
        elsewhere = fields.get("locality") == "REMOTE" or fields.get("ownership")
        if not elsewhere and fields.get("medium") in (None, _WORKING_MEDIUM):
            yield msgspec.convert(fields, _TYPES[tag], builtin_types=[bytes])
