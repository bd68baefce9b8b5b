"""Translates a plan's operations into native ones, and gives their results and state a place."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shunter import plan as p
from shunter.backends.cpu import _native
from shunter.backends.cpu.weights import ResidentWeights

Operands = tuple[_native.Value, _native.Value, _native.Value, int]
Constants = tuple[tuple[p.Floats, p.Floats, p.Floats], _native.Activation, tuple[float, float]]
"""The arguments that resident and streamed experts share."""

_ABSENT = np.empty(0, np.float32)
_REPLAYED = (p.ShortConv, p.DeltaRule, p.SelectiveScan)
"""The recurrent operations that leave the slot of a tentative segment alone."""


class Lowering:
    """Reads the small constants, and leaves the matrices placed but not yet loaded."""

    def __init__(
        self,
        plan: p.Plan,
        weights: ResidentWeights,
        kv_type: _native.KvType,
        drafter: p.Drafter | None = None,
        target: "Lowering | None" = None,
    ) -> None:
        """A `drafter` is lowered in turn, with this as its `target`, in whose blocks it works."""
        self.plan = plan
        self._weights = weights
        self.matrices = weights.matrices
        """It fills as the weights load."""
        self._kv_type = kv_type
        self._values = _Values()
        self._row_ops: list[_native.RowOp] = []
        """Those since the last other operation. They become one."""
        self._state_at: dict[p.Mixer, int] = target._state_at if target else {}
        self.state_bytes: dict[p.StateKind, int] = (
            target.state_bytes if target else dict.fromkeys(p.StateKind, 0)
        )
        """Of one block or slot of each kind."""
        self.route_stride = 0
        self.ops: list[_native.Op] = []
        self.labels: list[str] = []
        self.replay_ops: list[_native.Op] = []
        """The recurrent operations alone, on the inputs that they had in a tentative step."""
        self.replays = True
        self.carried: tuple[_native.Tape, int] | None = None
        """What a drafter starts from, and its width."""
        self.carries_all = bool(drafter and drafter.mixers)

        carried = plan.carried if isinstance(plan, p.Drafter) else drafter and plan.hidden
        groups = self._arrange(
            _groups(plan, len(plan.ops) if self.carries_all else plan.tail_start)
        )
        last_use = {x: i for i, ops in enumerate(groups) for op in ops for x in self._reads(op)}
        last_use[plan.hidden] = len(groups)
        for index, group in enumerate(groups):
            self._append(group)
            if carried in group:
                self.carried = self._record([carried], always=True), carried.width
            for x in dict.fromkeys(x for op in group for x in self._reads(op)):
                if last_use[x] == index:
                    self._values.free(x)
        self._join_row_ops()
        self.hidden = self._values[plan.hidden]
        self.value_floats = self._values.floats
        self.head = weights.head(plan.head, plan.softcap or 0) if plan.head else None
        self.replay_ops.append(_native.narrow([]))
        self.drafter = drafter and Lowering(drafter, weights, kv_type, target=self)

    def _arrange(self, groups: list[list[p.Op]]) -> list[list[p.Op]]:
        """The order in which to run them."""
        return groups

    def _reads(self, op: p.Op) -> tuple[p.Op, ...]:
        return (op.q,) if isinstance(op, p.Attention) and op in self.plan.borrowers else op.inputs

    def _append(self, group: Sequence[p.Op]) -> None:
        for op in group:
            self._values.allocate(op)
        lowered = self._lower(group) if group else _native.narrow(self._values.live())
        if isinstance(lowered, _native.RowOp):
            self._row_ops.append(lowered)
            return
        self._join_row_ops()
        if (
            group
            and isinstance(mixer := group[0], p.Mixer)
            and mixer.state is p.StateKind.RECURRENT
        ):
            self.replays &= isinstance(mixer, _REPLAYED)
            self.replay_ops += self._record(mixer.inputs, always=False).play(), lowered
        self.ops.append(self._weights.supplied(lowered))
        self.labels.append(type(group[0]).__name__ if group else "Narrow")

    def _record(self, values: Sequence[p.Op], *, always: bool) -> _native.Tape:
        tape = _native.Tape([self._values[each] for each in values])
        self._join_row_ops()
        self.ops.append(tape.record(always))
        self.labels.append("Tape")
        return tape

    def _join_row_ops(self) -> None:
        if self._row_ops:
            self.ops.append(_native.rowwise(self._row_ops))
            self.labels.append("Rowwise")
            self._row_ops = []

    def _lower(self, group: Sequence[p.Op]) -> _native.Op | _native.RowOp:
        op, at = group[0], self._values
        out = at[op]
        match op:
            case p.Embed():
                return _native.embed(out, self._weights.matrix(op.table))
            case p.Input():
                return _native.embed(out, None)
            case p.Lookup():
                return _native.lookup(out, self.plan.lookups.index(op))
            case p.Carried():  # A segment brings these rows after those of its look-ups.
                return _native.lookup(out, len(self.plan.lookups))
            case p.Columns():
                return _native.columns(out, at[op.x], op.start)
            case p.Concatenate():
                return _native.concatenate(out, at[op.x], at[op.y], op.heads)
            case p.Add():
                return _native.add(out, at[op.x], at[op.y])
            case p.Multiply():
                return _native.multiply(out, at[op.x], at[op.y])
            case p.Scale():
                factor = op.factor.floats() if isinstance(op.factor, p.Tensor) else op.factor
                return _native.scale(out, at[op.x], np.full(op.width, factor, np.float32))
            case p.Clamp():
                low, high = op.low.floats().item(), op.high.floats().item()
                return _native.clamp(out, at[op.x], low, high)
            case p.Activate():
                return _native.activate(out, at[op.x], _native.Activation[op.activation.name])
            case p.Norm():
                weight, bias = op.weight.floats(), _floats(op.bias)
                return _native.norm(out, at[op.x], weight, bias, op.epsilon, op.centred)
            case p.Angles():
                axes = np.array(op.axes, np.int32)
                return _native.angles(out, op.frequencies.floats(), axes, op.magnitude, op.stride)
            case p.Rotate():
                return _native.rotate(out, at[op.x], at[op.angles], op.head_size)
            case p.RotateLast():
                return _native.rotate_last(out, at[op.x], at[op.angles], op.head_size, op.backwards)
            case p.Constant():
                return _native.constant(out, op.table.floats())
            case p.MixStreams():
                return _native.mix_streams(out, at[op.x], at[op.weights], op.streams)
            case p.Sinkhorn():
                return _native.sinkhorn(out, at[op.x], op.iterations, op.epsilon)
            case p.RootDot():
                return _native.root_dot(out, at[op.x], at[op.y])
            case p.Linear():
                products = [
                    (at[each], self._weights.matrix(each.weight), _floats(each.bias))
                    for each in group
                    if isinstance(each, p.Linear)
                ]
                return _native.linear(at[op.x], products)
            case p.HeadLinear():
                return _native.head_linear(out, at[op.x], [*map(self._weights.matrix, op.weights)])
            case p.GatedMlp():
                mlp, activation = self._weights.mlp(op.mlp), _native.Activation[op.activation.name]
                return _native.gated_mlp(
                    out, at[op.x], mlp, _biases([op.mlp]), activation, _limits(op)
                )
            case p.TableRoute():
                table = op.table.read().astype(np.int32)
                return _native.table_route(out, table, np.array(op.weights, np.float32))
            case p.SigmoidRoute():
                return self._sigmoid_route(op)
            case p.LearnedRoute():
                choosing = op.renormalise, _floats(op.scales), op.groups, op.top_groups
                return _native.learned_route(out, at[op.logits], *choosing)
            case p.Experts():
                return self._experts(op)
            case p.Attention():
                return self._attention(op)
            case p.Cache():
                self._place_state(op, self._cache(op).block_bytes())
                return _native.store_rows(at[op.x], self._cache(op))
            case p.Pool():
                return _native.pool(out, self._cache(op.values), self._cache(op.gates))
            case p.Select():
                return _native.select_entries(out, at[op.q], at[op.weights], self._cache(op.k))
            case p.SparseAttention():
                return self._sparse_attention(op)
            case p.PositionMix():
                return self._position_mix(op)
            case p.ShortConv():
                state = self._place_state(op, _native.short_conv_slot_bytes(*op.taps.shape))
                constants = op.taps.transposed().floats(), _floats(op.bias)
                return _native.short_conv(out, at[op.x], *constants, state)
            case p.DeltaRule():
                return self._delta_rule(op)
            case p.SelectiveScan():
                return self._selective_scan(op)
        raise NotImplementedError(type(op).__name__)

    def _sigmoid_route(self, op: p.SigmoidRoute) -> _native.Op:
        softplus = op if isinstance(op, p.SoftplusRoute) else None
        table = softplus.table.read() if softplus and softplus.table else _ABSENT
        weighing = op.renormalise, _floats(op.scales), _floats(op.bias), op.epsilon
        choosing = op.groups, op.top_groups, softplus is not None, table.astype(np.int32)
        return _native.sigmoid_route(
            self._values[op], self._values[op.logits], *weighing, *choosing
        )

    def _experts(self, op: p.Experts) -> _native.Op:
        operands = self._values[op], self._values[op.x], self._values[op.route], self.route_stride
        self.route_stride += op.route.top_k
        constants = _biases(op.experts), _native.Activation[op.activation.name], _limits(op)
        return self._supplied_experts(op, operands, constants)

    def _supplied_experts(
        self, op: p.Experts, operands: Operands, constants: Constants
    ) -> _native.Op:
        return _native.experts(*operands, [self._weights.mlp(e) for e in op.experts], *constants)

    def _attention(self, op: p.Attention) -> _native.Op:
        at, kv_type, sizes = self._values, self._kv_type, (op.head_size, op.values_in_keys)
        if kv_type is _native.KvType.INT8 and not op.causal:  # It keeps nothing, so saves nothing.
            kv_type = _native.KvType.INT16
        if owner := self.plan.borrowers.get(op):
            k = v = _native.Value(0, op.k.width)
            state = self._state_at[owner]
        else:
            k, v = at[op.k], at[op.v]
            size = _native.attention_block_bytes(op.k.width // op.head_size, *sizes, kv_type)
            state = self._place_state(op, size)
        operands = at[op], at[op.q], k, v, *sizes, op.scale, op.window or 0
        mask = op.causal, op.bidirectional_images
        # After the last mixer, the rows that nobody reads are dropped.
        last = op in self.plan.mixers[-1:] and not self.carries_all
        logits = _floats(op.sinks), _floats(op.relative_bias)
        return _native.attention(*operands, *logits, *mask, kv_type, not owner, last, state)

    def _cache(self, op: p.Cache) -> _native.Cache:
        half = self._kv_type is not _native.KvType.FLOAT32 and not op.exact
        state = self._state_at.get(op, 0)
        return _native.Cache(op.heads, op.head_size, op.stride, op.window or 0, half, state)

    def _sparse_attention(self, op: p.SparseAttention) -> _native.Op:
        at = self._values
        chosen = (at[op.chosen], self._cache(op.chosen.k)) if op.chosen else None
        recent = self._cache(op.recent) if op.recent else None
        operands = at[op], at[op.q], self._cache(op.k), self._cache(op.v)
        return _native.sparse_attention(*operands, op.scale, chosen, recent, _floats(op.sinks))

    def _position_mix(self, op: p.PositionMix) -> _native.Op:
        heads, context, _ = op.matrices.shape
        state = self._place_state(op, _native.position_mix_block_bytes(heads, op.width // heads))
        constants = np.tril(op.matrices.floats()), op.taps.transposed().floats()
        operands = self._values[op], self._values[op.x]
        return _native.position_mix(*operands, heads, context, *constants, state)

    def _delta_rule(self, op: p.DeltaRule) -> _native.Op:
        at = self._values
        size = _native.recurrence_slot_bytes(len(op.key_head_of), op.key_size, op.value_size)
        operands = at[op], at[op.q], at[op.k], at[op.v], at[op.decay], at[op.strength]
        gates = _floats(op.rate), _floats(op.decay_bias)
        key_heads = np.array(op.key_head_of, np.int32)
        return _native.delta_rule(
            *operands, *gates, op.key_size, key_heads, self._place_state(op, size)
        )

    def _selective_scan(self, op: p.SelectiveScan) -> _native.Op:
        at, heads = self._values, op.step.width
        size = _native.recurrence_slot_bytes(heads, op.state_size, op.width // heads)
        operands = at[op], at[op.x], at[op.b], at[op.c], at[op.step]
        constants = op.rate.floats(), op.step_bias.floats(), op.skip.floats()
        state = self._place_state(op, size)
        return _native.selective_scan(*operands, *constants, op.state_size, state)

    def _place_state(self, op: p.Mixer, size: int) -> int:
        """Returns where the mixer's share of a block or slot begins."""
        if op.state is None:
            return 0
        self._state_at[op] = self.state_bytes[op.state]
        self.state_bytes[op.state] += size
        return self._state_at[op]


class _Values:
    """Places for results. The most recently freed is reused first, as it is still in cache."""

    def __init__(self) -> None:
        self.floats = 0
        self._starts: dict[p.Op, int] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def __getitem__(self, op: p.Op) -> _native.Value:
        return _native.Value(self._starts[op], op.width)

    def live(self) -> list[_native.Value]:
        return [self[op] for op in self._starts]

    def allocate(self, op: p.Op) -> None:
        if self._free[op.width]:
            self._starts[op] = self._free[op.width].pop()
        else:
            self._starts[op] = self.floats
            self.floats += -(-op.width // _native.PANEL_ROWS) * _native.PANEL_ROWS

    def free(self, op: p.Op) -> None:
        self._free[op.width].append(self._starts.pop(op))


def _groups(plan: p.Plan, tail_start: int) -> list[list[p.Op]]:
    """The operations in order, with all products of one input together.

    An empty group marks the place from which only the output rows are computed.
    """
    groups: list[list[p.Op]] = []
    tail_start = max(tail_start, plan.ops.index(plan.source) + 1)
    for ops in plan.ops[:tail_start], plan.ops[tail_start:]:
        by_key: dict[tuple[p.Op, bool], list[p.Op]] = {}
        for op in ops:
            key = (op.x, True) if isinstance(op, p.Linear) else (op, False)
            by_key.setdefault(key, []).append(op)
        groups += [*by_key.values(), []]
    return groups[:-1]


def _floats(tensor: p.Tensor | None) -> p.Floats:
    return _ABSENT if tensor is None else tensor.floats()


def _limits(op: p.GatedMlp | p.Experts) -> tuple[float, float]:
    return op.gate_limit or op.limit, op.limit


def _biases(mlps: Sequence[p.Mlp]) -> tuple[p.Floats, p.Floats, p.Floats]:
    if not mlps[0].biases:
        return _ABSENT, _ABSENT, _ABSENT
    *gate, up, down = (
        np.stack([bias.floats() for bias in biases])
        for biases in zip(*(mlp.biases or () for mlp in mlps), strict=True)
    )
    return gate[0] if gate else _ABSENT, up, down
