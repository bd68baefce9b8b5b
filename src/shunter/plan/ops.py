"""The operations that models are written in.

An operation stands for its own result: a float matrix with one row per token and `width` columns.
Constructing one computes nothing. Every weight matrix is `[out, in]`.

Most operations treat each row alone. The `Mixer`s are the only ones that look along a sequence.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, dataclass_transform

from shunter.plan.tensor import Tensor

_serials = itertools.count()


class Activation(Enum):
    SILU = auto()
    GELU = auto()
    """The exact form, with erf."""
    GELU_TANH = auto()
    SIGMOID = auto()
    RELU2 = auto()
    """The square of ReLU."""
    CLAMPED_SILU = auto()
    """For gated units only: g sigmoid(1.702 g) (u + 1), with g at most 7 and u within ±7."""


class StateKind(Enum):
    """What a mixer remembers of a sequence between steps."""

    FULL = auto()
    """Every position, in blocks."""
    WINDOWED = auto()
    """The latest positions, in blocks that are freed behind the window."""
    RECURRENT = auto()
    """A slot of fixed size."""


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Record:
    """Makes each subclass a frozen dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Op(_Record):
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    """A plan runs its operations in the order in which they were written."""
    width: int = field(init=False)
    """Stored, not derived on demand: a chain of inputs is as deep as the model."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self._measure())

    @property
    def inputs(self) -> tuple[Op, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Op))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Tensor))

    def _measure(self) -> int:
        return self.inputs[0].width

    def __add__(self, other: Op) -> Op:
        return Add(self, other)

    def __mul__(self, other: Op | Tensor | float) -> Op:
        if isinstance(other, Op):
            return Multiply(self, other)
        return self if other == 1.0 else Scale(self, other)


class Embed(Op):
    """The row of `table` for each token, except where a segment brings rows of its own."""

    table: Tensor

    def _measure(self) -> int:
        return self.table.shape[1]


class Lookup(Op):
    """The row of `table` for each token, or for each position. It is never requantised."""

    table: Tensor
    by_position: bool = False
    image_token: int | None = None
    """If given, it is looked up wherever a segment brings rows of its own."""

    def _measure(self) -> int:
        return self.table.shape[1]


class TypeLookup(Lookup):
    """The row of `table` for each token's type: 1 from `Segment.second_text` on, and 0 before."""


class Input(Op):
    """Rows that the caller supplies, in a plan that reads no tokens."""

    columns: int

    def _measure(self) -> int:
        return self.columns


class Carried(Op):
    """In a `Drafter`, the hidden state that each row's token follows."""

    columns: int

    def _measure(self) -> int:
        return self.columns


class Columns(Op):
    """A range of the columns of `x`."""

    x: Op
    start: int
    stop: int

    def _measure(self) -> int:
        if not 0 <= self.start < self.stop <= self.x.width:
            raise IndexError(f"{self.x.width} columns have no {self.start} to {self.stop}")
        return self.stop - self.start


class Concatenate(Op):
    """Each head of `x`, followed by the same head of `y`."""

    x: Op
    y: Op
    heads: int = 1

    def _measure(self) -> int:
        return self.x.width + self.y.width


class Add(Op):
    x: Op
    y: Op


class Multiply(Op):
    """Elementwise. A narrower `y` has one factor for each head of `x`."""

    x: Op
    y: Op


class Scale(Op):
    """By a constant, or by one for each column."""

    x: Op
    factor: float | Tensor


class Activate(Op):
    x: Op
    activation: Activation


class Norm(Op):
    """RMS norm, or layer norm if `centred`. A short `weight` norms each head alone."""

    x: Op
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False


class Linear(Op):
    x: Op
    weight: Tensor
    bias: Tensor | None = None

    def _measure(self) -> int:
        return self.weight.shape[0]


class HeadLinear(Op):
    """Each head of `x` times a matrix of its own. The matrices agree in shape."""

    x: Op
    weights: tuple[Tensor, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights

    def _measure(self) -> int:
        return len(self.weights) * self.weights[0].shape[0]


class GatedMlp(Op):
    """down(activation(gate x) * up x)."""

    x: Op
    mlp: Mlp
    activation: Activation = Activation.SILU
    limit: float = 0.0
    """If not 0, the activated gate is at most this, and up x is within ± it."""
    gate_limit: float = 0.0
    """If not 0, it takes the place of `limit` for the gate."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.mlp.tensors

    def _measure(self) -> int:
        return self.mlp.down.shape[0]


class Mlp(_Record):
    """The weights of one MLP: a dense one, or one expert."""

    gate: Tensor | None
    """An expert without one computes down(activation(up x))."""
    up: Tensor
    down: Tensor
    biases: tuple[Tensor, ...] | None = None
    """One for each of `matrices`."""

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.matrices + (self.biases or ())


class Route(Op):
    """A choice of `top_k` experts for each row, and a weight for each. Only `Experts` reads it."""

    top_k: int

    def _measure(self) -> int:
        return 2 * self.top_k


class TableRoute(Route):
    """Route j of token t is `table[j, t]`, an integer, with weight `weights[j]`."""

    table: Tensor
    weights: tuple[float, ...]


class LearnedRoute(Route):
    """The highest `logits`, best first, the lower index winning a tie.

    The weights are a softmax over the chosen logits or, without `renormalise`, over all of them.
    The experts form `groups` equal runs, and only those of the `top_groups` best runs can be
    chosen. A run is as good as its best.
    """

    logits: Op
    renormalise: bool = True
    scales: Tensor | None = None
    """A factor for each expert, by which its weight is multiplied last."""
    groups: int = 1
    top_groups: int = 1


class SigmoidRoute(LearnedRoute):
    """Experts are ranked by sigmoid(logits) + `bias`, and weighted by the sigmoid alone.

    With `renormalise`, the weights are divided by their sum plus `epsilon`. A run of experts is as
    good as the sum of its two best.
    """

    bias: Tensor | None = None
    epsilon: float = 1e-20


class Experts(Op):
    """The weighted sum of each row's chosen experts, added in route order.

    The experts of one operation agree in shapes.
    """

    x: Op
    route: Route
    experts: tuple[Mlp, ...]
    activation: Activation = Activation.SILU
    limit: float = 0.0
    """As in `GatedMlp`, for experts with a gate."""
    gate_limit: float = 0.0

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for expert in self.experts for tensor in expert.tensors)


class Angles(Op):
    """`magnitude` times the cosines, then the sines, of float32(position * frequency)."""

    frequencies: Tensor
    magnitude: float = 1.0
    axes: tuple[int, ...] = ()
    """M-RoPE: each frequency takes a row's time (0), line (1) or column (2) for its position.

    They differ from the position only in and after images. See `Segment.places`.
    """
    stride: int = 1
    """Without `axes`, the position is rounded down to a multiple of this."""

    def _measure(self) -> int:
        return 2 * self.frequencies.size


class Rotate(Op):
    """RoPE. With n angles, columns i and i + n of each head form a pair; the rest pass through."""

    x: Op
    angles: Op
    """`Angles`, or any cosines and sines laid out as those are."""
    head_size: int


class Mixer(Op):
    """An operation whose result depends on other rows of the same sequence."""

    @property
    def state(self) -> StateKind | None:
        """None if it also sees later rows, and so needs a sequence whole in one segment."""
        raise NotImplementedError


class KvCache(NamedTuple):
    """Keys and values as they are stored. Equal caches are one cache."""

    k: Op
    v: Op
    head_size: int
    window: int | None
    values_in_keys: int


class Attention(Mixer):
    """Grouped-query softmax attention. Consecutive query heads share a key head.

    Causal attentions with the same `cache` share it: the first stores, and the others only read.
    """

    q: Op
    k: Op
    v: Op
    head_size: int
    scale: float
    window: int | None = None
    """Position i sees position j only if |i - j| < window."""
    sinks: Tensor | None = None
    """A logit for each query head that joins the softmax and carries no value."""
    causal: bool = True
    values_in_keys: int = 0
    """If not 0, the values are this many first columns of each key, and only keys are stored.

    `v` must then be `k`.
    """
    bidirectional_images: bool = False
    """A row of an image also sees all the later rows of that image, whatever the window."""
    relative_bias: Tensor | None = None
    """`[query head, 2 * n - 1]`, for sequences of up to n tokens. It is added to the scaled scores.

    Position i's bias for position j lies j - i columns from the middle.
    """

    def _measure(self) -> int:
        assert self.v is self.k or not self.values_in_keys
        return self.q.width // self.head_size * self.value_size

    @property
    def value_size(self) -> int:
        return self.values_in_keys or self.head_size

    @property
    def state(self) -> StateKind | None:
        return (StateKind.WINDOWED if self.window else StateKind.FULL) if self.causal else None

    @property
    def cache(self) -> KvCache:
        return KvCache(self.k, self.v, self.head_size, self.window, self.values_in_keys)


class PositionMix(Mixer):
    """A fixed causal mixture of positions. It keeps its inputs, always in float32.

    For column c of head h, out[t] is the sum of `matrices[h, t, s] * x[s]` over s <= t, plus
    the convolution of x with `taps[c]`, as in `ShortConv`.
    """

    state = StateKind.FULL

    x: Op
    matrices: Tensor
    taps: Tensor


class ShortConv(Mixer):
    """A causal convolution of each column with `taps[c]`, whose last tap meets the current row."""

    state = StateKind.RECURRENT

    x: Op
    taps: Tensor
    bias: Tensor | None = None


class DeltaRule(Mixer):
    """The gated delta rule. Each value head keeps a `[key_size, value_size]` S as its state.

    Heads of q and k are first divided by sqrt(sum of squares + 1e-6), and q by sqrt(key_size).
    `decay` and `strength` have one column for each value head. Then, token by token:

        S *= exp(rate * softplus(decay + decay_bias))
        S += outer(k, sigmoid(strength) * (v - k @ S))
        out = q @ S

    Without `rate` and `decay_bias`, `decay` has a column for each row of each S. It is the
    logarithm, at most 0, of that row's factor.
    """

    state = StateKind.RECURRENT

    q: Op
    k: Op
    v: Op
    decay: Op
    strength: Op
    rate: Tensor | None
    decay_bias: Tensor | None
    key_size: int
    value_size: int
    key_head_of: tuple[int, ...]
    """The key head that each value head reads."""

    def _measure(self) -> int:
        return self.v.width


class SelectiveScan(Mixer):
    """Mamba-2's scan. Each head of x keeps a `[state_size, head size]` S as its state.

    `step`, `rate` (A), `step_bias` and `skip` (D) have one column for each head. `b` and `c` are
    groups of `state_size` columns, and consecutive heads share a group. Token by token:

        dt = softplus(step + step_bias)
        S = exp(rate * dt) * S + outer(b, dt * x)
        out = c @ S + skip * x
    """

    state = StateKind.RECURRENT

    x: Op
    b: Op
    c: Op
    step: Op
    rate: Tensor
    step_bias: Tensor
    skip: Tensor
    state_size: int
