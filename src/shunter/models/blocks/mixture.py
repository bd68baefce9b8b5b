"""Experts behind a learned router, and the ways in which their weights are stored.

Every layout gives each expert tensors of its own that cover only its bytes of the file, because
experts may be read from disk one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shunter.checkpoints import Config, Weights
from shunter.models.blocks.dense import MLP_NAMES, linear, mlp_activation, take_mlp
from shunter.plan import Activation, Experts, LearnedRoute, Mlp, Op

Layout = Callable[[Weights, int, int, int], list[Mlp]]
"""Takes the weights of a number of experts of a given outer and inner width."""


def separate_experts(names: tuple[str, str, str] = MLP_NAMES) -> Layout:
    def take(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
        return [take_mlp(weights / "experts" / e, outer, inner, names) for e in range(count)]

    return take


def fused_experts(first: str = "experts.gate_up_proj", second: str = "experts.down_proj") -> Layout:
    """Two stacks. In the first, each expert's gate is followed by its up."""

    def take(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
        both = weights.take(first, count, 2 * inner, outer)
        down = weights.take(second, count, outer, inner)
        return [
            Mlp(both[e].rows(0, inner), both[e].rows(inner, 2 * inner), down[e])
            for e in range(count)
        ]

    return take


def _stacked_experts(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
    """A stack for each projection, and for each bias if there are any."""
    if (fused := "experts.gate_up_proj.weight") in weights:
        return fused_experts(fused, "experts.down_proj.weight")(weights, count, outer, inner)
    gate = weights.take("experts.gate_proj.weight", count, inner, outer)
    up = weights.take("experts.up_proj.weight", count, inner, outer)
    down = weights.take("experts.down_proj.weight", count, outer, inner)
    if "experts.down_proj.bias" not in weights:
        return [Mlp(gate[e], up[e], down[e]) for e in range(count)]
    gate_bias = weights.take("experts.gate_proj.bias", count, inner)
    up_bias = weights.take("experts.up_proj.bias", count, inner)
    down_bias = weights.take("experts.down_proj.bias", count, outer)
    return [
        Mlp(gate[e], up[e], down[e], (gate_bias[e], up_bias[e], down_bias[e])) for e in range(count)
    ]


def _usual_experts(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
    layout = fused_experts() if "experts.gate_up_proj" in weights else separate_experts()
    return layout(weights, count, outer, inner)


@dataclass(frozen=True, slots=True)
class Mixture:
    """The routed MLP of every layer of one model. Calling it adds one layer's to the plan."""

    config: Config
    layout: Layout = _usual_experts
    """As the family publishes them. Stacked projections, as in GGUF, are always understood."""
    router: str = "gate"
    router_bias: bool = False
    renormalise: bool = True
    activation: Activation | None = None

    def __call__(self, x: Op, weights: Weights) -> Op:
        config = self.config
        count = config.count(config.spelling("num_local_experts", "num_experts"))
        top_k = config.count("num_experts_per_tok", most=count)
        inner = config.count(config.spelling("moe_intermediate_size", "intermediate_size"))
        logits = linear(x, weights / self.router, count, self.router_bias)
        layout = _stacked_experts if "experts.down_proj.weight" in weights else self.layout
        return Experts(
            x,
            LearnedRoute(top_k, logits, self.renormalise),
            tuple(layout(weights, count, x.width, inner)),
            self.activation or mlp_activation(config),
        )
