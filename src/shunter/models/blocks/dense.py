"""Norms, projections and gated MLPs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shunter.checkpoints import Config, Weights
from shunter.plan import Activation, GatedMlp, Linear, Mlp, Norm, Op, Tensor

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


@dataclass(frozen=True, slots=True)
class RmsNorm:
    epsilon: float
    offset: float = 0.0
    """Added to the stored weights."""

    @staticmethod
    def of(config: Config, offset: float = 0.0) -> RmsNorm:
        return RmsNorm(config.positive("rms_norm_eps", 1e-6), offset)

    def __call__(self, x: Op, weights: Weights, head_size: int | None = None) -> Op:
        weight = weights.take("weight", head_size or x.width)
        if self.offset:
            weight = Tensor.of(weight.floats() + self.offset, weight.name)
        return Norm(x, weight, self.epsilon)


def linear(x: Op, weights: Weights, width: int, bias: bool = False) -> Op:
    weight = weights.take("weight", width, x.width)
    return Linear(x, weight, weights.take("bias", width) if bias else None)


def split_linear(x: Op, weights: Weights, widths: Sequence[int], bias: bool = False) -> list[Op]:
    """Several projections that are stored as one."""
    weight = weights.take("weight", sum(widths), x.width)
    biases = weights.take("bias", sum(widths)) if bias else None
    parts = pairwise([0, *accumulate(widths)])
    return [Linear(x, weight.rows(*part), biases and biases.rows(*part)) for part in parts]


def gated_mlp(x: Op, weights: Weights, config: Config) -> Op:
    width = config.count("intermediate_size")
    mlp = take_mlp(weights, x.width, width, bias=config.flag("mlp_bias", False))
    return GatedMlp(x, mlp, mlp_activation(config))


def mlp_activation(config: Config, key: str = "hidden_act", usual: str = "silu") -> Activation:
    return config.choice(key, _ACTIVATIONS, usual)


def take_mlp(
    weights: Weights,
    outer: int,
    inner: int,
    names: tuple[str, str, str] = MLP_NAMES,
    bias: bool = False,
) -> Mlp:
    gate, up, down = (weights / name for name in names)
    return Mlp(
        gate.take("weight", inner, outer),
        up.take("weight", inner, outer),
        down.take("weight", outer, inner),
        (gate.take("bias", inner), up.take("bias", inner), down.take("bias", outer))
        if bias
        else None,
    )


def take_fused_mlp(weights: Weights, outer: int, inner: int, gate_up: str, down: str) -> Mlp:
    """In the first matrix, the rows of the gate are followed by those of up."""
    both = weights.take(gate_up, 2 * inner, outer)
    return Mlp(both.rows(0, inner), both.rows(inner, 2 * inner), weights.take(down, outer, inner))
