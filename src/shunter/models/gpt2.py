"""GPT-2: learned positions, layer norms, biases everywhere, and an MLP without a gate."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.blocks.attention import MAX_HEAD_SIZE
from shunter.models.blocks.decoder import layer_count
from shunter.models.model import Model
from shunter.plan import Activate, Attention, Linear, Lookup, Norm, Op

MODEL_TYPES = ("gpt2",)
GGUF_ARCHITECTURES = ("gpt2",)
# The converter transposes a layer's LoRAs as it does its matrices, though PEFT's need no turning.
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion(garbles=("blk.*",)))

_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    config = config.updated(
        **{new: config.count(config.spelling(old, new)) for old, new in _KEYS.items()}
    )
    config.only("add_cross_attention", False)
    body = weights if "wte.weight" in weights else weights / "transformer"
    body.skip("h.*.attn.bias", "h.*.attn.masked_bias")  # The causal mask.
    activation = blocks.mlp_activation(config, "activation_function", "gelu_new")

    x = blocks.embed(config, body, "wte")
    positions = body.take("wpe.weight", config.count("max_position_embeddings"), x.width)
    x += Lookup(positions, by_position=True)
    inner = config.count("n_inner", 4 * x.width)
    for index in range(layer_count(config)):
        layer = body / "h" / index
        x += _attention(_norm(x, layer / "ln_1", config), layer / "attn", config, index)
        (up,) = _conv1d(_norm(x, layer / "ln_2", config), layer / "mlp.c_fc", config, inner)
        x += _conv1d(Activate(up, activation), layer / "mlp.c_proj", config, x.width)[0]
    hidden = _norm(x, body / "ln_f", config)
    return blocks.language_model(checkpoint, weights, hidden, config, tied=True)


def _attention(x: Op, weights: Weights, config: Config, layer: int) -> Op:
    size, rest = divmod(x.width, config.count("num_attention_heads"))
    if rest or size > MAX_HEAD_SIZE:
        problem = f"must divide {x.width} columns into heads of at most {MAX_HEAD_SIZE}"
        raise config.error("n_head", problem)
    scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        scale /= layer + 1
    q, k, v = _conv1d(x, weights / "c_attn", config, x.width, parts=3)
    return _conv1d(Attention(q, k, v, size, scale), weights / "c_proj", config, x.width)[0]


def _norm(x: Op, weights: Weights, config: Config) -> Op:
    weight, bias = weights.take("weight", x.width), weights.take("bias", x.width)
    return Norm(x, weight, config.positive("layer_norm_epsilon", 1e-5), bias, centred=True)


def _conv1d(x: Op, weights: Weights, config: Config, width: int, parts: int = 1) -> list[Op]:
    """Projections that share a matrix, which is `[in, out]` unless a converter has turned it."""
    if config.flag("conv1d_transposed", False):
        weight = weights.take("weight", parts * width, x.width)
    else:
        weight = weights.take("weight", x.width, parts * width).transposed()
    bias = weights.take("bias", parts * width)
    spans = ((part * width, (part + 1) * width) for part in range(parts))
    return [Linear(x, weight.rows(*span), bias.rows(*span)) for span in spans]


_GGUF_ENDS = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
}
_GGUF_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    keys = {"attention.layer_norm_epsilon": "layer_norm_epsilon", "feed_forward_length": "n_inner"}
    config = gguf.decoder_config(file, "gpt2", keys).updated(conv1d_transposed=True)
    return config, gguf.rename(file, _GGUF_ENDS, _GGUF_LAYER, "blk", "h")
