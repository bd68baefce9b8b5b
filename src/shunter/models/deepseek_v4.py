"""DeepSeek V4: a window of latents beside compressed ones, and a residual of several streams.

A layer may compress every 4 tokens into an entry, of which an indexer chooses some for each token,
or every 128, all of which are seen. In the first layers a token's id gives its experts.

Tensors have the names of the releases, which transformers changes as it loads them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, moe, sparse
from shunter.models.blocks.attention import MAX_HEAD_SIZE, SLIDING
from shunter.models.blocks.decoder import layer_count
from shunter.models.blocks.rope import rope_settings
from shunter.models.model import Model
from shunter.plan import (
    Activate,
    Activation,
    Cache,
    Columns,
    Constant,
    Experts,
    GatedMlp,
    HeadLinear,
    Linear,
    MixStreams,
    Norm,
    Op,
    Pool,
    RotateLast,
    Select,
    Sinkhorn,
    SoftplusRoute,
    SparseAttention,
    Tensor,
)

MODEL_TYPES = ("deepseek_v4",)
GGUF_ARCHITECTURES = ("deepseek4",)

_DEFAULTS = {
    "max_position_embeddings": 1_048_576,
    "compress_rope_theta": 160_000.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "sliding_window": 128,
    "swiglu_limit": 10.0,
}
_INDEXED, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: SLIDING, 4: _INDEXED, 128: _HEAVY}
_MLP_NAMES = ("w1", "w3", "w2")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(**_DEFAULTS)
    weights.skip("*mtp.*", "vision.*", "aligner.*", "image_*", "*.gate.bias_vl")
    # transformers does not undo all of its renaming when it saves.
    saved = "model.embed_tokens.weight" in weights
    body = weights / "model" if saved else weights
    norm, residual = blocks.RmsNorm.of(config), _HyperConnections(config)
    layers, kinds = blocks.layers(config, body), _layer_kinds(config)
    attention = {kind: _Attention(config, kind) for kind in dict.fromkeys(kinds)}

    x = blocks.embed(config, body, "embed_tokens" if saved else "embed")
    x = sparse.repeated(x, residual.streams)
    for layer, kind, hashed in zip(layers, kinds, _hashed(config), strict=True):
        x = residual.around(attention[kind], x, layer, "attn")
        x = residual.around(partial(_moe, config=config, hashed=hashed), x, layer, "ffn")
    hidden = norm(residual.collapse(x, body, "hc_head.hc" if saved else "hc_head"), body / "norm")
    stretched = _with_rope(config, _HEAVY)
    return blocks.language_model(checkpoint, weights, hidden, stretched, head_name="head.weight")


def _layer_kinds(config: Config) -> list[str]:
    """The lists of the releases go on to their layers for multi-token prediction."""
    count = layer_count(config)
    key = config.spelling("layer_types", "compress_ratios")
    if key == "layer_types":
        kinds = config.list_of(str, key)
    else:
        kinds = [_KINDS.get(ratio, "") for ratio in config.list_of(int, key)]
    if len(kinds) < count or not set(kinds[:count]) <= set(_KINDS.values()):
        options = ", ".join(map(str, _KINDS.values() if key == "layer_types" else _KINDS))
        raise config.error(key, f"must be one of {options} for each of {count} layers")
    return kinds[:count]


def _hashed(config: Config) -> list[bool]:
    count, hashed = layer_count(config), config.count("num_hash_layers", least=0)
    usual = ["hash_moe" if index < hashed else "moe" for index in range(count)]
    kinds = config.list_of(str, "mlp_layer_types", usual)[:count]
    if len(kinds) < count or set(kinds) - {"hash_moe", "moe"}:
        raise config.error("mlp_layer_types", f"must be hash_moe or moe for each of {count} layers")
    return [kind == "hash_moe" for kind in kinds]


def _with_rope(config: Config, kind: str) -> Config:
    """Layers that compress have a base of their own, and only they are stretched."""
    rope = config.section("rope_parameters").section("main" if kind == SLIDING else "compress")
    if not rope.values:  # Only transformers writes those sections.
        if kind != SLIDING:
            rope = rope_settings(config).with_defaults(attention_factor=1.0)
            rope = rope.updated(rope_theta=config.positive("compress_rope_theta"))
        share = config.count("qk_rope_head_dim", 0) / config.count("head_dim") or 1 / 8
        rope = rope.updated(partial_rotary_factor=config.positive("partial_rotary_factor", share))
    return config.updated(rope_scaling=None, rope_parameters=rope)


class _HyperConnections:
    """Each token weighs the streams that a block reads and writes, and mixes them past it."""

    def __init__(self, config: Config) -> None:
        self.streams = sparse.stream_count(config, "hc_mult")
        self._norm = blocks.RmsNorm.of(config)
        self._ones = Tensor.of(np.ones(self.streams * config.count("hidden_size")))
        self._epsilon = config.positive("hc_eps")
        self._iterations = config.count("hc_sinkhorn_iters", most=1000)

    def around(self, block: Callable[[Op, Weights], Op], x: Op, layer: Weights, name: str) -> Op:
        n = self.streams
        logits = self._logits(x, layer, f"hc_{name}", [n, n, n * n])
        written = Activate(Columns(logits, n, 2 * n), Activation.SIGMOID) * 2.0
        passed = Sinkhorn(Columns(logits, 2 * n, logits.width), self._iterations, self._epsilon)
        read = self._norm(self._read(x, Columns(logits, 0, n)), layer / f"{name}_norm")
        return MixStreams(block(read, layer / name), written, 1) + MixStreams(x, passed, n)

    def collapse(self, x: Op, weights: Weights, stem: str) -> Op:
        return self._read(x, self._logits(x, weights, stem, [self.streams]))

    def _read(self, x: Op, logits: Op) -> Op:
        floor = sparse.constant([self._epsilon] * self.streams)
        return MixStreams(x, Activate(logits, Activation.SIGMOID) + floor, self.streams)

    def _logits(self, x: Op, weights: Weights, stem: str, widths: list[int]) -> Op:
        """Each of their parts has one scale."""
        matrix = weights.take(f"{stem}_fn", sum(widths), x.width)
        parts = np.arange(len(widths)).repeat(widths)
        scales = weights.take(f"{stem}_scale", len(widths)).take(parts)
        base = weights.take(f"{stem}_base", sum(widths)).reshaped(1, sum(widths))
        return Linear(Norm(x, self._ones, self._norm.epsilon), matrix) * scales + Constant(base)


class _Attention:
    """Of every layer of one kind. One latent is the key and the value of all the heads."""

    def __init__(self, config: Config, kind: str) -> None:
        config.only("num_key_value_heads", 1)
        self._config, self._kind, self._norm = config, kind, blocks.RmsNorm.of(config)
        self._size = config.count("head_dim", most=MAX_HEAD_SIZE)
        self._angles = blocks.rope_angles(_with_rope(config, kind), self._size, partial=True)
        if kind != SLIDING:
            rates = config.section("compress_rates").with_defaults(**{_INDEXED: 4, _HEAVY: 128})
            self._ratio = sparse.compress_ratio(rates, kind)
            self._entry_angles = sparse.at_group_starts(self._angles, self._ratio)

    def __call__(self, x: Op, weights: Weights) -> Op:
        config, size, norm = self._config, self._size, self._norm
        heads = config.count("num_attention_heads")
        low = blocks.linear(x, weights / "wq_a", config.count("q_lora_rank"))
        low = norm(low, weights / "q_norm")
        q = blocks.linear(low, weights / "wq_b", heads * size)
        q = RotateLast(Norm(q, Tensor.of(np.ones(size)), norm.epsilon), self._angles, size)
        kv_norm = weights / ("norm" if "norm.weight" in weights else "kv_norm")
        latent = norm(blocks.linear(x, weights / "wkv", size), kv_norm)
        window, sinks = config.count("sliding_window"), weights.take("attn_sink", heads)
        recent = Cache(RotateLast(latent, self._angles, size), size, window=window)
        attend = partial(SparseAttention, q, scale=size**-0.5, sinks=sinks)
        if self._kind == SLIDING:
            mixed = attend(recent, recent)
        else:
            entries = self._compress(x, weights / "compressor", size)
            chosen = self._select(x, low, weights / "indexer") if self._kind == _INDEXED else None
            mixed = attend(entries, entries, chosen=chosen, recent=recent)
        # The values were turned with the keys. This leaves them turned by their distance alone.
        turned = RotateLast(mixed, self._angles, size, backwards=True)
        return self._project(turned, weights, x.width)

    def _compress(self, x: Op, weights: Weights, size: int) -> Cache:
        """Where there is an indexer, an entry also takes in the group before its own."""
        groups, ratio = 2 if self._kind == _INDEXED else 1, self._ratio
        values = blocks.linear(x, weights / "wkv", groups * size)
        gates = blocks.linear(x, weights / "wgate", groups * size)
        gates += Constant(weights.take("ape", ratio, groups * size))
        pooled = Pool(*(Cache(y, size, window=groups * ratio, exact=True) for y in (values, gates)))
        entry = RotateLast(self._norm(pooled, weights / "norm"), self._entry_angles, size)
        return Cache(entry, size, ratio)

    def _select(self, x: Op, low: Op, weights: Weights) -> Select:
        """The scores go without their constant factors, which change no choice."""
        heads = self._config.count("index_n_heads")
        size = self._config.count("index_head_dim", least=self._angles.width)
        q = RotateLast(blocks.linear(low, weights / "wq_b", heads * size), self._angles, size)
        shares = blocks.linear(x, weights / "weights_proj", heads)
        top_k = self._config.count("index_topk", most=sparse.MAX_TOP_K)
        return Select(q, shares, self._compress(x, weights / "compressor", size), top_k)

    def _project(self, x: Op, weights: Weights, width: int) -> Op:
        """Each group of heads is narrowed alone first."""
        groups, rank = self._config.count("o_groups"), self._config.count("o_lora_rank")
        if x.width % groups:
            raise self._config.error("o_groups", f"does not divide {x.width} columns")
        first = weights.take("wo_a.weight", groups * rank, x.width // groups)
        narrowed = HeadLinear(x, tuple(first.rows(g * rank, (g + 1) * rank) for g in range(groups)))
        return blocks.linear(narrowed, weights / "wo_b", width)


def _moe(x: Op, weights: Weights, config: Config, hashed: bool) -> Op:
    config.only("scoring_func", "sqrtsoftplus")
    config.only("hidden_act", "silu")
    config.only("norm_topk_prob", True)
    config.only("n_shared_experts", 1)
    count, inner = moe.expert_count(config), config.count("moe_intermediate_size")
    top_k = config.count("num_experts_per_tok", most=count)
    logits = blocks.linear(x, weights / "gate", count)
    if hashed:
        weights.skip("gate.bias")  # Releases that read images route those by it.
        table = weights.take_table("gate.tid2eid", config.count("vocab_size"), top_k, below=count)
        route = SoftplusRoute(top_k, logits, table=table.transposed())
    else:
        route = SoftplusRoute(top_k, logits, bias=weights.take("gate.bias", count))
    loader = partial(moe.separate_experts, names=_MLP_NAMES)
    experts = tuple(moe.take_experts(weights, count, x.width, inner, loader))
    shared = blocks.take_mlp(weights / "shared_experts", x.width, inner, _MLP_NAMES)
    # The gate is limited before SiLU, which rises wherever it is positive.
    limit = config.positive("swiglu_limit")
    limits = Activation.SILU, limit, limit / (1 + arithmetic.exp(-limit))
    routed = Experts(x, route, experts, *limits) * config.positive("routed_scaling_factor")
    return routed + GatedMlp(x, shared, *limits)


_GGUF_KEYS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "hash_layer_count": "num_hash_layers",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_gating_func": "expert_gating_func",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}
_GGUF_COMPRESSOR = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}
_GGUF_HYPER = ("fn", "base", "scale")
_GGUF_LAYER = {
    **{name: name for name in ("attn_norm", "ffn_norm")},
    **{f"hc_{b}_{p}.weight": f"hc_{b}_{p}" for b in ("attn", "ffn") for p in _GGUF_HYPER},
    "attn_sinks.weight": "attn.attn_sink",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "indexer.attn_q_b": "attn.indexer.wq_b",
    **{f"attn_compressor_{k}": f"attn.compressor.{v}" for k, v in _GGUF_COMPRESSOR.items()},
    **{
        f"indexer_compressor_{k}": f"attn.indexer.compressor.{v}"
        for k, v in _GGUF_COMPRESSOR.items()
    },
    **gguf.experts("ffn"),
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
    "exp_probs_b.bias": "ffn.gate.bias",
    "exp_probs_b_vl.bias": "ffn.gate.bias_vl",
    "ffn_gate_shexp": "ffn.shared_experts.w1",
    "ffn_up_shexp": "ffn.shared_experts.w3",
    "ffn_down_shexp": "ffn.shared_experts.w2",
}
_GGUF_ENDS = {"output": "head"} | {
    f"output_hc_{part}.weight": f"model.hc_head.hc_{part}" for part in _GGUF_HYPER
}
_GGUF_SQRT_SOFTPLUS = 4


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    own.only("expert_gating_func", _GGUF_SQRT_SOFTPLUS)
    config = gguf.decoder_config(file, "deepseek_v4", _GGUF_KEYS)
    keys = "swiglu_clamp_exp", own.spelling("swiglu_clamp_shexp", "swiglu_clamp_exp")
    limits = {limit for key in keys for limit in own.list_of(float, key)[: layer_count(config)]}
    if len(limits) != 1:
        raise own.error(keys[0], "must be the same for all layers, and for the shared experts")
    config = config.updated(swiglu_limit=limits.pop())
    return config, gguf.decoder_tensors(file, config, _GGUF_LAYER, ends=_GGUF_ENDS)
