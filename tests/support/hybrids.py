"""Tiny and published configs of LFM2, Granite 4-H and Nemotron-H."""

import math

from tests.support.configs import Release, tiny_config


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def _layer_types(count, attention, kinds):
    return [kinds[index in attention] for index in range(count)]


def _lfm2(model_type, architecture, **settings):
    usual = {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_L_cache": 4,
        "norm_eps": 1e-3,
    }
    return _without(tiny_config(model_type, architecture, **usual | settings), "rms_norm_eps")


_GRANITE = tiny_config(
    "granitemoehybrid",
    "GraniteMoeHybrid",
    layer_types=["mamba", "attention"],
    position_embedding_type="nope",
    attention_multiplier=0.3,
    embedding_multiplier=3.0,
    residual_multiplier=0.4,
    logits_scaling=0.6,
    intermediate_size=32,
    shared_intermediate_size=32,
    num_local_experts=0,
    num_experts_per_tok=0,
    mamba_expand=2,
    mamba_n_heads=4,
    mamba_d_head=32,
    mamba_n_groups=1,
    mamba_d_state=16,
    mamba_d_conv=3,
    mamba_chunk_size=32,
)


def _nemotron(pattern, **settings):
    config = tiny_config(
        "nemotron_h",
        "NemotronH",
        hybrid_override_pattern=pattern,
        num_hidden_layers=len(pattern),
        head_dim=32,
        layer_norm_epsilon=1e-3,
        tie_word_embeddings=False,
        mamba_num_heads=4,
        mamba_head_dim=48,
        n_groups=2,
        ssm_state_size=16,
        conv_kernel=3,
        chunk_size=32,
    )
    return _without(config, "rms_norm_eps") | settings


_NEMOTRON_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

CONFIGS = {
    # Two thirds of 100, times 1.25, round up to 96.
    "lfm2": _lfm2(
        "lfm2",
        "Lfm2",
        block_ff_dim=100,
        block_ffn_dim_multiplier=1.25,
        block_multiple_of=32,
        block_auto_adjust_ff_dim=True,
    ),
    "lfm2-moe": _lfm2(
        "lfm2_moe",
        "Lfm2Moe",
        num_dense_layers=1,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
    ),
    "granite-4-h": _GRANITE,
    "granite-4-h-moe": _GRANITE
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 64},
    "nemotron-h": _nemotron("M*-"),
    "nemotron-h-moe": _nemotron("ME*E", **_NEMOTRON_EXPERTS),
    "nemotron-h-latent-moe": _nemotron("*EM", moe_latent_size=32, **_NEMOTRON_EXPERTS),
}
GGUF_FILES = {name: (name,) for name in CONFIGS}

_LFM2 = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-5,
}
_GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100_352,
    "eos_token_id": 100_257,
    "tie_word_embeddings": True,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "rope_theta": 10_000,
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 12,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "mamba_d_conv": 4,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_n_heads": 48,
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "head_dim": 128,
    "attention_bias": False,
    "mlp_bias": False,
    "mamba_proj_bias": False,
    "use_bias": False,
    "use_conv_bias": True,
    "conv_kernel": 4,
    "n_groups": 8,
    "ssm_state_size": 128,
}

# These come from copies in public repositories, and not from the hub. Those of the configs of
# Granite 4.0 H Tiny and Nemotron 3 Nano were whole. The rest is pieced together from excerpts.
PUBLISHED = {
    "LiquidAI/LFM2-1.2B": Release(
        _LFM2
        | {
            "model_type": "lfm2",
            "vocab_size": 65_536,
            "eos_token_id": 7,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
            "block_auto_adjust_ff_dim": True,
            "block_ff_dim": 12_288,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "max_position_embeddings": 128_000,
            "rope_theta": 1e6,
        },
        context=128_000,
        end_of_turn=7,
    ),
    "LiquidAI/LFM2.5-350M": Release(
        _LFM2
        | {
            "model_type": "lfm2",
            "vocab_size": 65_536,
            "eos_token_id": 7,
            "tie_embedding": True,
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "num_hidden_layers": 16,
            "layer_types": _layer_types(16, (2, 5, 8, 10, 12, 14), ("conv", "full_attention")),
            "block_auto_adjust_ff_dim": True,
            "block_ff_dim": 6656,
            "intermediate_size": 6656,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "max_position_embeddings": 128_000,
            "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
        },
        context=128_000,
        end_of_turn=7,
    ),
    "LiquidAI/LFM2-8B-A1B": Release(
        _LFM2
        | {
            "model_type": "lfm2_moe",
            "vocab_size": 65_536,
            "eos_token_id": 7,
            "num_hidden_layers": 24,
            "layer_types": _layer_types(24, (2, 6, 10, 14, 18, 21), ("conv", "full_attention")),
            "intermediate_size": 7168,
            "moe_intermediate_size": 1792,
            "num_dense_layers": 2,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "use_expert_bias": True,
            "routed_scaling_factor": 1.0,
            "max_position_embeddings": 128_000,
            "rope_theta": 1e6,
        },
        context=128_000,
        end_of_turn=7,
    ),
    "ibm-granite/granite-4.0-h-350m": Release(
        _GRANITE_4
        | {
            "hidden_size": 768,
            "num_hidden_layers": 32,
            "layer_types": _layer_types(32, (10, 13, 17, 27), ("mamba", "attention")),
            "mamba_d_head": 32,
            "intermediate_size": 2048,
            "shared_intermediate_size": 2048,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "attention_multiplier": 0.015625,
            "residual_multiplier": 0.246,
            "logits_scaling": 3,
            "max_position_embeddings": 32_768,
        },
        context=32_768,
        end_of_turn=100_257,
    ),
    "ibm-granite/granite-4.0-h-tiny": Release(
        _GRANITE_4
        | {
            "hidden_size": 1536,
            "num_hidden_layers": 40,
            "layer_types": _layer_types(40, (5, 15, 25, 35), ("mamba", "attention")),
            "mamba_d_head": 64,
            "mamba_expand": 2,
            "hidden_act": "silu",
            "intermediate_size": 512,
            "shared_intermediate_size": 1024,
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
            "attention_multiplier": 0.0078125,
            "residual_multiplier": 0.22,
            "logits_scaling": 6,
            "max_position_embeddings": 131_072,
            "rope_scaling": None,
        },
        context=131_072,
        end_of_turn=100_257,
    ),
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2-Base": Release(
        _NEMOTRON
        | {
            "hidden_size": 4480,
            "num_hidden_layers": 56,
            "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
            "intermediate_size": 15_680,
            "num_attention_heads": 40,
            "num_key_value_heads": 8,
            "mamba_num_heads": 128,
            "mamba_head_dim": 80,
            "mamba_num_groups": 8,
            "mamba_state_dim": 128,
            "time_step_limit": [0.0, math.inf],
            "max_position_embeddings": 131_072,
        },
        context=131_072,
        end_of_turn=2,
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Release(
        _NEMOTRON
        | {
            "hidden_size": 2688,
            "num_hidden_layers": 52,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "mamba_hidden_act": "silu",
            "mlp_hidden_act": "relu2",
            "expand": 2,
            "intermediate_size": 1856,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 6,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "layer_norm_epsilon": 1e-5,
            "norm_eps": 1e-5,
            "time_step_floor": 0.0001,
            "time_step_min": 0.001,
            "time_step_max": 0.1,
            "max_position_embeddings": 262_144,
            "partial_rotary_factor": 1.0,
            "rope_theta": 10_000,
            "sliding_window": None,
        },
        context=262_144,
        end_of_turn=11,
        generation={"eos_token_id": [2, 11]},
    ),
}
