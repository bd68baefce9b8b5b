"""The models that Shunter knows by a short name."""

from collections.abc import Mapping
from dataclasses import dataclass

from shunter import environment
from shunter.checkpoints.hub_names import parse_hub_name


@dataclass(frozen=True, slots=True)
class Entry:
    repository: str
    parameters: str
    description: str
    revision: str | None = None
    repository_variable: str | None = None
    """An environment variable that names another repository."""
    config: Mapping[str, object] | None = None
    """Its dimensions, for building it with dummy weights. Real weights bring their own."""

    def current_repository(self) -> str:
        return environment.variable(self.repository_variable) or self.repository


_DEEP = {
    "architectures": ["DeepForCausalLM"],
    "model_type": "deep",
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}
_ROUTED = _DEEP | {
    "mlp_type": "token_routed",
    "num_experts": 4,
    "top_k": 2,
    "top_k_primary_weight": 0.5,
}

CATALOGUE: Mapping[str, Entry] = {
    "tr-hash-moe-500m": Entry(
        "Pacific-i64/TR-HASH-MOE-500M-HF",
        "492M",
        "Token-routed experts, chosen by a hash table in each layer",
        config=_ROUTED
        | {
            "num_hidden_layers": 24,
            "intermediate_size": 512,
            "shared_intermediate_size": 4864,
            "routed_output_scale": 2.0,
        },
    ),
    "tr-moe-306": Entry(
        "Pacific-i64/TR-MOE-306",
        "306M",
        "Token-routed experts, base model",
        config=_ROUTED
        | {
            "num_hidden_layers": 18,
            "intermediate_size": 256,
            "shared_intermediate_size": 3840,
            "use_shared_routed_gates": True,
        },
    ),
    "dense-306": Entry(
        "Pacific-i64/Dense-306",
        "306M",
        "The dense baseline of tr-moe-306",
        config=_DEEP | {"num_hidden_layers": 18, "intermediate_size": 4096, "mlp_type": "swiglu"},
    ),
    "monarchslm": Entry(
        "LisaMegaWatts/MonarchSLM",
        "5M",
        "Monarch Mixer trained on philosophy",
        repository_variable="HF_REPO",
        config={
            "model_type": "julia-slm",
            "arch": "monarch",
            "vocab_size": 2000,
            "embed_dim": 256,
            "n_layers": 8,
        },
    ),
    "vela-2.0-0.3b": Entry(
        "vllm-sr/Vela-2.0-0.3B",
        "0.3B",
        "Decision model on an encoder",
        revision="d6f03aa9baca4f9017fa8f8e9c2764d3bed3f409",
    ),
    "vela-2.0-0.8b": Entry(
        "vllm-sr/Vela-2.0-0.8B",
        "0.8B",
        "Decision model on a hybrid decoder",
        revision="326b01d81f61fff7fd4ae570e54b87a49119e490",
    ),
    "smollm2-135m": Entry("HuggingFaceTB/SmolLM2-135M-Instruct", "135M", "Small chat model"),
    "granite-3.1-1b": Entry(
        "ibm-granite/granite-3.1-1b-a400m-instruct", "1.3B", "Chat model that uses 8 of 32 experts"
    ),
    "smolvlm-256m": Entry(
        "HuggingFaceTB/SmolVLM-256M-Instruct", "256M", "Small chat model that reads images"
    ),
}


def find_entry(source: str) -> Entry | None:
    """By its short name or its repository's, in either case and in any spelling of the hub's."""
    on_hub = parse_hub_name(source)
    wanted = (on_hub.repository if on_hub else source).lower()
    for name, entry in CATALOGUE.items():
        if wanted in (name, entry.repository.lower()):
            return entry
    return None
