"""Every operation in plain PyTorch, in float32: the CPU path, and what the kernels must match.

PyTorch picks its arithmetic by shape. So that a row's bits do not depend on its neighbours,
whatever sums or approximates is given the same shape every time: one row, or one tile of rows.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from shunter.backends.step import BLOCK_SIZE
from shunter.backends.torch import sparse
from shunter.backends.torch.batch import Batch, Hidden, Rows, looked_up, with_given
from shunter.backends.torch.elementwise import ACTIVATIONS, angles, multiply, rotate, softcap
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights
from shunter.plan import (
    Activation,
    Cache,
    Clamp,
    Constant,
    MixStreams,
    NgramLookup,
    Plan,
    Pool,
    RootDot,
    RotateLast,
    Select,
    Sinkhorn,
    SoftplusRoute,
    SparseAttention,
    Tensor,
    ops,
)

_TILE_ROWS = 16


class ReferenceForward:
    def __init__(self, plan: Plan, weights: Weights, state: State, half_kv: bool) -> None:
        """With `half_kv`, keys and values are rounded to float16 times a power of two."""
        self._plan = plan
        self._half_kv = half_kv
        self._weights = {tensor: weights.floats(tensor) for tensor in plan.tensors}
        self._state = state
        self._last_reader = {source: op for op in plan.ops for source in op.inputs}

    def __call__(self, batch: Batch) -> Hidden:
        step = _Pass(batch, self._weights, self._state, self._half_kv)
        routes = []
        for op in self._plan.ops:
            step.values[op] = step.compute(op)
            if isinstance(op, ops.Experts):
                routes.append(step.values[op.route][:, : op.route.top_k].int())
            for source in set(op.inputs):
                if self._last_reader[source] is op:
                    del step.values[source]
        return Hidden(step.values[self._plan.hidden], torch.stack(routes, 1) if routes else None)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        assert self._plan.head is not None
        logits, cap = _product(states, self._weights[self._plan.head]), self._plan.softcap
        return _by_row(partial(softcap, cap=cap), logits) if cap else logits


class _Pass:
    """One batch on its way through a plan. A route's value is its experts, then their weights."""

    def __init__(
        self, batch: Batch, weights: dict[Tensor, torch.Tensor], state: State, half_kv: bool
    ) -> None:
        self.values: dict[ops.Op, torch.Tensor] = {}
        self._batch = batch
        self._half_kv = half_kv
        self._rows = Rows(*torch.from_numpy(batch.fields))
        self._weights = weights
        self._state = state

    def compute(self, op: ops.Op) -> torch.Tensor:
        values, weights, rows = self.values, self._weights, self._rows
        match op:
            case ops.Embed():
                return with_given(weights[op.table][rows.token], self._batch.given)
            case NgramLookup():
                found = [op.rows(s.tokens, s.start, s.count) for s in self._batch.segments]
                return weights[op.table][torch.from_numpy(np.concatenate(found))].flatten(1)
            case Constant():
                return weights[op.table][rows.position % op.table.shape[0]]
            case ops.Lookup():
                return weights[op.table][looked_up(op, rows, self._batch.given)]
            case ops.Input():
                return with_given(torch.empty(self._batch.size, op.width), self._batch.given)
            case ops.Columns():
                return values[op.x][:, op.start : op.stop].contiguous()
            case ops.Concatenate():
                parts = [torch.unflatten(values[each], 1, (op.heads, -1)) for each in op.inputs]
                return torch.cat(parts, 2).flatten(1)
            case ops.Add():
                return values[op.x] + values[op.y]
            case ops.Multiply():
                return multiply(values[op.x], values[op.y])
            case ops.Scale(factor=factor):
                return values[op.x] * (weights[factor] if isinstance(factor, Tensor) else factor)
            case Clamp():
                return values[op.x].clamp(weights[op.low], weights[op.high])
            case ops.Activate():
                return _by_row(ACTIVATIONS[op.activation], values[op.x])
            case ops.Norm():
                return self._norm(op)
            case ops.Linear():
                return self._linear(values[op.x], op.weight, op.bias)
            case ops.HeadLinear():
                heads = zip(values[op.x].chunk(len(op.weights), 1), op.weights, strict=True)
                return torch.cat([_product(x.contiguous(), weights[each]) for x, each in heads], 1)
            case ops.GatedMlp():
                return self._mlp(values[op.x], op.mlp, op)
            case ops.TableRoute():
                shares = torch.tensor(op.weights).expand(self._batch.size, -1)
                return torch.cat([weights[op.table][:, rows.token].T, shares], 1)
            case ops.LearnedRoute():
                return _by_row(partial(self._route, op), values[op.logits], rows.token)
            case ops.Experts():
                return self._experts(op)
            case ops.Angles():
                plain = rows.position[:, None] // op.stride * op.stride
                position = rows.coordinates()[:, list(op.axes)] if op.axes else plain
                return _by_row(partial(angles, op, weights[op.frequencies]), position)
            case ops.Rotate():
                return rotate(values[op.x], values[op.angles], op.head_size)
            case RotateLast():
                return sparse.rotate_last(op, values[op.x], values[op.angles])
            case MixStreams():
                return _by_row(partial(sparse.mix_streams, op), values[op.x], values[op.weights])
            case Sinkhorn():
                return _by_row(partial(sparse.sinkhorn, op), values[op.x])
            case RootDot():
                return _by_row(partial(sparse.root_dot, op), values[op.x] * values[op.y])
            case Cache():
                new = torch.unflatten(values[op.x], 1, (op.heads, -1))
                rounded = self._half_kv and not op.exact
                self._state[op][rows.seen_by(op).cell] = _rounded_to_halves(new) if rounded else new
                return torch.empty(self._batch.size, 0)
            case Pool() | Select() | SparseAttention():
                return torch.stack([self._read(op, row) for row in range(self._batch.size)])
            case ops.Attention():
                return torch.stack(list(self._attention(op)))
            case ops.PositionMix():
                return torch.stack(list(self._position_mix(op)))
            case ops.ShortConv():
                return torch.stack(list(self._short_conv(op)))
            case ops.DeltaRule():
                return torch.stack(list(self._delta_rule(op)))
            case ops.SelectiveScan():
                return torch.stack(list(self._selective_scan(op)))
        raise NotImplementedError(type(op).__name__)

    def _norm(self, op: ops.Norm) -> torch.Tensor:
        x = torch.unflatten(self.values[op.x], 1, (-1, op.weight.size))
        if op.centred:
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + op.epsilon).sqrt() * self._weights[op.weight]
        return (x if op.bias is None else x + self._weights[op.bias]).flatten(1)

    def _linear(self, x: torch.Tensor, weight: Tensor, bias: Tensor | None) -> torch.Tensor:
        out = _product(x, self._weights[weight])
        return out if bias is None else out + self._weights[bias]

    def _mlp(self, x: torch.Tensor, mlp: ops.Mlp, op: ops.GatedMlp | ops.Experts) -> torch.Tensor:
        activation, biases = op.activation, mlp.biases or (None, None)
        up = self._linear(x, mlp.up, biases[-2])
        gate = self._linear(x, mlp.gate, biases[0]) if mlp.gate else None
        if gate is None:
            inner = _by_row(ACTIVATIONS[activation], up)
        elif activation is Activation.CLAMPED_SILU:
            gate = gate.clamp(max=7)
            inner = gate * _by_row(torch.sigmoid, 1.702 * gate) * (up.clamp(-7, 7) + 1)
        else:
            gate, limit = _by_row(ACTIVATIONS[activation], gate), op.limit or torch.inf
            inner = gate.clamp(max=op.gate_limit or limit) * up.clamp(-limit, limit)
        return self._linear(inner, mlp.down, biases[-1])

    def _route(
        self, op: ops.LearnedRoute, logits: torch.Tensor, token: torch.Tensor
    ) -> torch.Tensor:
        if isinstance(op, ops.SigmoidRoute):
            softplus = op if isinstance(op, SoftplusRoute) else None
            scores = functional.softplus(logits).sqrt() if softplus else logits.sigmoid()
            merits = scores + self._weights[op.bias] if op.bias else scores
            chosen = _best(_within_best_groups(op, merits, 2), op.top_k)
            if softplus and softplus.table:
                chosen = self._weights[softplus.table][:, token].long()
            shares = scores[chosen] / (scores[chosen].sum() + op.epsilon if op.renormalise else 1)
        else:
            chosen = _best(_within_best_groups(op, logits, 1), op.top_k)
            shares = logits[chosen].softmax(0) if op.renormalise else logits.softmax(0)[chosen]
        if op.scales:
            shares = shares * self._weights[op.scales][chosen]
        return torch.cat([chosen, shares])

    def _experts(self, op: ops.Experts) -> torch.Tensor:
        x = self.values[op.x]
        chosen, shares = self.values[op.route].chunk(2, 1)
        terms = torch.empty(*chosen.shape, op.width)
        for expert in set(chosen.int().flatten().tolist()):
            rows, ranks = torch.where(chosen == expert)
            terms[rows, ranks] = self._mlp(x[rows], op.experts[expert], op)
        return sum((terms * shares[..., None]).unbind(1), torch.zeros(()))

    def _histories(
        self, op: ops.Mixer, new: torch.Tensor
    ) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Stores `new`, and yields each row, its position and all its sequence's cells."""
        cells, rows = self._state[op], self._rows.seen_by(op)
        cells[rows.cell] = new
        tables = torch.from_numpy(self._batch.block_tables)
        for first in torch.where(rows.before == 0)[0].tolist():
            start, count = int(rows.position[first]), int(rows.remaining[first])
            positions = torch.arange(start + count)
            block = tables[rows.table_start[first] + positions // BLOCK_SIZE]
            history = cells[block + positions % BLOCK_SIZE]
            for i in range(count):
                yield first + i, start + i, history

    def _entries(self, cache: Cache, row: int) -> torch.Tensor:
        """Those that the row sees."""
        rows = self._rows.seen_by(cache)
        end = int(rows.position[row]) + 1
        seen = torch.arange(end)[cache.stride - 1 :: cache.stride][-(cache.window or end) :]
        blocks = torch.from_numpy(self._batch.block_tables)[rows.table_start[row] :]
        return self._state[cache][blocks[seen // BLOCK_SIZE] + seen % BLOCK_SIZE]

    def _read(self, op: Pool | Select | SparseAttention, row: int) -> torch.Tensor:
        entries = partial(self._entries, row=row)
        if isinstance(op, Pool):
            return sparse.pool(
                op, int(self._rows.position[row]), *map(entries, (op.values, op.gates))
            )
        q = self.values[op.q][row]
        if isinstance(op, Select):
            return sparse.select(op, q, self.values[op.weights][row], entries(op.k))
        seen = torch.stack([entries(op.k), entries(op.v)], 1)
        if op.chosen:
            seen = sparse.unrejected(
                op.chosen.k.stride // op.k.stride, self.values[op.chosen][row], seen
            )
        if op.recent:
            seen = torch.cat([seen, torch.stack([entries(op.recent)] * 2, 1)])
        sinks = self._weights[op.sinks] if op.sinks else None
        return sparse.attend(q * op.scale, seen[:, 0], seen[:, 1], sinks)

    def _slots(self, slots: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Each row, and its sequence's slot, to be updated in place."""
        for row, slot in enumerate(self._rows.slot.tolist()):
            yield row, slots[slot] if self._rows.position[row] else slots[slot].zero_()

    def _attention(self, op: ops.Attention) -> Iterator[torch.Tensor]:
        heads = self._state[op].shape[2:]
        stored = [op.k] if op.values_in_keys else [op.k, op.v]
        new = torch.unflatten(torch.stack([self.values[each] for each in stored], 1), 2, heads)
        new = _rounded_to_halves(new) if self._half_kv else new
        queries = torch.unflatten(self.values[op.q], 1, (heads[0], -1, op.head_size))
        for row, position, history in self._histories(op, new):
            reach = op.window or len(history)
            ahead = int(self._rows.ahead[row]) if op.bidirectional_images else 0
            end = position + (1 + ahead if op.causal else reach)
            seen = history[max(position - reach + 1, 0) : end]
            scores = queries[row] @ seen[:, 0].permute(1, 2, 0) * op.scale
            if op.relative_bias is not None:
                first = op.relative_bias.shape[1] // 2 - min(position, reach - 1)
                bias = self._weights[op.relative_bias][:, first : first + len(seen)]
                scores += torch.unflatten(bias, 0, (heads[0], -1))
            if op.sinks is not None:
                scores = torch.cat([scores, self._weights[op.sinks].view(heads[0], -1, 1)], -1)
            values = seen[:, -1, :, : op.value_size].transpose(0, 1)
            yield (scores.softmax(-1)[..., : len(seen)] @ values).flatten()

    def _position_mix(self, op: ops.PositionMix) -> Iterator[torch.Tensor]:
        matrices, taps = self._weights[op.matrices], self._weights[op.taps].T
        for _, position, history in self._histories(op, self.values[op.x]):
            seen = history[: position + 1]
            by_head = torch.unflatten(seen, 1, (len(matrices), -1)).transpose(0, 1)
            mixed = matrices[:, position, None, : position + 1] @ by_head
            yield mixed.flatten() + (seen[-len(taps) :] * taps[-len(seen) :]).sum(0)

    def _short_conv(self, op: ops.ShortConv) -> Iterator[torch.Tensor]:
        x, taps = self.values[op.x], self._weights[op.taps].T
        for row, earlier in self._slots(self._state[op]):
            window = torch.cat([earlier, x[row, None]])
            earlier.copy_(window[1:])
            total = (window * taps).sum(0)
            yield total + self._weights[op.bias] if op.bias else total

    def _delta_rule(self, op: ops.DeltaRule) -> Iterator[torch.Tensor]:
        def unit_heads(x: torch.Tensor) -> torch.Tensor:
            heads = torch.unflatten(x, 1, (-1, 1, op.key_size))[:, list(op.key_head_of)]
            return heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()

        q, k = unit_heads(self.values[op.q]) * op.key_size**-0.5, unit_heads(self.values[op.k])
        v = torch.unflatten(self.values[op.v], 1, (-1, 1, op.value_size))
        for row, memory in self._slots(self._state[op]):
            decay = self.values[op.decay][row]
            if op.rate and op.decay_bias:
                decay = functional.softplus(decay + self._weights[op.decay_bias])
                decay = self._weights[op.rate] * decay
            memory *= decay.exp().view(len(memory), -1, 1)
            strength = self.values[op.strength][row].sigmoid().view(-1, 1, 1)
            memory += k[row].mT * (strength * (v[row] - k[row] @ memory))
            yield (q[row] @ memory).flatten()

    def _selective_scan(self, op: ops.SelectiveScan) -> Iterator[torch.Tensor]:
        def by_head(x: torch.Tensor) -> torch.Tensor:
            groups = torch.unflatten(x, 1, (-1, 1, op.state_size))
            return groups.repeat_interleave(op.step.width // groups.shape[1], 1)

        x = torch.unflatten(self.values[op.x], 1, (op.step.width, 1, -1))
        b, c = by_head(self.values[op.b]), by_head(self.values[op.c])
        steps = self.values[op.step] + self._weights[op.step_bias]
        rate, skip = (self._weights[each].view(-1, 1, 1) for each in (op.rate, op.skip))
        for row, memory in self._slots(self._state[op]):
            step = functional.softplus(steps[row]).view(-1, 1, 1)
            memory *= (rate * step).exp()
            memory += b[row].mT * (step * x[row])
            yield (c[row] @ memory + skip * x[row]).flatten()


def _by_row(function: Callable[..., torch.Tensor], *operands: torch.Tensor) -> torch.Tensor:
    return torch.stack([function(*rows) for rows in zip(*operands, strict=True)])


def _rounded_to_halves(heads: torch.Tensor) -> torch.Tensor:
    """A head that is out of float16's range is scaled by a power of two, as in csrc/halves.h."""
    peaks = heads.abs().amax(-1, keepdim=True)
    exponents = (torch.frexp(peaks).exponent - 15).clamp(min=-126)
    scales = torch.where((peaks >= 2**-12) & (peaks <= 65504), 1.0, 2.0**exponents)
    return (heads / scales).half().float() * scales


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    tiles = torch.split(functional.pad(x, (0, 0, 0, -len(x) % _TILE_ROWS)), _TILE_ROWS)
    return torch.cat([functional.linear(tile, weight) for tile in tiles])[: len(x)]


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.argsort(descending=True, stable=True)[:count]


def _within_best_groups(op: ops.LearnedRoute, merits: torch.Tensor, leaders: int) -> torch.Tensor:
    groups = merits.view(op.groups, -1)
    kept = _best(groups.sort(descending=True).values[:, :leaders].sum(1), op.top_groups)
    return torch.full_like(groups, -torch.inf).index_copy(0, kept, groups[kept]).flatten()
