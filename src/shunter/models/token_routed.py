"""Complexity-ML's token-routed models, and their dense baseline.

There is no router: each layer stores a table from the token's id to its experts.
"""

from dataclasses import replace

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.models import blocks
from shunter.models.model import Model
from shunter.plan import Embed, Experts, GatedMlp, Mlp, Op, Plan, TableRoute, Tensor
from shunter.tasks import ModelCard, TextGeneration

MODEL_TYPES = ("deep", "complexity-deep", "DeepForCausalLM")

_SAMPLING = {
    "max_tokens": 256,
    "temperature": 0.8,
    "top_k": 50,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
}

# Features of the training framework that change the output and that no release uses.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "attention_type": ("gqa",),
    "norm_type": ("rmsnorm",),
    "hidden_act": ("silu",),
    "rope_type": ("standard",),
    "rope_fraction": (1.0,),
    "sliding_window": (),
    "active_num_experts": (),
    "active_expert_width": (),
    "shared_output_scale_first_layer": (),
    "shared_output_scale_last_layer": (),
    "routed_output_scale_first_layer": (),
    "routed_output_scale_last_layer": (),
    "learn_hash_channel_modulation": (False,),
    "learn_hash_pair_gates": (False,),
    "lsh_routing": (False,),
    "use_mup_attn_scale": (False,),
    "use_mup_output_mult": (False,),
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    for key, supported in _SUPPORTED.items():
        config.only(key, *supported)
    if not config.flag("disable_mu_guidance", False):
        config.only("use_mu_guidance", False)
    routed = (
        config.text("mlp_type", "") != "swiglu"
        and config.flag("use_token_routed_mlp", True)
        and config.count("num_experts", 4) > 1
    )
    mlp = _routed_mlp if routed else blocks.gated_mlp
    norm = blocks.RmsNorm(config.positive(config.spelling("rms_norm_eps", "norm_eps"), 1e-6))
    head_norm = blocks.RmsNorm(1e-6) if config.flag("use_qk_norm", True) else None
    attention = blocks.SelfAttention(config, head_norm=head_norm)
    body = weights / "model" if "model.embed_tokens.weight" in weights else weights

    x = blocks.embed(config, body)
    for layer in blocks.layers(config, body):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn")
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    model = blocks.language_model(checkpoint, weights, norm(x, body / "norm"), tied=True)
    # The authors' code would load both into one matrix, and keep whichever came last.
    if config.flag("tie_word_embeddings", True) and not _shares_head(model.plan):
        raise config.error("tie_word_embeddings", "is true, but lm_head.weight is not a copy")

    task = TextGeneration(
        _SAMPLING, add_special_tokens=False, template_is_optional=True, i64_context=True
    )
    card = ModelCard(
        owned_by="Pacific-i64",
        architecture="token-routed" if routed else "dense",
        details={**model.card.details, "mlp_type": "token_routed" if routed else "swiglu"},
    )
    return replace(model, task=task, card=card)


def _shares_head(plan: Plan) -> bool:
    return isinstance(plan.source, Embed) and plan.head is plan.source.table


def _routed_mlp(x: Op, weights: Weights, config: Config) -> Op:
    count = config.count("num_experts", 4)
    width = config.count("intermediate_size") // count
    # Unlike every other matrix, these are stored as [expert, in, out].
    gate = weights.take("gate_proj_w", count, x.width, width)
    up = weights.take("up_proj_w", count, x.width, width)
    down = weights.take("down_proj_w", count, width, x.width)
    experts = tuple(
        Mlp(gate[e].transposed(), up[e].transposed(), down[e].transposed()) for e in range(count)
    )
    routed = Experts(x, _route(weights, config, count), experts)
    if not config.flag("shared_expert", True):
        return routed

    shared_width = config.count("shared_intermediate_size", 0, least=0)
    shared_width = shared_width or weights.shape("shared_gate.weight", rank=2)[0]
    names = ("shared_gate", "shared_up", "shared_down")
    shared = GatedMlp(x, blocks.take_mlp(weights, x.width, shared_width, names))

    def factor(branch: str) -> float:
        if config.flag("use_shared_routed_gates", False):
            return float(weights.take(f"{branch}_output_gate").floats().item())
        return config.number(f"{branch}_output_scale", 1.0)

    return shared * factor("shared") + routed * factor("routed")


def _route(weights: Weights, config: Config, experts: int) -> TableRoute:
    weights.skip("pair_hash_route_codes", "pair_hash_expert_pairs", "token_to_expert")
    weights.skip("fused_route_codes", "fused_expert_pairs")
    tokens = config.count("vocab_size")
    hashed = "topk_token_to_expert" in weights
    stored_routes = weights.shape("topk_token_to_expert", rank=2)[0] if hashed else 1
    top_k = config.count(
        config.spelling("top_k", "num_experts_per_tok"), max(stored_routes, 1), most=experts
    )
    if hashed:
        table = weights.take_table("topk_token_to_expert", top_k, tokens, below=experts)
    else:
        first = weights.take_table("token_to_expert", tokens, below=experts)
        table = Tensor.of((first.read() + np.arange(top_k)[:, None]) % experts, first.name)

    if top_k == 1:
        return TableRoute(1, table, (1.0,))
    primary = config.number("top_k_primary_weight", 1 / top_k if hashed else 0.95)
    primary = min(max(primary, 0.0), 1.0)
    return TableRoute(top_k, table, (primary, *[(1 - primary) / (top_k - 1)] * (top_k - 1)))
