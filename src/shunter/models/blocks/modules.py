"""What sentence-transformers' modules compute from a text's hidden states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shunter.checkpoints import Config, Gguf, Weights
from shunter.checkpoints.pipeline import MODULES, Module, Pipeline
from shunter.choices import Pooling
from shunter.errors import LoadError
from shunter.models.blocks.gguf import computed
from shunter.models.blocks.towers import layer_norm
from shunter.plan import Activate, Activation, Constant, Linear, Op, Tensor

_MODES = {
    "cls": ("pooling_mode_cls_token", Pooling.CLS),
    "max": ("pooling_mode_max_tokens", Pooling.MAX),
    "mean": ("pooling_mode_mean_tokens", Pooling.MEAN),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", Pooling.MEAN_SQRT),
    "weightedmean": ("pooling_mode_weightedmean_tokens", Pooling.WEIGHTED_MEAN),
    "lasttoken": ("pooling_mode_lasttoken", Pooling.LAST),
}
"""Each mode's name, with the flag that older configs have for it, in the order of those flags."""
GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
GGUF_RANK = 4

_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
_GELU = "torch.nn.modules.activation.GELU"
_POOLED = "sentence_embedding"


def pooling_modes(config: Config) -> tuple[Pooling, ...]:
    """Several are put side by side."""
    key = "pooling_mode"
    if key not in config:
        flagged = (mode for flag, mode in _MODES.values() if config.flag(flag, False))
        return tuple(flagged) or (Pooling.MEAN,)
    stored = config.values[key]
    names = stored if isinstance(stored, list) and stored else [stored]
    return tuple(config.updated(pooling_mode=name).choice(key, _MODES)[1] for name in names)


def apply(modules: Sequence[Module], x: Op, weights: Weights) -> Op:
    """Those that follow the pooling, up to any last `Normalize`."""
    for module in modules:
        if module.kind not in ("Dense", "LayerNorm", "Dropout"):
            raise LoadError(f"{MODULES}: Shunter cannot run {module.kind!r:.80} at this place")
        module.config.only("module_input_name", _POOLED)
        module.config.only("module_output_name", _POOLED, "scores")
        named = {f"{module.path}.{name}": tensor for name, tensor in module.tensors.items()}
        weights.include({name: replace(tensor, name=name) for name, tensor in named.items()})
        if module.kind == "Dense":
            x = _dense(x, weights / module.path, module.config)
        elif module.kind == "LayerNorm":
            x = layer_norm(x, weights / module.path / "norm", 1e-5)
    return x


def exact_linear(x: Op, weights: Weights, width: int, bias: bool = False) -> Op:
    """A quantised matrix would round `x` to 8 bits, and a head is too small to gain by that."""
    weight = in_floats(weights.take("weight", width, x.width))
    return Linear(x, weight, weights.take("bias", width) if bias else None)


def in_floats(tensor: Tensor) -> Tensor:
    return computed(np.asarray, tensor) if tensor.dtype.quantised else tensor


def tanh(x: Op) -> Op:
    minus_one = Constant(Tensor.of(np.full((1, x.width), -1, np.float32)))
    return Activate(x * 2.0, Activation.SIGMOID) * 2.0 + minus_one


def from_gguf(file: Gguf) -> Pipeline:
    """The converter keeps the pooling, and any dense layers. llama.cpp always normalises."""
    own = file.hyperparameters
    own.only("pooling_type", 0, *GGUF_POOLING, GGUF_RANK)
    mode = GGUF_POOLING.get(own.count("pooling_type", 0, least=0))
    modules = [Module("Pooling", config=Config({"pooling_mode": mode}))] if mode else []
    for name in "dense_2", "dense_3":
        if weight := file.tensors.get(f"{name}.weight"):
            layer = {
                "out_features": weight.shape[0],
                "bias": False,
                "activation_function": _IDENTITY,
            }
            modules.append(Module("Dense", name, Config(layer)))
    return Pipeline([*modules, Module("Normalize")])


def _dense(x: Op, weights: Weights, config: Config) -> Op:
    config.only("use_residual", False)
    config.only("activation_function", _TANH, _GELU, _IDENTITY)
    x = exact_linear(x, weights / "linear", config.count("out_features"), config.flag("bias", True))
    activation = config.text("activation_function", _TANH)
    if activation == _GELU:
        return Activate(x, Activation.GELU)
    return tanh(x) if activation == _TANH else x
