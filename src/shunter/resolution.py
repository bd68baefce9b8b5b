"""Turns the settings that were asked for into those that hold, for one model on one machine.

The engine, the status routes and the "has no effect" warnings all follow from the result.
"""

import logging
from dataclasses import replace

from shunter.backends.base import Backend, Program
from shunter.backends.cpu import CpuBackend
from shunter.backends.limits import Limits
from shunter.backends.selection import count_gpus
from shunter.backends.step import BLOCK_SIZE
from shunter.errors import LoadError
from shunter.models import Model
from shunter.models.model import Decisions, Embedding
from shunter.plan import Attention
from shunter.settings import Precision, Quantization, Settings, Speculation, no_effect, overrule
from shunter.tasks import TextGeneration

log = logging.getLogger(__name__)

BATCH_SIZE = 32
CHUNK_SIZE, LONGEST_CHUNK = 512, 4096


def for_model(settings: Settings, model: Model) -> Settings:
    """What the model decides. Sizes that were not asked for stay open, for the memory budget."""
    sizes = {"max_batch_size": 1, "max_model_len": 0, "max_kv_blocks": 0, "max_snapshots": 1}
    for name, least in (sizes | {"memory_mb": 1}).items():
        if (size := getattr(settings, name)) is not None and size < least:
            raise LoadError(f"{name} must be positive, not {size}")
    if settings.cache_dir == "" or settings.cache_dir_mb < 1:
        raise LoadError("cache_dir must name a folder, and cache_dir_mb must be positive")
    context = settings.max_model_len or model.context_length
    if context > model.context_length:
        shared = (settings.max_batch_size or 1) > 1
        raise LoadError(
            f"--max-model-len {context} is more than the model's {model.context_length} positions"
            + ". It is each request's window, and is not divided among --parallel" * shared
        )
    generates = isinstance(model.task, TextGeneration)
    if settings.uses_adapters and not generates:
        raise LoadError("adapters are applied only to models that generate text")
    if settings.dtype is Precision.AUTO and _prefers_float32(settings, model):
        settings = replace(settings, dtype=Precision.FLOAT32)
    if reason := _against_int8_kv(settings, model):
        settings = overrule(settings, reason, "kv_cache_dtype")
    if model.slides or model.plan.bidirectional:
        settings = _with_rows(settings, context, "this model reads a whole window at once")
    if model.vision and model.plan.bidirectional_images:
        # An image must fit beside a whole batch that is decoding, or it would wait for that to end.
        rows = model.vision.max_span + _sequences(settings)
        settings = _with_rows(settings, rows, "this model reads a whole image at once")
    if model.plan.bidirectional:
        settings = replace(settings, prefix_caching=False)
    if not model.plan.recurrent:
        settings = overrule(settings, "this model has no recurrent state", "max_snapshots")
    elif not settings.prefix_caching:
        settings = overrule(settings, "prefix caching is off", "max_snapshots")
    if not settings.prefix_caching:
        settings = overrule(settings, "prefix caching is off", "cache_dir", "cache_dir_mb")
    elif not settings.cache_dir:
        settings = overrule(settings, "no --cache-dir is given", "cache_dir_mb")
    if not model.vision:
        settings = overrule(settings, "this model reads only text", "allowed_media_domains")
    if not isinstance(model.task, Embedding):
        settings = overrule(settings, "this model makes no embeddings", "pooling")
    if isinstance(model.task, Decisions):
        settings = overrule(settings, "this model makes decisions", "task")
    else:
        settings = overrule(settings, "this model makes no decisions", "truncate_state")
    if settings.speculative is Speculation.OFF:
        return _without_drafts(settings, "--speculative is off")
    if not generates:
        return _without_drafts(settings, "this model generates no text")
    if not settings.draft:
        return overrule(settings, "--draft is 0", "draft_model", speculative=Speculation.OFF)
    if settings.speculative is Speculation.NGRAM:
        return overrule(settings, "--speculative is ngram", "draft_model")
    return settings


def for_program(settings: Settings, model: Model, backend: Backend, program: Program) -> Settings:
    """What the back end decided, from the device and the memory that it found."""
    plan, streaming = model.plan, settings.streaming
    if not isinstance(backend, CpuBackend):
        settings = overrule(
            settings, "the torch back end does not quantise", "quantization", "kv_cache_dtype"
        )
        streaming = overrule(streaming, "the torch back end does not stream experts")
        if count_gpus():
            settings = overrule(settings, "the model runs on a GPU", "threads")
        settings = overrule(settings, "the torch back end sizes itself", "memory_mb")
    elif not plan.expert_layers:
        streaming = overrule(streaming, "this model has no experts")
    elif not program.streams_experts:
        streaming = overrule(streaming, "this model fits in memory (see --moe-stream)")
    elif streaming.cache_mb is not None:
        reason = "--cache-mb sets the size"
        streaming = overrule(streaming, reason, "cache_floor_mb", "cache_ceil_mb")
    if plan.recurrent and not program.replays:
        settings = _without_drafts(settings, "this back end cannot roll this model's state back")
    if plan.quantised and plan.quantised.integer and settings.quantization is not Quantization.NONE:
        no_effect("--quantization", "the tensors that are quantised already stay as they are")
    asked = limits(settings, model).context
    if (context := window_within(program.blocks, asked, model)) < asked:
        log.warning("The KV pool limits the context to %d tokens", context)
    if plan.recurrent:
        settings = _with_slots(settings, program.limits)
    rows = program.rows or _rows(settings)
    settings = replace(
        settings, max_model_len=context, max_kv_blocks=program.blocks, chunk_size=rows
    )
    return replace(
        settings, max_batch_size=_sequences(settings), dtype=backend.dtype, streaming=streaming
    )


def window_within(blocks: int, context: int, model: Model) -> int:
    """Any one request must fit the KV pool alone, or it could wait for ever."""
    return context if model.plan.bidirectional else min(context, blocks * BLOCK_SIZE)


def limits(settings: Settings, model: Model) -> Limits:
    """The part of resolved settings that a back end and the engine work within."""
    recurrent, snapshots = model.plan.recurrent, settings.max_snapshots or 0
    return Limits(
        context=settings.max_model_len or model.context_length,
        rows=_rows(settings),
        most_rows=LONGEST_CHUNK if settings.chunk_size is None else 0,
        sequences=_sequences(settings),
        blocks=settings.max_kv_blocks or 0,
        slots=_sequences(settings) + snapshots if recurrent else 0,
        lowers_sequences=recurrent and settings.max_batch_size is None,
        adds_snapshots=recurrent and settings.prefix_caching and not snapshots,
        queue=settings.max_queue,
        prefix_caching=settings.prefix_caching,
        draft=0 if settings.speculative is Speculation.OFF else settings.draft,
        slides=model.slides,
    )


def _with_slots(settings: Settings, chosen: Limits) -> Settings:
    sequences, snapshots = chosen.sequences, chosen.slots - chosen.sequences
    log.info("Recurrent state: %d sequences at once, and %d snapshots", sequences, snapshots)
    return replace(settings, max_batch_size=sequences, max_snapshots=snapshots or None)


def _prefers_float32(settings: Settings, model: Model) -> bool:
    """An encoder keeps no keys, so rounding them saves no memory. Quantised, it is after speed."""
    quantised = model.plan.quantised or settings.quantization is not Quantization.NONE
    return model.needs_float32 or (model.plan.bidirectional and not quantised)


def _against_int8_kv(settings: Settings, model: Model) -> str | None:
    if settings.dtype is Precision.FLOAT32:
        return "the model runs in float32"
    if not any(isinstance(op, Attention) and op.causal for op in model.plan.ops):
        return "this model has no dense attention with a KV cache"
    return None


def _sequences(settings: Settings) -> int:
    return settings.max_batch_size or BATCH_SIZE


def _rows(settings: Settings) -> int:
    return CHUNK_SIZE if settings.chunk_size is None else max(settings.chunk_size, 1)


def _with_rows(settings: Settings, least: int, reason: str) -> Settings:
    return settings if _rows(settings) >= least else overrule(settings, reason, chunk_size=least)


def _without_drafts(settings: Settings, reason: str) -> Settings:
    return overrule(settings, reason, "draft", "draft_model", speculative=Speculation.OFF)
