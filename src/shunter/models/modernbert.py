"""ModernBERT: a bidirectional encoder in which most layers see only nearby tokens."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.choices import Pooling
from shunter.models import blocks
from shunter.models.blocks import encoders, gguf, modules, pooled
from shunter.models.model import Model
from shunter.plan import (
    Activate,
    Angles,
    Attention,
    Embed,
    GatedMlp,
    Linear,
    Mlp,
    Norm,
    Op,
    Rotate,
)

MODEL_TYPES = ("modernbert",)
GGUF_ARCHITECTURES = ("modern-bert",)

_KINDS = _GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BASES = {_GLOBAL: ("global_rope_theta", 160_000), _LOCAL: ("local_rope_theta", 10_000)}
_POOLING = {"cls": Pooling.CLS, "mean": Pooling.MEAN}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    hidden = backbone(config, pooled.body(weights, "model", "embeddings.tok_embeddings.weight"))

    def classifier(x: Op) -> tuple[Pooling, Op]:
        bias = config.flag("classifier_bias", False)
        x = modules.exact_linear(x, weights / "head.dense", x.width, bias)
        x = Activate(x, blocks.mlp_activation(config, "classifier_activation", "gelu"))
        x = _norm(x, weights / "head.norm", config)
        pooling = config.choice("classifier_pooling", _POOLING, "cls")
        return pooling, modules.exact_linear(x, weights / "classifier", 1, bias=True)

    weights.skip("head.*", "decoder.*")  # Those of pre-training.
    positions = config.count("max_position_embeddings", 8192)
    return pooled.encoder(checkpoint, weights, hidden, config, positions, classifier)


def backbone(config: Config, weights: Weights) -> Op:
    """From tokens to the final norm."""
    for key in ("attention_bias", "mlp_bias", "norm_bias"):
        config.only(key, False)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % heads:
        raise config.error("num_attention_heads", f"does not divide hidden_size, {width}")
    head_size = width // heads
    angles = {kind: _angles(config, kind, head_size) for kind in _KINDS}
    windows = {_GLOBAL: None, _LOCAL: config.count("local_attention", 128) // 2 + 1}
    layers = blocks.layers(config, weights)
    interval = config.count("global_attn_every_n_layers", 3)
    usual = [_LOCAL if index % interval else _GLOBAL for index in range(len(layers))]

    table = weights.take("embeddings.tok_embeddings.weight", config.count("vocab_size"), width)
    x = _norm(Embed(table), weights / "embeddings.norm", config)
    for layer, kind in zip(layers, blocks.layer_types(config, _KINDS, usual), strict=True):
        normed = x if layer is layers[0] else _norm(x, layer / "attn_norm", config)
        x += _attention(normed, layer / "attn", angles[kind], head_size, windows[kind])
        x += _mlp(_norm(x, layer / "mlp_norm", config), layer / "mlp", config)
    return _norm(x, weights / "final_norm", config)


def _norm(x: Op, weights: Weights, config: Config) -> Op:
    return Norm(x, weights.take("weight", x.width), config.positive("norm_eps", 1e-5), centred=True)


def _attention(x: Op, weights: Weights, angles: Angles, head_size: int, window: int | None) -> Op:
    fused = weights.take("Wqkv.weight", 3 * x.width, x.width)
    q, k, v = (Linear(x, fused.rows(i * x.width, (i + 1) * x.width)) for i in range(3))
    turned = Rotate(q, angles, head_size), Rotate(k, angles, head_size)
    mixed = Attention(*turned, v, head_size, head_size**-0.5, window, causal=False)
    return blocks.linear(mixed, weights / "Wo", x.width)


def _mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("intermediate_size")
    fused = weights.take("Wi.weight", 2 * inner, x.width)
    down = weights.take("Wo.weight", x.width, inner)
    mlp = Mlp(fused.rows(0, inner), fused.rows(inner, 2 * inner), down)
    return GatedMlp(x, mlp, blocks.mlp_activation(config, "hidden_activation", "gelu"))


def _angles(config: Config, kind: str, head_size: int) -> Angles:
    """Each kind of layer has its own base. The older `rope_scaling` applies to both kinds."""
    own = config.section("rope_parameters").section(kind)
    scaling = {**own.values, **config.section("rope_scaling").values}
    base = config.positive(*_BASES[kind])
    config = config.updated(rope_scaling=None, rope_parameters=scaling, rope_theta=base)
    return blocks.rope_angles(config, head_size)


_GGUF_KEYS = {
    # The converter writes the second of these for `norm_eps`, and older files have the first.
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "attention.sliding_window": "local_attention",
    "attention.sliding_window_pattern": "global_attn_every_n_layers",
    "hidden_activation": "hidden_activation",
    "rope.freq_base": "global_rope_theta",
    "rope.freq_base_swa": "local_rope_theta",
}
_GGUF_ENDS = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}
_GGUF_LAYER = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    """Files from before the classifier's pooling was recorded are of models that take the mean."""
    own, key = file.hyperparameters, "classifier.pooling_type"
    own.only(key, *modules.GGUF_POOLING)
    config = encoders.gguf_config(file, "modernbert", _GGUF_KEYS).updated(
        classifier_pooling=modules.GGUF_POOLING[own.count(key, 1)],
        classifier_bias="cls.bias" in file.tensors,
    )
    return config, encoders.gguf_tensors(file, _GGUF_ENDS, _GGUF_LAYER, "layers")
