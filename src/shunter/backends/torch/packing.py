"""Lays weights out as the kernels want them."""

from collections.abc import Sequence

import torch

from shunter.backends.torch.fusion import FoldedExperts
from shunter.backends.torch.kernels.matmul import Gains, Layer
from shunter.backends.torch.kernels.norm import Norm
from shunter.backends.torch.weights import Weights
from shunter.plan import Activation, ops


def norm(weights: Weights, op: ops.Norm) -> Norm:
    return Norm(weights.floats(op.weight), weights.optional(op.bias), op.epsilon, op.centred)


def linears(weights: Weights, parts: Sequence[ops.Linear]) -> Layer:
    weight = torch.cat([weights.read(op.weight, weights.dtype) for op in parts])
    if not any(op.bias for op in parts):
        return Layer(weight)
    zeros = torch.zeros(len(weight), device=weights.device)
    biases = [weights.floats(op.bias) if op.bias else zeros[: op.width] for op in parts]
    return Layer(weight, torch.cat(biases))


def mlp(weights: Weights, parts: ops.Mlp, activation: Activation) -> tuple[Layer, Layer]:
    gate, up, down = (weights.read(each, weights.dtype) for each in parts.matrices)
    first_bias = down_bias = None
    if parts.biases:
        gate_bias, up_bias, down_bias = (weights.floats(each) for each in parts.biases)
        first_bias = _interleave(gate_bias, up_bias)
    return Layer(_interleave(gate, up), first_bias, activation), Layer(down, down_bias)


def experts(weights: Weights, op: ops.Experts) -> tuple[Layer, Layer]:
    firsts, downs = zip(*(mlp(weights, each, op.activation) for each in op.experts), strict=True)
    return _stack(firsts), _stack(downs)


def folded(weights: Weights, stage: FoldedExperts) -> tuple[Layer, Layer, Gains]:
    shared, routed, route = stage.shared, stage.routed, stage.routed.route
    assert isinstance(route, ops.TableRoute)
    parts = (mlp(weights, each, shared.activation) for each in (shared.mlp, *routed.experts))
    firsts, downs = zip(*parts, strict=True)

    table = torch.zeros(route.table.shape[1], len(firsts), device=weights.device)
    table[:, 0] = stage.shared_scale
    tokens = torch.arange(len(table), device=weights.device)
    for chosen, share in zip(weights.read(route.table, torch.int64), route.weights, strict=True):
        table[tokens, 1 + chosen] += share * stage.routed_scale
    return (
        Layer(torch.cat([each.weight for each in firsts]), None, shared.activation),
        Layer(torch.cat([each.weight for each in downs], 1)),
        Gains(table, firsts[0].width, firsts[1].width),
    )


def route_tables(weights: Weights, routes: Sequence[ops.TableRoute]) -> torch.Tensor:
    """For each token, all the routes side by side."""
    columns = []
    for route in routes:
        chosen = weights.read(route.table, torch.float32).T
        columns += [chosen, chosen.new_tensor(route.weights).expand_as(chosen)]
    return torch.cat(columns, 1)


def _interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.stack([gate, up], 1).flatten(0, 1)


def _stack(layers: Sequence[Layer]) -> Layer:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    weight = torch.stack([layer.weight for layer in layers])
    return Layer(weight, torch.stack(biases) if biases else None, layers[0].activation)
