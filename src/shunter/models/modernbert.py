"""ModernBERT: a bidirectional encoder in which most layers see only nearby tokens.

It has no head, so it is served only as the backbone of another family.
"""

from shunter.checkpoints import Config, Weights
from shunter.models import blocks
from shunter.plan import (
    Activation,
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

_KINDS = _GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BASES = {_GLOBAL: ("global_rope_theta", 160_000), _LOCAL: ("local_rope_theta", 10_000)}


def backbone(config: Config, weights: Weights) -> Op:
    """From tokens to the final norm."""
    config.only("hidden_activation", "gelu")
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

    def norm(x: Op, weights: Weights) -> Op:
        epsilon = config.positive("norm_eps", 1e-5)
        return Norm(x, weights.take("weight", width), epsilon, centred=True)

    table = weights.take("embeddings.tok_embeddings.weight", config.count("vocab_size"), width)
    x = norm(Embed(table), weights / "embeddings.norm")
    for layer, kind in zip(layers, blocks.layer_types(config, _KINDS, usual), strict=True):
        normed = x if layer is layers[0] else norm(x, layer / "attn_norm")
        x += _attention(normed, layer / "attn", angles[kind], head_size, windows[kind])
        x += _mlp(norm(x, layer / "mlp_norm"), layer / "mlp", config.count("intermediate_size"))
    return norm(x, weights / "final_norm")


def _attention(x: Op, weights: Weights, angles: Angles, head_size: int, window: int | None) -> Op:
    fused = weights.take("Wqkv.weight", 3 * x.width, x.width)
    q, k, v = (Linear(x, fused.rows(i * x.width, (i + 1) * x.width)) for i in range(3))
    turned = Rotate(q, angles, head_size), Rotate(k, angles, head_size)
    mixed = Attention(*turned, v, head_size, head_size**-0.5, window, causal=False)
    return blocks.linear(mixed, weights / "Wo", x.width)


def _mlp(x: Op, weights: Weights, inner: int) -> Op:
    fused = weights.take("Wi.weight", 2 * inner, x.width)
    down = weights.take("Wo.weight", x.width, inner)
    return GatedMlp(
        x, Mlp(fused.rows(0, inner), fused.rows(inner, 2 * inner), down), Activation.GELU
    )


def _angles(config: Config, kind: str, head_size: int) -> Angles:
    """Each kind of layer has its own base. The older `rope_scaling` applies to both kinds."""
    own = config.section("rope_parameters").section(kind)
    scaling = {**own.values, **config.section("rope_scaling").values}
    base = config.positive(*_BASES[kind])
    config = config.updated(rope_scaling=None, rope_parameters=scaling, rope_theta=base)
    return blocks.rope_angles(config, head_size)
