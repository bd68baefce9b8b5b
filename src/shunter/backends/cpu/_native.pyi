"""The extension built from csrc/. Its headers document what is here."""

import enum
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Integers: TypeAlias = NDArray[np.int32]
_Biases: TypeAlias = tuple[_Floats, _Floats, _Floats]
_SegmentFields: TypeAlias = tuple[
    array[int],  # tokens
    array[int],  # blocks
    array[int],  # window_blocks
    int,  # start
    int,  # count
    int,  # outputs
    int,  # origin
    int,  # slot
    Sequence[tuple[int, _Floats]],  # embeddings
    SamplingMetadata | _Floats,  # how to sample the output rows, or where to write them
    bool,  # whether what is written is logits
    Sequence[_Floats],  # its rows of each look-up table
    _Integers | None,  # places
    bool,  # tentative
    Sequence[tuple[int, int]],  # snapshots
    array[int] | None,  # cancelled
    Adapter | None,
]

PANEL_ROWS: int
SHRINK_RANKS: int
SHRINK_COLUMNS: int
FORMATS: Mapping[str, Format]
"""By their names in csrc/layout.h."""

class Format: ...

class StateKind(enum.Enum):
    FULL = ...
    WINDOWED = ...
    RECURRENT = ...

class Activation(enum.Enum):
    SILU = ...
    GELU = ...
    GELU_TANH = ...
    SIGMOID = ...
    CLAMPED_SILU = ...
    RELU2 = ...

class KvType(enum.Enum):
    FLOAT32 = ...
    INT16 = ...
    INT8 = ...

class Fault(enum.Enum):
    UNREADABLE_EXPERT = ...
    NOT_FINITE = ...
    CANCELLED = ...

def limit_threads(threads: int) -> None: ...
def instruction_sets() -> list[str]: ...
def packed_bytes(format: Format, rows: int, columns: int) -> int: ...

class Device:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def read_rate(self, memory: Memory) -> float: ...
    def int8_rate(self) -> float: ...
    def float_rate(self) -> float: ...

class Memory:
    def __init__(self, size: int) -> None: ...
    def view(self) -> NDArray[np.uint8]: ...
    def touch(self) -> None: ...

class Codebook:
    def __init__(self, entries: NDArray[np.uint8]) -> None: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        rows: int,
        columns: int,
        memory: Memory,
        offset: int,
        codebook: Codebook | None,
    ) -> None: ...
    @property
    def quantised(self) -> bool: ...
    def fill(
        self, device: Device, first_row: int, source: Format, data: NDArray[np.uint8], gain: float
    ) -> None: ...

class Mlp:
    def __init__(self, *matrices: Matrix) -> None: ...
    @property
    def matrices(self) -> list[Matrix]: ...

class Lora:
    def __init__(
        self,
        format: Format,
        rank: int,
        rows: int,
        columns: int,
        scale: float,
        memory: Memory,
        offset: int,
    ) -> None: ...

class Adapter:
    def __init__(
        self, loras: Sequence[tuple[Matrix, Lora]], embedding: Lora | None, head: Lora | None
    ) -> None: ...

READ_ALIGNMENT: int

class Extent:
    def __init__(self, descriptor: int, offset: int, size: int, /) -> None: ...
    def read(self) -> bytes: ...

class ScaleType(enum.Enum):
    F32 = ...
    F16 = ...
    BF16 = ...
    F8_E8M0 = ...

class StoredScales:
    def __init__(
        self, extent: Extent, type: ScaleType, rows: int, columns: int, first_row: int, /
    ) -> None: ...

class StoredMatrix:
    def __init__(
        self,
        format: Format,
        gain: float,
        extent: Extent,
        transposed: bool,
        first_row: int,
        row_step: int,
        scales: StoredScales | None,
        /,
    ) -> None: ...

class StoredLayer:
    def __init__(
        self, pools: Sequence[int], experts: Sequence[Sequence[StoredMatrix]], /
    ) -> None: ...

class SlotPool:
    def __init__(
        self,
        memory: Memory,
        slots: Sequence[Mlp],
        slot_bytes: int,
        layers: int,
        experts: int,
        /,
    ) -> None: ...

class ExpertCache:
    def __init__(
        self,
        pools: Sequence[SlotPool],
        layers: Sequence[StoredLayer],
        buffers: int,
        threads: int,
        /,
    ) -> None: ...
    def warm(self, device: Device, /) -> bool: ...
    def abandon(self) -> None: ...
    def limit(self, share: float, /) -> None: ...
    def take_failures(self) -> list[tuple[int, int, str]]: ...
    def counters(self) -> dict[str, float]: ...
    def close(self) -> None: ...

class Lookahead:
    def __init__(
        self, cache: ExpertCache, layer: int, top_k: int, outputs_only: bool, /
    ) -> None: ...
    def foresee(self, table: _Integers, /) -> Op: ...
    def guess(self, route: Value, routing: Sequence[Op], /) -> Op: ...
    def request(self, route: Value, /) -> Op: ...

class Value:
    def __init__(self, start: int, width: int, /) -> None: ...

class Cache:
    def __init__(
        self, heads: int, head_size: int, stride: int, window: int, half: bool, state_at: int, /
    ) -> None: ...
    def block_bytes(self) -> int: ...

class Op: ...
class RowOp: ...

def embed(out: Value, table: Matrix | None, /) -> Op: ...
def prepared(prepare: Callable[[], None], op: Op, /) -> Op: ...
def lookup(out: Value, index: int, /) -> Op: ...
def rowwise(ops: Sequence[RowOp], /) -> Op: ...
def columns(out: Value, x: Value, start: int, /) -> RowOp: ...
def concatenate(out: Value, x: Value, y: Value, heads: int, /) -> RowOp: ...
def add(out: Value, x: Value, y: Value, /) -> RowOp: ...
def multiply(out: Value, x: Value, y: Value, /) -> RowOp: ...
def scale(out: Value, x: Value, factors: _Floats, /) -> RowOp: ...
def clamp(out: Value, x: Value, low: float, high: float, /) -> RowOp: ...
def activate(out: Value, x: Value, activation: Activation, /) -> RowOp: ...
def norm(
    out: Value, x: Value, weight: _Floats, bias: _Floats, epsilon: float, centred: bool, /
) -> RowOp: ...
def angles(
    out: Value, frequencies: _Floats, axes: _Integers, magnitude: float, stride: int, /
) -> RowOp: ...
def rotate(out: Value, x: Value, angles: Value, head_size: int, /) -> RowOp: ...
def constant(out: Value, table: _Floats, /) -> RowOp: ...
def mix_streams(out: Value, x: Value, weights: Value, streams: int, /) -> RowOp: ...
def sinkhorn(out: Value, x: Value, iterations: int, epsilon: float, /) -> RowOp: ...
def root_dot(out: Value, x: Value, y: Value, /) -> RowOp: ...
def rotate_last(
    out: Value, x: Value, angles: Value, head_size: int, backwards: bool, /
) -> RowOp: ...
def narrow(live: Sequence[Value], /) -> Op: ...
def linear(x: Value, products: Sequence[tuple[Value, Matrix, _Floats]], /) -> Op: ...
def head_linear(out: Value, x: Value, weights: Sequence[Matrix], /) -> Op: ...
def table_route(out: Value, table: _Integers, weights: _Floats, /) -> Op: ...
def learned_route(
    out: Value, logits: Value, renormalise: bool, scales: _Floats, groups: int, top_groups: int, /
) -> Op: ...
def sigmoid_route(
    out: Value,
    logits: Value,
    renormalise: bool,
    scales: _Floats,
    bias: _Floats,
    epsilon: float,
    groups: int,
    top_groups: int,
    softplus: bool,
    table: _Integers,
    /,
) -> Op: ...
def gated_mlp(
    out: Value,
    x: Value,
    mlp: Mlp,
    biases: _Biases,
    activation: Activation,
    limit: tuple[float, float],
    /,
) -> Op: ...
def experts(
    out: Value,
    x: Value,
    route: Value,
    routes_at: int,
    experts: Sequence[Mlp],
    biases: _Biases,
    activation: Activation,
    limit: tuple[float, float],
    /,
) -> Op: ...
def streamed_experts(
    out: Value,
    x: Value,
    route: Value,
    routes_at: int,
    cache: ExpertCache,
    layer: int,
    biases: _Biases,
    activation: Activation,
    limit: tuple[float, float],
    /,
) -> Op: ...
def attention_block_bytes(
    kv_heads: int, head_size: int, values_in_keys: int, kv_type: KvType, /
) -> int: ...
def attention(
    out: Value,
    q: Value,
    k: Value,
    v: Value,
    head_size: int,
    values_in_keys: int,
    scale: float,
    window: int,
    sinks: _Floats,
    relative_bias: _Floats,
    causal: bool,
    bidirectional_images: bool,
    kv_type: KvType,
    stores: bool,
    outputs_only: bool,
    state_at: int,
    /,
) -> Op: ...
def store_rows(x: Value, cache: Cache, /) -> Op: ...
def pool(out: Value, values: Cache, gates: Cache, /) -> Op: ...
def select_entries(out: Value, q: Value, weights: Value, k: Cache, /) -> Op: ...
def sparse_attention(
    out: Value,
    q: Value,
    k: Cache,
    v: Cache,
    scale: float,
    chosen: tuple[Value, Cache] | None,
    recent: Cache | None,
    sinks: _Floats,
    /,
) -> Op: ...
def position_mix_block_bytes(heads: int, head_size: int, /) -> int: ...
def position_mix(
    out: Value,
    x: Value,
    heads: int,
    context: int,
    matrices: _Floats,
    taps: _Floats,
    state_at: int,
    /,
) -> Op: ...
def short_conv_slot_bytes(width: int, taps: int, /) -> int: ...
def short_conv(out: Value, x: Value, taps: _Floats, bias: _Floats, state_at: int, /) -> Op: ...
def recurrence_slot_bytes(heads: int, rows: int, columns: int, /) -> int: ...
def delta_rule(
    out: Value,
    q: Value,
    k: Value,
    v: Value,
    decay: Value,
    strength: Value,
    rate: _Floats,
    decay_bias: _Floats,
    key_size: int,
    key_head_of: _Integers,
    state_at: int,
    /,
) -> Op: ...
def selective_scan(
    out: Value,
    x: Value,
    b: Value,
    c: Value,
    step: Value,
    rate: _Floats,
    step_bias: _Floats,
    skip: _Floats,
    state_size: int,
    state_at: int,
    /,
) -> Op: ...

class SamplingMetadata:
    def __init__(
        self,
        options: dict[str, object],
        key: int,
        prompt_length: int,
        banned: Sequence[int],
        banned_until: int,
        /,
    ) -> None: ...

class Head:
    def __init__(self, weight: Matrix, refined: bool, softcap: float) -> None: ...

class Tape:
    def __init__(self, values: Sequence[Value], /) -> None: ...
    def record(self, always: bool) -> Op: ...
    def play(self) -> Op: ...
    def rows(self) -> bytes: ...

class Program:
    def __init__(
        self,
        device: Device,
        ops: Sequence[Op],
        head: Head | None,
        hidden: Value,
        value_floats: int,
        input_width: int,
        vocabulary: int,
        context: int,
        route_stride: int,
    ) -> None: ...
    def reserve(self, kind: StateKind, count: int, size: int, /) -> None: ...
    def share_state(self, other: Program, /) -> None: ...
    def read_state(self, kind: StateKind, index: int, saved: memoryview, /) -> None: ...
    def write_state(self, kind: StateKind, index: int, saved: memoryview, /) -> None: ...
    def copy_slot(self, source: int, target: int, /) -> None: ...
    def run(
        self,
        segments: Sequence[_SegmentFields],
        get_masks: Callable[[], dict[int, _Integers]] | None,
    ) -> tuple[list[int], list[tuple[int, Fault]]]: ...
    def sample(
        self, metadata: SamplingMetadata, tokens: array[int], mask: _Integers, logits: _Floats, /
    ) -> tuple[int, tuple[float, list[tuple[int, float]]]]: ...
    def logprobs(self, output: int, /) -> tuple[float, list[tuple[int, float]]]: ...
    def routes(self) -> bytes: ...
    def profile(self) -> None: ...
    def seconds(self) -> list[float]: ...
