"""Runs a plan's fused stages on the Triton kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from shunter.backends.step import Embeddings
from shunter.backends.torch import elementwise, fusion, packing
from shunter.backends.torch.batch import Hidden, Rows, looked_up, with_given
from shunter.backends.torch.kernels import attention, matmul, norm, recurrence, routing
from shunter.backends.torch.kernels.position_mix import position_mix
from shunter.backends.torch.state import State
from shunter.backends.torch.weights import Weights
from shunter.errors import LoadError
from shunter.plan import Cache, Clamp, MixStreams, Op, Plan, Tensor, ops


@dataclass(frozen=True, slots=True)
class Pass:
    """One batch on its way through a plan. Values are float32 unless only products read them."""

    rows: Rows
    block_tables: torch.Tensor
    given: Sequence[Embeddings]
    state: State
    values: dict[Op, torch.Tensor] = field(default_factory=dict)

    def __getitem__(self, op: Op) -> torch.Tensor:
        return self.values[op]


Runner = Callable[[Pass], torch.Tensor | Sequence[torch.Tensor]]


class FusedPlan:
    """It launches the same kernels for any batch of a size, so that a graph can record them."""

    def __init__(self, plan: Plan, weights: Weights) -> None:
        if missing := next(filter(None, map(_without_kernel, plan.ops)), None):
            raise LoadError(f"the GPU has no kernel for {missing}: use --backend cpu")
        self._weights = weights
        self._softcap = plan.softcap
        self._fusion = fusion.Fusion(plan)
        self._head = matmul.Layer(weights.matrix(plan.head)) if plan.head else None
        self._stages = [(stage, self._bind(stage)) for stage in self._fusion.stages]
        self._last_reader = {op: stage for stage, _ in self._stages for op in stage.inputs}

    def run(self, step: Pass) -> Hidden:
        for stage, runner in self._stages:
            made = runner(step)
            results = [made] if isinstance(made, torch.Tensor) else made
            step.values.update(zip(stage.outputs, results, strict=True))
            for op in set(stage.inputs).difference(self._fusion.results):
                if self._last_reader[op] is stage:
                    del step.values[op]
        hidden, *routes = (step[op] for op in self._fusion.results)
        return Hidden(hidden, torch.stack(routes, 1).chunk(2, 2)[0].int() if routes else None)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        assert self._head is not None
        logits = matmul.linear(states, self._head)
        return elementwise.softcap(logits, self._softcap) if self._softcap else logits

    def _stored_as(self, op: Op) -> torch.dtype:
        return self._weights.dtype if self._fusion.feeds_only_products(op) else torch.float32

    def _bind(self, stage: fusion.Stage) -> Runner:
        """Loads a stage's weights, and returns what launches it."""
        weights, sources = self._weights, stage.inputs
        widths = [op.width for op in stage.outputs]
        match stage:
            case fusion.AddNorm():
                how, dtype = packing.norm(weights, stage.norm), self._stored_as(stage.norm)
                x, y = sources
                return lambda step: norm.add_and_normalise(step[x], step[y], how, dtype)
            case fusion.Projections():
                layer = packing.linears(weights, stage.linears)
                return lambda step: torch.split(matmul.linear(step[sources[0]], layer), widths, 1)
            case fusion.Branch(op=ops.Linear() as linear):
                layer = packing.linears(weights, [linear])
                return lambda step: matmul.linear(
                    step[linear.x], layer, stage.scale, stage.as_terms
                )
            case fusion.Branch(op=ops.GatedMlp() as mlp):
                first, down = packing.mlp(weights, mlp.mlp, mlp.activation)
                return _mlp(mlp.x, first, down, None, stage.scale, stage.as_terms)
            case fusion.Branch(op=ops.Experts() as experts):
                return _experts(experts, *packing.experts(weights, experts), stage)
            case fusion.FoldedExperts():
                return _mlp(stage.shared.x, *packing.folded(weights, stage), 1.0, stage.as_terms)
            case fusion.TableRoutes():
                table = packing.route_tables(weights, stage.routes)
                return lambda step: torch.split(table.index_select(0, step.rows.token), widths, 1)
            case fusion.Attend():
                return self._bind_attention(stage)
            case fusion.Single():
                return self._bind_single(stage.op)
        raise NotImplementedError(type(stage).__name__)

    def _bind_single(self, op: Op) -> Runner:
        weights = self._weights
        match op:
            case ops.Embed():
                table = weights.matrix(op.table)
                return lambda step: with_given(
                    table.index_select(0, step.rows.token).float(), step.given
                )
            case ops.Lookup():
                table = weights.floats(op.table) if op.by_position else weights.matrix(op.table)
                return lambda step: table.index_select(
                    0, looked_up(op, step.rows, step.given)
                ).float()
            case ops.Input():
                blank = torch.zeros(1, op.width, device=weights.device)
                return lambda step: with_given(blank.repeat(len(step.rows.token), 1), step.given)
            case ops.Columns():
                return lambda step: step[op.x][:, op.start : op.stop].contiguous()
            case ops.Add():
                return lambda step: norm.add(step[op.x], step[op.y])
            case ops.Multiply():
                return lambda step: elementwise.multiply(step[op.x], step[op.y])
            case ops.Scale():
                factor = weights.floats(op.factor) if isinstance(op.factor, Tensor) else op.factor
                return lambda step: step[op.x] * factor
            case Clamp():
                low, high = weights.floats(op.low), weights.floats(op.high)
                return lambda step: step[op.x].clamp(low, high)
            case ops.Activate():
                return lambda step: elementwise.ACTIVATIONS[op.activation](step[op.x])
            case ops.Norm():
                how, dtype = packing.norm(weights, op), self._stored_as(op)
                return lambda step: norm.normalise(step[op.x], how, dtype)
            case ops.LearnedRoute():
                scales = weights.optional(op.scales)
                return lambda step: _scaled(
                    routing.choose(step[op.logits], op.top_k, op.renormalise), scales
                )
            case ops.Angles() if op.axes:
                frequencies = weights.floats(op.frequencies)
                axes = torch.tensor(op.axes, device=weights.device)
                return lambda step: elementwise.angles(
                    op, frequencies, step.rows.coordinates().index_select(1, axes)
                )
            case ops.Angles():
                frequencies = weights.floats(op.frequencies)
                return lambda step: elementwise.angles(op, frequencies, step.rows.position[:, None])
            case ops.Rotate():
                return lambda step: elementwise.rotate(step[op.x], step[op.angles], op.head_size)
            case ops.PositionMix():
                matrices, taps = weights.floats(op.matrices), weights.floats(op.taps)
                return lambda step: position_mix(
                    step[op.x], matrices, taps, step.state[op], step.rows, step.block_tables
                )
            case ops.ShortConv():
                taps, offset = weights.floats(op.taps), weights.optional(op.bias)
                return lambda step: _biased(
                    recurrence.short_conv(step[op.x], taps, step.state[op], step.rows), offset
                )
            case ops.DeltaRule() if op.rate and op.decay_bias:
                rate, bias = weights.floats(op.rate), weights.floats(op.decay_bias)
                heads = torch.tensor(op.key_head_of, dtype=torch.int32, device=weights.device)
                return lambda step: recurrence.delta_rule(
                    [step[each] for each in op.inputs], rate, bias, heads, step.state[op], step.rows
                )
        raise NotImplementedError(type(op).__name__)

    def _bind_attention(self, stage: fusion.Attend) -> Runner:
        op = stage.op
        sinks, dtype = self._weights.optional(op.sinks), self._stored_as(op)
        q, k = self._bind_heads(stage.q), self._bind_heads(stage.k)

        def run(step: Pass) -> torch.Tensor:
            cache, rows = step.state[op], step.rows.seen_by(op)
            queries = attention.prepare(q(step), k(step), step[op.v], cache, rows)
            return attention.attend(op, queries, cache, sinks, rows, step.block_tables, dtype)

        return run

    def _bind_heads(self, path: fusion.HeadPath) -> Callable[[Pass], attention.Heads]:
        weight = self._weights.floats(path.norm.weight) if path.norm else None
        epsilon = path.norm.epsilon if path.norm else 0.0
        return lambda step: attention.Heads(
            step[path.x], weight, epsilon, step[path.angles] if path.angles else None
        )


def _without_kernel(op: Op) -> str | None:
    match op:
        case Cache() | MixStreams():
            return "sparse attention or a residual of several streams"
        case ops.SelectiveScan():
            return "Mamba-2's scan"
        case ops.DeltaRule(rate=None):
            return "a decay for each column"
        case ops.GatedMlp() | ops.Experts() if op.limit:
            return "a limit on SwiGLU"
        case ops.SigmoidRoute():
            return "sigmoid routing"
        case ops.LearnedRoute() if op.top_groups < op.groups:
            return "routing within groups"
        case ops.Concatenate() | ops.HeadLinear():
            return "latent attention"
        case ops.Attention() if op.values_in_keys:
            return "latent attention"
        case ops.Attention() if op.relative_bias:
            return "a bias for relative positions"
        case ops.GatedMlp(mlp=ops.Mlp(gate=None)) | ops.Experts(experts=(ops.Mlp(gate=None), *_)):
            return "an MLP without a gate"
    return None


def _biased(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x if bias is None else x + bias


def _scaled(route: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    if scales is None:
        return route
    chosen, shares = route.chunk(2, 1)
    return torch.cat([chosen, shares * scales[chosen.long()]], 1)


def _mlp(
    x: Op,
    first: matmul.Layer,
    down: matmul.Layer,
    gains: matmul.Gains | None,
    scale: float,
    as_terms: bool,
) -> Runner:
    def run(step: Pass) -> torch.Tensor:
        inner = matmul.gated_linear(step[x], first, step.rows.token, gains)
        return matmul.linear(inner, down, scale, as_terms)

    return run


def _experts(
    op: ops.Experts, first: matmul.Layer, down: matmul.Layer, stage: fusion.Branch
) -> Runner:
    def run(step: Pass) -> torch.Tensor:
        groups = routing.group(step[op.route], step.rows.remaining, len(op.experts))
        terms = matmul.experts(step[op.x], step[op.route], groups, first, down, stage.scale)
        return terms if stage.as_terms else norm.add(terms)

    return run
