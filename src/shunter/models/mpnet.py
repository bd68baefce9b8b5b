"""MPNet: BERT with T5's relative positions, whose one table all the layers share."""

from bisect import bisect_right

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.choices import Pooling
from shunter.models import blocks
from shunter.models.blocks import encoders, pooled, towers
from shunter.models.model import Model
from shunter.plan import Attention, Op, Tensor

MODEL_TYPES = ("mpnet",)

_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)
"""The least distance in each bucket of one direction. From 8 on they grow by the root of two."""


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    body = pooled.body(weights, "mpnet", "embeddings.word_embeddings.weight")
    tables = body / "embeddings"

    x = blocks.embed(config, tables, "word_embeddings")
    positions = encoders.positions(config, tables, unused=2)
    window = positions.table.shape[0]
    bias = _relative_bias(config, body / "encoder.relative_attention_bias", window)
    x = encoders.layer_norm(x + positions, tables / "LayerNorm", config)
    for layer in blocks.layers(config, body / "encoder", "layer"):
        x += _attention(x, layer / "attention.attn", config, bias)
        x = encoders.layer_norm(x, layer / "attention.LayerNorm", config)
        x += encoders.mlp(x, layer, config)
        x = encoders.layer_norm(x, layer / "output.LayerNorm", config)

    def classifier(row: Op) -> tuple[Pooling, Op]:
        return encoders.classifier(
            row, weights / "classifier.dense", weights / "classifier.out_proj"
        )

    body.skip("pooler.*")
    weights.skip("lm_head.*")
    return pooled.encoder(checkpoint, weights, x, config, window, classifier)


def _attention(x: Op, weights: Weights, config: Config, bias: Tensor) -> Op:
    size = towers.head_size(config, "num_attention_heads")
    q, k, v = (blocks.linear(x, weights / name, x.width, bias=True) for name in "qkv")
    mixed = Attention(q, k, v, size, size**-0.5, causal=False, relative_bias=bias)
    return blocks.linear(mixed, weights / "o", x.width, bias=True)


def _relative_bias(config: Config, weights: Weights, window: int) -> Tensor:
    half = len(_BUCKET_STARTS)
    config.only("relative_attention_num_buckets", 2 * half)
    table = weights.take("weight", 2 * half, config.count("num_attention_heads"))
    offsets = range(1 - window, window)
    buckets = [bisect_right(_BUCKET_STARTS, abs(each)) - 1 + half * (each > 0) for each in offsets]
    return table.take(np.array(buckets)).transposed()
