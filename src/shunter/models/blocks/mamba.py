"""The Mamba-2 layer of Granite 4 and Nemotron-H, which spell its settings differently."""

import math

import numpy as np

from shunter.checkpoints import Config, Gguf, Weights
from shunter.models.blocks import dense, gguf, recurrent
from shunter.plan import Activate, Activation, Norm, Op, SelectiveScan, Tensor

# Version 5 of transformers saves infinity as an object.
_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])


def mamba2(x: Op, weights: Weights, config: Config, epsilon: float) -> Op:
    config.only(config.spelling("mamba_hidden_act", "hidden_act"), "silu")
    # `time_step_min` and `time_step_max` only initialise training.
    config.only(config.spelling("mamba_dt_limit", "time_step_limit"), *_NO_LIMIT)
    heads = config.count(config.spelling("mamba_num_heads", "mamba_n_heads"))
    inner = heads * config.count(config.spelling("mamba_head_dim", "mamba_d_head"))
    state_size = config.count(config.spelling("ssm_state_size", "mamba_d_state"))
    groups = config.count(key := config.spelling("mamba_n_groups", "n_groups"))
    if heads % groups:
        raise config.error(key, f"does not divide {heads} heads")
    biased = config.flag(config.spelling("use_bias", "mamba_proj_bias"), False)
    length = config.count(config.spelling("mamba_d_conv", "conv_kernel"))
    conv_biased = config.flag(config.spelling("mamba_conv_bias", "use_conv_bias"), True)

    widths = [inner, inner, groups * state_size, groups * state_size, heads]
    gate, *parts, step = dense.split_linear(x, weights / "in_proj", widths, biased)
    convolved = recurrent.short_conv(parts, weights / "conv1d", length, conv_biased)
    values, b, c = (Activate(part, Activation.SILU) for part in convolved)
    step_bias, skip = weights.take("dt_bias", heads), weights.take("D", heads)
    rate = recurrent.decay_rate(weights, heads)
    mixed = SelectiveScan(values, b, c, step, rate, step_bias, skip, state_size)

    # Each group is normed alone, but every column has a weight of its own.
    gated = mixed * Activate(gate, Activation.SILU)
    normed = Norm(gated, Tensor.of(np.ones(inner // groups)), epsilon)
    scaled = normed * weights.take("norm.weight", inner)
    return dense.linear(scaled, weights / "out_proj", x.width, biased)


GGUF_KEYS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}


def gguf_names(module: str) -> dict[str, str]:
    """The names of a layer's tensors, which the family keeps under `module`."""
    names = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_dt.bias": "dt_bias",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {stored: f"{module}.{name}" for stored, name in names.items()}


def restored(file: Gguf, config: Config, tensors: gguf.Tensors, module: str) -> gguf.Restored:
    """Adds the settings that the file only implies, and undoes the converter's reshaping."""
    own = file.hyperparameters
    config = config.updated(
        mamba_d_head=own.count("ssm.inner_size") // own.count("ssm.time_step_rank"),
        mamba_conv_bias=any(name.endswith("ssm_conv1d.bias") for name in file.tensors),
        mamba_proj_bias=any(name.endswith("ssm_in.bias") for name in file.tensors),
    )

    def flat(tensor: Tensor) -> Tensor:
        return tensor.reshaped(tensor.size)

    changes = {
        "*.A_log": lambda rate: gguf.log_rate(flat(rate)),
        "*.D": flat,
        f"*.{module}.norm.weight": flat,
        "*.conv1d.weight": gguf.depthwise,
    }
    return config, gguf.edit(tensors, changes)
