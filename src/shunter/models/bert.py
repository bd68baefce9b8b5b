"""BERT, and RoBERTa in its forms: encoders with learned positions and a norm after each sum."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.choices import Pooling
from shunter.errors import LoadError
from shunter.models import blocks
from shunter.models.blocks import encoders, gguf, pooled, towers
from shunter.models.model import Model
from shunter.plan import Attention, Op

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
GGUF_ARCHITECTURES = ("bert",)


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    config.only("position_embedding_type", "absolute")
    config.only("is_decoder", False)
    roberta = config.text("model_type") != "bert"
    body = pooled.body(
        weights, "roberta" if roberta else "bert", "embeddings.word_embeddings.weight"
    )
    tables = body / "embeddings"

    x = blocks.embed(config, tables, "word_embeddings")
    x += encoders.token_types(config, tables, both=not roberta)
    unused = config.count("pad_token_id", 1, least=0) + 1 if roberta else 0
    positions = encoders.positions(config, tables, unused)
    x = encoders.layer_norm(x + positions, tables / "LayerNorm", config)
    for layer in blocks.layers(config, body / "encoder", "layer"):
        x += _attention(x, layer / "attention", config)
        x = encoders.layer_norm(x, layer / "attention.output.LayerNorm", config)
        x += encoders.mlp(x, layer, config)
        x = encoders.layer_norm(x, layer / "output.LayerNorm", config)

    def classifier(row: Op) -> tuple[Pooling, Op]:
        if roberta:
            return encoders.classifier(
                row, weights / "classifier.dense", weights / "classifier.out_proj"
            )
        return encoders.classifier(row, body / "pooler.dense", weights / "classifier")

    body.skip("pooler.*")
    weights.skip("cls.*", "lm_head.*")  # The heads of pre-training.
    return pooled.encoder(checkpoint, weights, x, config, positions.table.shape[0], classifier)


def _attention(x: Op, weights: Weights, config: Config) -> Op:
    size = towers.head_size(config, "num_attention_heads")
    names = "query", "key", "value"
    q, k, v = (blocks.linear(x, weights / "self" / name, x.width, bias=True) for name in names)
    mixed = Attention(q, k, v, size, size**-0.5, causal=False)
    return blocks.linear(mixed, weights / "output.dense", x.width, bias=True)


_GGUF_ENDS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
_GGUF_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    """The converter cuts off RoBERTa's unused positions, which leaves it a BERT."""
    if "cls.output.weight" in file.tensors and "cls.weight" not in file.tensors:
        raise LoadError(
            f"{file.files[0]} lacks the pooler that BERT's classifier reads, since the converter "
            "drops it, and would give other scores than its model: serve the original folder"
        )
    config = encoders.gguf_config(file, "bert")
    width = config.count("hidden_size")
    file = gguf.split(file, "attn_qkv", "attn_q", {"attn_k": width, "attn_v": width})
    return config, encoders.gguf_tensors(file, _GGUF_ENDS, _GGUF_LAYER, "encoder.layer")
