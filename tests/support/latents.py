"""Tiny and published configs of the families with latent attention."""

from tests.support.configs import Release, tiny_config


def _tiny(model_type, architecture, **settings):
    usual = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    }
    return tiny_config(model_type, architecture, **usual | settings)


def _yarn(factor, context, mscale):
    return {
        "type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": context,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


CONFIGS = {
    "deepseek-v2": _tiny(
        "deepseek_v2",
        "DeepseekV2",
        q_lora_rank=None,
        n_shared_experts=3,
        topk_method="group_limited_greedy",
        rope_scaling=_yarn(32.0, 32, 0.707),
    ),
    "deepseek-v3": _tiny(
        "deepseek_v3",
        "DeepseekV3",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        rms_norm_eps=1e-6,  # llama.cpp gives the latents this one too.
        rope_scaling=_yarn(32.0, 32, 1.0),
    ),
    "glm-4.7-flash": _tiny(
        "glm4_moe_lite",
        "Glm4MoeLite",
        num_attention_heads=3,
        num_key_value_heads=3,
        v_head_dim=32,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        tie_word_embeddings=False,
    ),
}

GGUF_FILES = {name: (name,) for name in CONFIGS}

_DEEPSEEK = {
    "attention_bias": False,
    "hidden_act": "silu",
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "moe_layer_freq": 1,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "v_head_dim": 128,
}

PUBLISHED = {
    "deepseek-ai/DeepSeek-V2-Lite-Chat": Release(
        _DEEPSEEK
        | {
            "model_type": "deepseek_v2",
            "bos_token_id": 100000,
            "eos_token_id": 100001,
            "first_k_dense_replace": 1,
            "hidden_size": 2048,
            "intermediate_size": 10944,
            "moe_intermediate_size": 1408,
            "n_group": 1,
            "n_routed_experts": 64,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "num_attention_heads": 16,
            "num_experts_per_tok": 6,
            "num_hidden_layers": 27,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "rope_scaling": _yarn(40, 4096, 0.707),
            "routed_scaling_factor": 1.0,
            "scoring_func": "softmax",
            "topk_group": 1,
            "topk_method": "greedy",
            "vocab_size": 102400,
        },
        context=163840,
        end_of_turn=100001,
    ),
    "deepseek-ai/DeepSeek-V3": Release(
        _DEEPSEEK
        | {
            "model_type": "deepseek_v3",
            "bos_token_id": 0,
            "eos_token_id": 1,
            "first_k_dense_replace": 3,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "moe_intermediate_size": 2048,
            "n_group": 8,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "norm_topk_prob": True,
            "num_attention_heads": 128,
            "num_experts_per_tok": 8,
            "num_hidden_layers": 61,
            "num_key_value_heads": 128,
            "num_nextn_predict_layers": 1,
            "q_lora_rank": 1536,
            "rope_scaling": _yarn(40, 4096, 1.0),
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_group": 4,
            "topk_method": "noaux_tc",
            "vocab_size": 129280,
        },
        context=163840,
        end_of_turn=1,
    ),
    "zai-org/GLM-4.7-Flash": Release(
        {
            "model_type": "glm4_moe_lite",
            "attention_bias": False,
            "pad_token_id": 154820,
            "eos_token_id": [154820, 154827, 154829],
            "hidden_act": "silu",
            "hidden_size": 2048,
            "intermediate_size": 10240,
            "max_position_embeddings": 202752,
            "moe_intermediate_size": 1536,
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "num_attention_heads": 20,
            "n_group": 1,
            "topk_group": 1,
            "n_routed_experts": 64,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.8,
            "num_experts_per_tok": 4,
            "first_k_dense_replace": 1,
            "num_hidden_layers": 47,
            "num_key_value_heads": 20,
            "num_nextn_predict_layers": 1,
            "partial_rotary_factor": 1.0,
            "rms_norm_eps": 1e-5,
            "rope_scaling": None,
            "rope_theta": 1000000,
            "tie_word_embeddings": False,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
            "vocab_size": 154880,
        },
        context=202752,
        end_of_turn=154827,
    ),
}
