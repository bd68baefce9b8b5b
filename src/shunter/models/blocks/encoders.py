"""What BERT and its descendants share."""

from collections.abc import Mapping

import numpy as np

from shunter.checkpoints import Config, Gguf, Weights
from shunter.choices import Pooling
from shunter.errors import LoadError
from shunter.models.blocks import gguf
from shunter.models.blocks.decoder import MAX_LAYERS
from shunter.models.blocks.dense import mlp_activation
from shunter.models.blocks.modules import exact_linear, tanh
from shunter.models.blocks.pooled import CLASSIFIES
from shunter.plan import GatedMlp, Lookup, Mlp, Norm, Op, TypeLookup

_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "context_length": "max_position_embeddings",
}


def layer_norm(x: Op, weights: Weights, config: Config) -> Op:
    """The first releases of BERT kept TensorFlow's names for the two tensors."""
    names = ("gamma", "beta") if "gamma" in weights else ("weight", "bias")
    weight, bias = (weights.take(name, x.width) for name in names)
    return Norm(x, weight, config.positive("layer_norm_eps", 1e-12), bias, centred=True)


def positions(config: Config, weights: Weights, unused: int) -> Lookup:
    """RoBERTa's table, and MPNet's, begin with some rows that no position has."""
    count = config.count("max_position_embeddings", least=unused + 1)
    table = weights.take("position_embeddings.weight", count, config.count("hidden_size"))
    weights.skip("position_ids")
    return Lookup(table.rows(unused, count), by_position=True)


def token_types(config: Config, weights: Weights, *, both: bool = True) -> Op:
    """Without `both`, or a row for it, a pair's second text is of the first type too."""
    shape = config.count("type_vocab_size", 2), config.count("hidden_size")
    table = weights.take("token_type_embeddings.weight", *shape)
    return TypeLookup(table.take(np.array([0, int(both and shape[0] > 1)])))


def mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("intermediate_size")
    up, down = weights / "intermediate.dense", weights / "output.dense"
    matrices = up.take("weight", inner, x.width), down.take("weight", x.width, inner)
    biases = up.take("bias", inner), down.take("bias", x.width)
    return GatedMlp(x, Mlp(None, *matrices, biases), mlp_activation(config, usual="gelu"))


def classifier(x: Op, dense: Weights, output: Weights) -> tuple[Pooling, Op]:
    pooled = tanh(exact_linear(x, dense, x.width, bias=True))
    return Pooling.CLS, exact_linear(pooled, output, 1, bias=True)


def gguf_config(file: Gguf, model_type: str, keys: Mapping[str, str] = {}) -> Config:
    own = file.hyperparameters
    own.only("attention.causal", False)
    if "token_embd.weight" not in file.tensors:
        raise LoadError(f"tensor token_embd.weight is missing from {file.files[0]}")
    labels = file.tensors.get("cls.output.weight")
    return own.renamed({**_KEYS, **keys}).updated(
        model_type=model_type,
        vocab_size=file.tensors["token_embd.weight"].shape[0],
        num_hidden_layers=own.count("block_count", most=MAX_LAYERS),
        type_vocab_size=file.metadata.count("tokenizer.ggml.token_type_count", 2),
        architectures=labels and [CLASSIFIES],
        num_labels=labels and (labels.shape[0] if len(labels.shape) > 1 else 1),
    )


def gguf_tensors(
    file: Gguf, ends: Mapping[str, str], layer: Mapping[str, str], module: str
) -> gguf.Tensors:
    """The converter drops the first axis of a matrix with one row."""
    tensors = gguf.rename(file, ends, layer, "blk", module)
    for name in (ends.get(stem, "") + ".weight" for stem in ("token_types", "cls.output")):
        if name in tensors and len(tensors[name].shape) == 1:
            tensors[name] = tensors[name].reshaped(1, tensors[name].size)
    return tensors
