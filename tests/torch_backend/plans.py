"""Small random plans that between them use every operation, in sizes that fill no tile evenly."""

import numpy as np

from shunter.backends.base import Capacity
from shunter.plan import Activation, Plan, Tensor, ops

VOCABULARY = 150
WIDTH = 96
CONTEXT = 160
CAPACITY = Capacity(rows=200, sequences=4, context=CONTEXT, blocks=48, slots=4)


class Parts:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, scale=1.0, mean=0.0):
        return Tensor.of(self.random.normal(mean, scale, shape))

    def matrix(self, outputs, inputs):
        return self.normal(outputs, inputs, scale=inputs**-0.5)

    def embed(self):
        return ops.Embed(self.normal(VOCABULARY, WIDTH))

    def linear(self, x, outputs, bias=False):
        return ops.Linear(x, self.matrix(outputs, x.width), self.normal(outputs) if bias else None)

    def norm(self, x, size=None, layer=False):
        weight = self.normal(size or x.width, scale=0.2, mean=1)
        return ops.Norm(x, weight, 1e-5, self.normal(weight.size) if layer else None, layer)

    def mlp(self, inner, bias=False, gain=1):
        gate, up = (self.normal(inner, WIDTH, scale=gain * WIDTH**-0.5) for _ in range(2))
        biases = (self.normal(inner), self.normal(inner), self.normal(WIDTH)) if bias else None
        return ops.Mlp(gate, up, self.normal(WIDTH, inner, scale=inner**-0.5 / gain**2), biases)

    def angles(self, pairs, magnitude=1.0):
        return ops.Angles(Tensor.of(100.0 ** -(np.arange(pairs) / pairs)), magnitude)

    def table_route(self, experts, weights=(0.7, 0.3)):
        table = Tensor.of(self.random.integers(0, experts, (len(weights), VOCABULARY)))
        return ops.TableRoute(len(weights), table, weights)

    def plan(self, x):
        return Plan(self.norm(x), self.matrix(VOCABULARY, WIDTH))


def token_routed():
    parts = Parts(1)
    x, angles = parts.embed(), parts.angles(16)
    for _ in range(2):
        u = parts.norm(x)
        q, k, v = (parts.linear(u, size) for size in (128, 64, 64))
        q, k = (ops.Rotate(parts.norm(each, 32), angles, 32) for each in (q, k))
        x = x + parts.linear(ops.Attention(q, k, v, 32, 32**-0.5), WIDTH)
        u = parts.norm(x)
        experts = ops.Experts(u, parts.table_route(3), tuple(parts.mlp(32) for _ in range(3)))
        x = x + (ops.GatedMlp(u, parts.mlp(544)) * 0.8 + experts * 2.0)
    return parts.plan(x)


def mixture():
    parts = Parts(2)
    x, angles = parts.embed() * 1.5, parts.angles(6, 1.2)
    u = parts.norm(x)
    q, k, v = (parts.linear(u, size, bias=True) for size in (144, 48, 48))
    q, k = (ops.Rotate(each, angles, 24) for each in (q, k))
    attended = ops.Attention(q, k, v, 24, 0.3, window=21, sinks=parts.normal(6))
    x = x + parts.linear(attended, WIDTH, bias=True) * 0.5
    for renormalise, activation in (True, Activation.CLAMPED_SILU), (False, Activation.GELU_TANH):
        u = parts.norm(x)
        route = ops.LearnedRoute(3, parts.linear(u, 5, bias=True), renormalise)
        experts = tuple(parts.mlp(32, bias=renormalise, gain=4) for _ in range(5))
        x = x + ops.Experts(u, route, experts, activation)
    tabled = ops.Experts(
        u, parts.table_route(5, (0.5, 0.3, 0.2)), tuple(parts.mlp(32) for _ in range(5))
    )
    x = ops.Rotate(x + tabled * parts.normal(WIDTH), angles, 48)
    gate = ops.Activate(parts.linear(u, 1), Activation.SIGMOID)
    return parts.plan(x + ops.GatedMlp(u, parts.mlp(64, bias=True), Activation.GELU) * gate)


def hybrid():
    parts = Parts(3)
    x = parts.embed()
    u = parts.norm(x)
    q, k, v = (
        ops.Activate(ops.ShortConv(parts.linear(u, size), parts.normal(size, 4)), Activation.SILU)
        for size in (48, 48, 64)
    )
    rate = Tensor.of(-parts.random.uniform(0.05, 1, 4))
    gates = parts.linear(u, 4), parts.linear(u, 4)
    remembered = ops.DeltaRule(q, k, v, *gates, rate, parts.normal(4), 24, 16, (0, 1, 1, 0))
    gated = parts.norm(remembered, 16) * ops.Activate(parts.linear(u, 64), Activation.SILU)
    return parts.plan(x + parts.linear(gated, WIDTH))


def monarch():
    parts = Parts(4)
    x = parts.embed()
    matrices = parts.normal(4, CONTEXT, CONTEXT, scale=0.1)
    mixed = ops.PositionMix(parts.norm(x), matrices, parts.normal(WIDTH, 4))
    x = x + mixed * parts.normal(WIDTH)
    return parts.plan(x + ops.GatedMlp(parts.norm(x), parts.mlp(64)))


def wide_heads():
    """The largest heads of any family, whose tiles take the most shared memory."""
    parts = Parts(7)
    x = parts.embed()
    q, k, v = (parts.linear(x, heads * 256) for heads in (8, 1, 1))
    return parts.plan(x + parts.linear(ops.Attention(q, k, v, 256, 0.1), WIDTH))


def _encode(parts, x):
    for window in None, 9:
        u = parts.norm(x, layer=True)
        q, k, v = (parts.linear(u, 32, bias=True) for _ in range(3))
        x = x + parts.linear(ops.Attention(q, k, v, 16, 0.25, window, causal=False), WIDTH)
        x = x + parts.linear(ops.Activate(parts.linear(x, 40), Activation.GELU), WIDTH)
    return Plan(x)


def encoder():
    parts = Parts(5)
    return _encode(parts, parts.embed())


def tower():
    parts = Parts(6)
    return _encode(parts, parts.linear(ops.Input(27), WIDTH, bias=True))


DECODERS = [token_routed, mixture, hybrid, monarch]
PLANS = [*DECODERS, encoder, tower]
