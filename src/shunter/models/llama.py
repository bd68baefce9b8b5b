"""Llama, and the families that differ from it in details: SmolLM2, Mistral, Qwen2 and Qwen3."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, mixtral
from shunter.models.blocks import gguf, ollama, pooled
from shunter.models.model import Model
from shunter.plan import Op

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")
GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")
GGUF_ADAPTERS = {name: gguf.Conversion(permutes=name == "llama") for name in GGUF_ARCHITECTURES}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    if pooled.is_wanted(checkpoint):
        hidden = backbone(config, pooled.body(weights, "model", "embed_tokens.weight"))
        return pooled.decoder(checkpoint, weights, hidden, config)
    hidden = backbone(config, weights / "model")
    return blocks.language_model(checkpoint, weights, hidden)


def backbone(config: Config, weights: Weights, query_scale: Op | None = None) -> Op:
    """From tokens to the final norm."""
    variant = config.text("model_type", "llama")
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(
        config,
        input_bias=variant == "qwen2",
        head_norm=norm if variant == "qwen3" else None,
        query_scale=query_scale,
    )
    windows = _windows(config, variant)

    x = blocks.embed(config, weights)
    for layer, window in zip(blocks.layers(config, weights), windows, strict=True):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn", window)
        x += blocks.gated_mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    return norm(x, weights / "norm")


def _windows(config: Config, variant: str) -> list[int | None]:
    """Each variant reads only its own keys, whatever a config has inherited from another."""
    if variant in ("mistral", "ministral"):
        return blocks.attention_windows(config, blocks.sliding_window(config, 4096))
    if variant == "ministral3":
        return blocks.attention_windows(config, blocks.sliding_window(config))
    if variant in ("qwen2", "qwen3") and config.flag("use_sliding_window", False):
        first = config.count("max_window_layers", 28, least=0)  # Despite its name.
        return blocks.attention_windows(config, blocks.sliding_window(config, 4096), first)
    return blocks.attention_windows(config, None)


def from_gguf(file: Gguf) -> gguf.Restored:
    """GGUF's `llama` is also Mistral, whose window it does not record, and Mixtral."""
    variant = file.metadata.text("general.architecture")
    if variant == "llama" and gguf.has_experts(file):
        return mixtral.from_gguf(file)
    if variant == "llama" and "blk.0.attn_q.bias" in file.tensors and ollama.wrote(file):
        raise ollama.refusal(file, "attention biases that were not permuted with their weights")
    config = gguf.decoder_config(file, variant, {"classifier.output_labels": "classifier_labels"})
    if "cls.output.weight" in file.tensors:
        config = config.updated(architectures=[pooled.CLASSIFIES], num_labels=1)
    tensors = gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER, ends={"cls.output": "score"})
    return config, gguf.unpermute(tensors, config) if variant == "llama" else tensors
