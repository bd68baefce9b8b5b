"""Experts behind a learned router, and the ways in which their weights are stored.

Every loader gives each expert tensors of its own that cover only its bytes of the file, because
experts may be read from disk one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shunter.checkpoints import Config, Weights
from shunter.models.blocks.dense import MLP_NAMES, linear, mlp_activation, take_mlp
from shunter.plan import Activation, Experts, LearnedRoute, Mlp, Op, SigmoidRoute

ExpertLoader = Callable[[Weights, int, int, int], list[Mlp]]
"""Takes the weights of a number of experts of a given outer and inner width."""


def separate_experts(
    weights: Weights, count: int, outer: int, inner: int, names: tuple[str, str, str] = MLP_NAMES
) -> list[Mlp]:
    return [take_mlp(weights / "experts" / e, outer, inner, names) for e in range(count)]


def fused_experts(
    weights: Weights, count: int, outer: int, inner: int, *, gate_up: str, down: str
) -> list[Mlp]:
    """Two stacks. In the first, each expert's gate is followed by its up."""
    both = weights.take(gate_up, count, 2 * inner, outer)
    last = weights.take(down, count, outer, inner)
    return [
        Mlp(both[e].rows(0, inner), both[e].rows(inner, 2 * inner), last[e]) for e in range(count)
    ]


def _stacked_experts(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
    """As in GGUF: a stack for each projection, and for each bias if there are any."""
    weights /= "experts"
    if (fused := "gate_up_proj.weight") in weights:
        return fused_experts(weights, count, outer, inner, gate_up=fused, down="down_proj.weight")
    shapes = dict(zip(MLP_NAMES, [(inner, outer), (inner, outer), (outer, inner)], strict=True))
    gate, up, down = (weights.take(f"{name}.weight", count, *shapes[name]) for name in shapes)
    if "down_proj.bias" not in weights:
        return [Mlp(gate[e], up[e], down[e]) for e in range(count)]
    b = [weights.take(f"{name}.bias", count, shapes[name][0]) for name in shapes]
    return [Mlp(gate[e], up[e], down[e], (b[0][e], b[1][e], b[2][e])) for e in range(count)]


def usual_experts(
    weights: Weights, count: int, outer: int, inner: int, names: tuple[str, str, str] = MLP_NAMES
) -> list[Mlp]:
    """Fused, as transformers holds them, or else separate."""
    if (fused := "experts.gate_up_proj") in weights:
        return fused_experts(weights, count, outer, inner, gate_up=fused, down="experts.down_proj")
    return separate_experts(weights, count, outer, inner, names)


def take_experts(
    weights: Weights, count: int, outer: int, inner: int, loader: ExpertLoader = usual_experts
) -> list[Mlp]:
    """GGUF's stacks if it has them, and otherwise as `loader` says that the family stores them."""
    load = _stacked_experts if "experts.down_proj.weight" in weights else loader
    return load(weights, count, outer, inner)


def expert_count(config: Config) -> int:
    return config.count(config.spelling("num_local_experts", "num_experts", "n_routed_experts"))


def grouping(config: Config, grouped: bool) -> tuple[int, int, int]:
    """How many experts a token uses, how many groups they form, and how many of those it uses."""
    count = expert_count(config)
    groups = config.count("n_group", 1) if grouped else 1
    if count % groups:
        raise config.error("n_group", f"does not divide {count} experts")
    top_groups = config.count("topk_group", 1, most=groups) if groups > 1 else 1
    top_k = config.count("num_experts_per_tok", most=count // groups * top_groups)
    return top_k, groups, top_groups


def sigmoid_route(
    x: Op, weights: Weights, config: Config, bias: str | None, epsilon: float, grouped: bool = False
) -> SigmoidRoute:
    """`bias` names the tensor that was tuned to balance the experts' loads."""
    count = expert_count(config)
    top_k, groups, top_groups = grouping(config, grouped)
    return SigmoidRoute(
        top_k,
        linear(x, weights / "gate", count),
        config.flag("norm_topk_prob", True),
        bias=weights.take(bias, count) if bias else None,
        epsilon=epsilon,
        groups=groups,
        top_groups=top_groups,
    )


@dataclass(frozen=True, slots=True)
class SparseMoe:
    """The routed MLP of every layer of one model. Calling it adds one layer's to the plan."""

    config: Config
    loader: ExpertLoader = usual_experts
    router: str = "gate"
    router_bias: bool = False
    renormalise: bool = True
    activation: Activation | None = None

    def __call__(self, x: Op, weights: Weights) -> Op:
        config = self.config
        count = expert_count(config)
        top_k = config.count("num_experts_per_tok", most=count)
        inner = config.count(config.spelling("moe_intermediate_size", "intermediate_size"))
        logits = linear(x, weights / self.router, count, self.router_bias)
        return Experts(
            x,
            LearnedRoute(top_k, logits, self.renormalise),
            tuple(take_experts(weights, count, x.width, inner, self.loader)),
            self.activation or mlp_activation(config),
        )
