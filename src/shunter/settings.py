"""How to load and run a model. Flags and the `LLM` class both end up here."""

import logging
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypeVar

from shunter.choices import Pooling, TaskChoice

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

S = TypeVar("S", bound="DataclassInstance")

log = logging.getLogger(__name__)


def overrule(asked: S, reason: str, *unused: str, **resolved: Any) -> S:
    """Settings as they take effect, with a warning for each that was asked for and does not.

    The `unused` fields go back to their defaults: all of them, if no field is named. A field whose
    flag is not spelt as its name is has that flag in its metadata.
    """
    names = {*unused, *resolved}
    for each in fields(asked):
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if each.name in names or (not names and default is not MISSING):
            value = resolved.setdefault(each.name, default)
            if getattr(asked, each.name) not in (default, value):
                no_effect(each.metadata.get("flag", "--" + each.name.replace("_", "-")), reason)
    return replace(asked, **resolved)


def no_effect(flag: str, reason: str) -> None:
    log.warning("%s has no effect: %s", flag, reason)


class Quantization(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"


class Precision(StrEnum):
    """Of the KV cache on a CPU, where the 16-bit choices are the same; of everything on a GPU."""

    AUTO = "auto"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


class KvPrecision(StrEnum):
    AUTO = "auto"
    """As `Precision` says."""
    INT8 = "int8"


class BackendChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    TORCH = "torch"


class Speculation(StrEnum):
    AUTO = "auto"
    """N-grams, and the draft model or else the model's drafting layer if there is one."""
    OFF = "off"
    NGRAM = "ngram"
    MTP = "mtp"


@dataclass(frozen=True, slots=True)
class Streaming:
    """Reading experts from disk on demand."""

    forced: bool = field(default=False, metadata={"flag": "--moe-stream"})
    """Otherwise experts are streamed only if the model does not fit in memory."""
    cache_mb: int | None = None
    """None takes what the memory budget leaves."""
    cache_floor_mb: int | None = None
    """Memory that the automatic cache leaves free. None is 1536, or less where memory is scarce."""
    cache_ceil_mb: int | None = None
    io_threads: int = 4
    direct: bool = field(default=True, metadata={"flag": "--no-odirect"})


@dataclass(frozen=True, slots=True)
class Settings:
    model: str
    """A catalogue name, a name or URL on the hub, a folder or a GGUF file."""
    checkpoint: str | None = None
    """Where the files come from, if not from `model`."""
    mmproj: str | None = None
    """The vision projector of a GGUF model, or "none". By default, the one published with it."""
    lora_modules: Mapping[str, str] = field(default_factory=dict)
    """Adapters by name: each a PEFT folder, a GGUF file, or a name or URL on the hub."""
    lora_dir: str | None = None
    """A folder from which a server's callers may load more."""
    allowed_media_domains: tuple[str, ...] = ()
    """Hosts from which images may be fetched."""
    pins: str | None = None
    """A pin file for the package gate, or "none". By default, the built-in pins apply."""
    task: TaskChoice = TaskChoice.AUTO
    pooling: Pooling | None = None
    """Of an embedder, in place of what its files say."""
    truncate_state: bool = False
    """A decision about a state that is too long is made on a part of it, instead of refused."""
    quantization: Quantization = Quantization.NONE
    dtype: Precision = Precision.AUTO
    kv_cache_dtype: KvPrecision = KvPrecision.AUTO
    backend: BackendChoice = BackendChoice.AUTO
    threads: int | None = None
    memory_mb: int | None = None
    """The most that the process takes, all of which it may use. None follows the free memory."""
    max_model_len: int | None = None
    max_batch_size: int | None = None
    """None is 32, or fewer where memory is too scarce for so many recurrent states."""
    max_kv_blocks: int | None = None
    max_snapshots: int | None = None
    """Recurrent states that the prefix cache keeps. None follows the memory."""
    chunk_size: int | None = None
    """Tokens in one step. None is 512, or as many as memory allows while experts are streamed."""
    max_queue: int = 1024
    """Sequences that may wait for a place in the batch."""
    prefix_caching: bool = field(default=True, metadata={"flag": "--no-prefix-caching"})
    cache_dir: str | None = None
    """A folder that keeps the prefix cache between runs. It then holds what people wrote."""
    cache_dir_mb: int = 10_240
    speculative: Speculation = Speculation.AUTO
    draft_model: str | None = None
    """A smaller model with the same vocabulary, or a drafting layer that is published apart."""
    draft: int = 7
    """The most tokens to draft at once."""
    streaming: Streaming = field(default_factory=Streaming, metadata={"flag": "A streaming flag"})

    @property
    def uses_adapters(self) -> bool:
        return bool(self.lora_modules or self.lora_dir)
