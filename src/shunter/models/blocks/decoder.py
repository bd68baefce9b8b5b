"""The two ends of a decoder, and the layers between them."""

import logging
from collections.abc import Sequence

from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.models.blocks.rope import context_length
from shunter.models.model import Model
from shunter.plan import Attention, Embed, Op, Plan, SparseAttention
from shunter.tasks import ModelCard, TextGeneration

log = logging.getLogger(__name__)

MAX_LAYERS = 1024

_SAMPLING_KEYS = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty")
_UNAPPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "mirostat": 0,
    "xtc_probability": 0,
}
"""Advice on decoding that does not become a default, and the values that give none."""


def embed(config: Config, weights: Weights, name: str = "embed_tokens") -> Op:
    shape = config.count("vocab_size"), config.count("hidden_size")
    return Embed(weights.take(f"{name}.weight", *shape))


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def layers(config: Config, weights: Weights, name: str = "layers") -> list[Weights]:
    config.only("per_layer_config", {})
    # Frequencies are computed: stored ones may have been rounded to bfloat16.
    weights.skip("*rotary_emb.inv_freq")
    return [weights / name / index for index in range(layer_count(config))]


def layer_types(config: Config, kinds: Sequence[str], usual: list[str]) -> list[str]:
    types = config.list_of(str, "layer_types", usual)
    if len(types) != len(usual):
        raise config.error("layer_types", f"has {len(types)} entries for {len(usual)} layers")
    if unknown := set(types) - set(kinds):
        raise config.error("layer_types", f"holds {min(unknown)!r}, which is not supported")
    return types


def language_model(
    checkpoint: Checkpoint,
    weights: Weights,
    hidden: Op,
    config: Config | None = None,
    *,
    tied: bool = False,
    softcap: float | None = None,
    head_name: str = "lm_head.weight",
) -> Model:
    """Puts the output head on a backbone. Call it last: it counts the parameters taken.

    `config` is the text model's, if that is a section of the checkpoint's, and `tied` is the
    family's default for `tie_word_embeddings`.
    """
    config = config or checkpoint.config
    source = Plan(hidden).source
    assert isinstance(source, Embed)
    head = source.table
    tied = checkpoint.config.flag("tie_word_embeddings", config.flag("tie_word_embeddings", tied))
    # Like transformers, it believes a stored head that differs sooner than the config.
    if not (tied and weights.skip_copy(head_name, head)):
        head = weights.take(head_name, *head.shape)
    plan = Plan(hidden, head, softcap)
    generation = checkpoint.generation
    task = TextGeneration(_sampling_defaults(generation), _suppressed(generation, plan.vocab_size))
    architecture = "moe" if plan.expert_layers else "dense"
    card = ModelCard(architecture=architecture, details=dimensions(config, plan))
    return Model(plan, context_length(config), weights.parameter_count, task, card)


def _sampling_defaults(generation: Config) -> dict[str, float]:
    for key, neutral in _UNAPPLIED.items():
        if generation.values.get(key) not in (None, neutral):
            log.warning("%s: %s is not applied to requests", generation.origin, key)
    defaults = {key: generation.number(key) for key in _SAMPLING_KEYS if key in generation}
    if "top_k" in generation:
        defaults["top_k"] = max(generation.count("top_k", least=-1), 0)
    if "max_new_tokens" in generation:
        defaults["max_tokens"] = generation.count("max_new_tokens")
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    return defaults


def _suppressed(generation: Config, vocab_size: int) -> tuple[int, ...]:
    """An id without a logit could not be drawn in any case."""
    listed = generation.list_of(int, "suppress_tokens", [])
    return tuple(token for token in listed if 0 <= token < vocab_size)


def dimensions(config: Config, plan: Plan) -> dict[str, object]:
    keys = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
    details: dict[str, object] = {key: config.values.get(key) for key in keys}
    if attention := next((op for op in plan.ops if isinstance(op, Attention)), None):
        details["num_attention_heads"] = attention.q.width // attention.head_size
        details["num_key_value_heads"] = attention.k.width // attention.head_size
        details["head_dim"] = attention.head_size
    elif sparse := next((op for op in plan.ops if isinstance(op, SparseAttention)), None):
        details["num_attention_heads"] = sparse.width // sparse.k.head_size
        details["num_key_value_heads"] = sparse.k.heads
        details["head_dim"] = sparse.k.head_size
    routed = plan.expert_layers
    details["num_experts"] = len(routed[0].experts) if routed else 1
    details["top_k"] = routed[0].route.top_k if routed else 1
    return details
