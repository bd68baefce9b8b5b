"""Qwen3.5, dense or with experts: Qwen3-Next with its projections stored apart."""

from dataclasses import replace
from functools import partial

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, qwen3_5_vision, qwen3_next
from shunter.models.blocks import gguf, ollama, towers
from shunter.models.model import Model
from shunter.plan import Op

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
GGUF_ARCHITECTURES = ("qwen35", "qwen35moe")
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion(rearranges=("*.linear_attn.*",)))


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip("mtp.*", *ollama.BUNDLED)  # `qwen3_mtp` reads the first.
    config = blocks.text_config(checkpoint.config)
    tower = partial(qwen3_5_vision.build, checkpoint, weights / "model.visual", config)
    vision = towers.optional_vision(checkpoint, weights, ("model.visual.*",), tower)
    config = config.updated(use_mrope=vision is not None)
    nested = "model.language_model.embed_tokens.weight" in weights
    hidden = backbone(config, weights / ("model.language_model" if nested else "model"))
    return replace(blocks.language_model(checkpoint, weights, hidden, config), vision=vision)


def backbone(config: Config, weights: Weights) -> Op:
    """From tokens to the final norm."""
    # Its reference reads none of these keys.
    config = config.updated(norm_topk_prob=True, mlp_only_layers=None, decoder_sparse_step=None)
    return qwen3_next.backbone(config, weights, interleaved=False)


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    own.only("ssm.v_head_reordered", True)
    heads, width = own.count("ssm.time_step_rank"), own.count("ssm.inner_size")
    file = gguf.split(file, "attn_qkv_gate", "attn_qkv", {"attn_gate": width})
    file = gguf.split(file, "ssm_beta_alpha", "ssm_beta", {"ssm_alpha": heads})
    config, tensors = qwen3_next.from_gguf(file)
    config.values["rope_parameters"]["mrope_section"] = own.values.get("rope.dimension_sections")
    model_type = "qwen3_5_moe_text" if gguf.has_experts(file) else "qwen3_5_text"
    return config.updated(model_type=model_type, linear_value_heads_tiled=True), tensors
