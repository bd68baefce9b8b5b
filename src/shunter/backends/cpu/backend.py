"""Loads plans onto the processor."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple
from functools import cache, partial

from shunter.backends.base import Backend, Function, Progress
from shunter.backends.cpu import _native, host
from shunter.backends.cpu.budget import (
    MB,
    Budget,
    Needs,
    demand,
    divide_memory,
    fits_whole,
    require_room,
    with_longer_steps,
    with_slots,
)
from shunter.backends.cpu.formats import Formats
from shunter.backends.cpu.lowering import Lowering
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.cpu.streaming import (
    ExpertCache,
    StreamedLowering,
    StreamingProgram,
    transit_bytes,
)
from shunter.backends.cpu.tables import table_bytes
from shunter.backends.cpu.weights import ResidentWeights, TransientWeights
from shunter.backends.limits import Demand, KvFootprint, Limits
from shunter.backends.step import blocks_for
from shunter.plan import Drafter, GatedMlp, Linear, Op, Plan, StateKind
from shunter.settings import KvPrecision, Precision, Settings, Streaming

log = logging.getLogger(__name__)

PROCESS_BYTES = 112 * MB
"""The interpreter and its libraries, before a model is opened."""

VOCABULARY_ENTRY_BYTES = 512
"""What the tokenizer's tables hold for each token."""

SERVER_BYTES = 96 * MB
"""What the rest of the process adds after loading: a tokenizer, logits, requests."""

IMAGE_BYTES = 192 * MB
"""Beside a tower: the cache of encoded images, and a photograph being decoded."""


class CpuBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if settings.dtype is Precision.FLOAT32:
            self.dtype, self._kv_type = Precision.FLOAT32, _native.KvType.FLOAT32
        else:
            narrow = settings.kv_cache_dtype is KvPrecision.INT8
            self.dtype = Precision.FLOAT16
            self._kv_type = _native.KvType.INT8 if narrow else _native.KvType.INT16
        self.threads = host.thread_count(settings.threads)
        instruction_set = host.instruction_set()
        self.device = _native.Device(instruction_set, self.threads)
        self.description = f"cpu ({instruction_set}, {self.threads} threads)"
        self.arithmetic = f"cpu {settings.quantization} kv={self._kv_type.name}"
        self._function_weights = self._function_scratch = self._resident_weights = 0

    def load(self, plan: Plan, limits: Limits, progress: Progress | None = None) -> CpuProgram:
        formats, weights, lowered, needs_within = self._lower(plan)
        needs, budget = self._divide(plan, needs_within, limits)
        if budget.expert_cache is None:
            return self._resident(lowered, weights, needs, budget, progress)

        _report(needs, budget, self._settings.streaming)
        experts = ExpertCache(plan, formats, budget.expert_cache, self._settings.streaming)
        with ExitStack() as on_failure:
            on_failure.callback(experts.close)
            weights = ResidentWeights(formats)
            lowered = StreamedLowering(plan, weights, self._kv_type, experts.native)
            weights.load(self.device, self.threads, progress)
            program = StreamingProgram(self.device, lowered, needs.kv.limits, budget, experts)
            on_failure.pop_all()
        cache = budget.expert_cache + needs.transit(budget.expert_cache)
        program.promised_bytes = _promised_bytes(needs, budget) + cache
        return program

    def budget(self, plan: Plan, limits: Limits) -> tuple[Needs, Budget]:
        """What `load` would decide now. It reads no matrix."""
        *_, needs_within = self._lower(plan)
        return self._divide(plan, needs_within, limits)

    def demand(self, plan: Plan, limits: Limits, drafter: Drafter | None = None) -> Demand:
        """The values of `--memory-mb` at which `load` would decide otherwise, in bytes."""
        *_, needs_within = self._lower(plan, drafter)
        own, beside = demand(limits, needs_within, self._settings), _process_bytes(plan)
        return Demand(*(each + beside + limits.reserved_bytes for each in astuple(own)))

    def draft_bytes(self, plan: Plan, limits: Limits) -> int:
        """What a draft model, whose limits leave no size open, adds to a process."""
        *_, needs_within = self._lower(plan)
        return demand(limits, needs_within, self._settings).most - SERVER_BYTES

    def load_drafting(
        self, drafter: Drafter, limits: Limits, progress: Progress | None
    ) -> CpuProgram:
        """Loads a drafter's target, and the drafter too if both fit in memory whole."""
        _, weights, lowered, needs_within = self._lower(drafter.target, drafter)
        free = self._free(drafter.target, limits)
        needs = with_slots(free, needs_within(limits), needs_within, self._settings)
        if not fits_whole(free, needs, self._settings):
            log.info("The drafting layer is not used: it needs the whole model in memory")
            return self.load(drafter.target, limits, progress)
        budget = divide_memory(free, needs, self._settings)
        return self._resident(lowered, weights, needs, budget, progress)

    def load_function(self, plan: Plan, max_rows: int) -> Function:
        """It loads at its first call, so that those who send no image wait for no tower."""
        _, weights, lowered, _ = self._lower(plan)
        # Functions take turns in one scratch space. Beside its values, each row is copied in once
        # and out twice, and has a key and a value.
        scratch = _scratch_bytes(lowered, max_rows)
        scratch += 4 * max_rows * (plan.source.width + 4 * plan.hidden.width)
        self._function_weights += weights.nbytes
        self._function_scratch = max(self._function_scratch, scratch)
        self.promised_bytes = IMAGE_BYTES + self._function_weights + self._function_scratch

        @cache
        def program() -> CpuProgram:
            # Afresh, as an earlier call may have failed halfway.
            _, weights, lowered, _ = self._lower(plan)
            require_room(host.free_memory() - weights.nbytes, weights.nbytes)
            weights.load(self.device, self.threads, None)
            return CpuProgram(self.device, lowered, Limits(max_rows, max_rows, max_rows), blocks=0)

        return lambda *arguments: program()(*arguments)

    def load_for_one_step(self, plan: Plan, rows: int) -> CpuProgram:
        """Each step reads all the weights again, so that a model of any size fits in memory."""
        formats = Formats(plan, self._settings.quantization)
        weights = TransientWeights(plan, formats, self.device, self.threads)
        lowered = Lowering(plan, weights, self._kv_type)
        weights.load(self.device, self.threads, None)
        limits = Limits(rows, sequences=1, context=rows, slots=1)
        return CpuProgram(self.device, lowered, limits, blocks_for(rows))

    def _lower(
        self, plan: Plan, drafter: Drafter | None = None
    ) -> tuple[Formats, ResidentWeights, Lowering, Callable[[Limits], Needs]]:
        formats = Formats(plan, self._settings.quantization)
        weights = ResidentWeights(formats)
        lowered = Lowering(plan, weights, self._kv_type, drafter=drafter)
        return formats, weights, lowered, partial(_needs, lowered, formats, weights.nbytes)

    def _free(self, plan: Plan, limits: Limits) -> int:
        """Under `--memory-mb` the process is reckoned, not measured, so a size gives one window."""
        free = host.free_memory()
        if allowed := self._settings.memory_mb:
            free = min(free, allowed * MB - _process_bytes(plan) - self._resident_weights)
        return free - limits.reserved_bytes

    def _divide(
        self, plan: Plan, needs_within: Callable[[Limits], Needs], limits: Limits
    ) -> tuple[Needs, Budget]:
        free = self._free(plan, limits)
        needs = with_slots(free, needs_within(limits), needs_within, self._settings)
        if needs.experts and not fits_whole(free, needs, self._settings):
            needs = with_longer_steps(free, needs, needs_within, self._settings.streaming)
        return needs, divide_memory(free, needs, self._settings)

    def _resident(
        self,
        lowered: Lowering,
        weights: ResidentWeights,
        needs: Needs,
        budget: Budget,
        progress: Progress | None,
    ) -> CpuProgram:
        _report(needs, budget, self._settings.streaming)
        weights.load(self.device, self.threads, progress)
        self._resident_weights += weights.nbytes
        program = CpuProgram(self.device, lowered, needs.kv.limits, budget.blocks)
        program.promised_bytes = _promised_bytes(needs, budget)
        return program


def _needs(lowered: Lowering, formats: Formats, weight_bytes: int, limits: Limits) -> Needs:
    layers = lowered.plan.expert_layers
    experts = sum(formats.packed_bytes(*mlp.matrices) for op in layers for mlp in op.experts)
    scratch = _scratch_bytes(lowered, limits.rows)
    return Needs(
        dense=weight_bytes - experts,
        experts=experts,
        working=SERVER_BYTES + scratch + limits.slots * lowered.state_bytes[StateKind.RECURRENT],
        kv=KvFootprint(limits, lowered.plan, lowered.state_bytes),
        transit=partial(transit_bytes, layers),
    )


def _process_bytes(plan: Plan) -> int:
    return PROCESS_BYTES + plan.vocab_size * VOCABULARY_ENTRY_BYTES


def _scratch_bytes(lowered: Lowering, rows: int) -> int:
    plan = lowered.plan
    # Each route of a row has an input, a hidden state and a result, in about two rows of floats.
    routed_floats = max((2 * op.route.top_k * op.width for op in plan.expert_layers), default=0)
    # A product's input is copied into tiles, and so is the hidden state of an MLP.
    tiled_floats = max((_tiled_floats(op) for op in plan.ops), default=0)
    floats = lowered.value_floats + routed_floats + tiled_floats
    return 4 * rows * floats + table_bytes(plan, rows)


def _promised_bytes(needs: Needs, budget: Budget) -> int:
    return needs.kv.nbytes(budget.blocks) + needs.working - SERVER_BYTES


def _tiled_floats(op: Op) -> int:
    if isinstance(op, GatedMlp):
        return op.x.width + op.mlp.down.shape[1]
    return op.x.width if isinstance(op, Linear) else 0


def _report(needs: Needs, budget: Budget, streaming: Streaming) -> None:
    if budget.expert_cache is not None:
        log.info(
            "Streaming %d MB of experts, because %s: %d MB of cache, %d of dense weights, %d of KV",
            needs.experts // MB,
            "of --moe-stream" if streaming.forced else "they do not fit in memory",
            budget.expert_cache // MB,
            needs.dense // MB,
            needs.kv.nbytes(budget.blocks) // MB,
        )
        return
    log.info(
        "Memory: %d MB of weights, up to %d of KV, %d of working space",
        (needs.dense + needs.experts) // MB,
        needs.kv.nbytes(budget.blocks) // MB,
        needs.working // MB,
    )
