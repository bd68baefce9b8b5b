"""DeepSeek's multi-head latent attention, with the latent as the only key and value.

A head's key is K c beside a rotated part that all heads share, and its value is V c, for one latent
c. As q . K c = K'q . c, and V can wait until the latents have been mixed, neither is ever made.
"""

import math

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Config, Gguf, Weights
from shunter.models.blocks import gguf
from shunter.models.blocks.attention import MAX_HEAD_SIZE
from shunter.models.blocks.dense import RmsNorm, linear
from shunter.models.blocks.rope import rope_angles, rope_settings
from shunter.plan import Attention, Concatenate, HeadLinear, Linear, Op, Rotate, Tensor

_NORM = RmsNorm(1e-6)
"""Of both latents, whatever `rms_norm_eps` says."""


class LatentAttention:
    """The attention of every layer of one model. Calling it adds one layer's to the plan."""

    def __init__(self, config: Config, *, always_interleaved: bool = False) -> None:
        """`always_interleaved` is for a family whose code has no other way to pair columns."""
        if always_interleaved:
            config.only("rope_interleave", True)
        config.only("is_causal", True)
        self.heads = config.count("num_attention_heads")
        config.only("num_key_value_heads", self.heads)
        self.query_rank = config.count("q_lora_rank", 0)
        self.rank, self.plain_size, self.rotated_size, self.value_size = (
            config.count(key, most=MAX_HEAD_SIZE)
            for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        self.bias = config.flag("attention_bias", False)
        self.angles = rope_angles(config, self.rotated_size)
        sharpening = _sharpening(config)
        self.scale = sharpening * sharpening / math.sqrt(self.plain_size + self.rotated_size)
        self.pairs = np.arange(self.rotated_size)
        """The rotated columns of a head, in the order in which `Rotate` pairs them."""
        # As in transformers, a null is false.
        usual = always_interleaved or "rope_interleave" not in config.values
        if config.flag("rope_interleave", usual):
            self.pairs = self.pairs.reshape(-1, 2).T.ravel()

    def __call__(
        self, x: Op, weights: Weights, output: str = "o_proj", gate: Op | None = None
    ) -> Op:
        """A `gate` has a factor for each head."""
        to_latent, to_value = self._expansions(weights)
        plain, rotated = self._queries(x, weights)
        q = Concatenate(HeadLinear(plain, to_latent), rotated, self.heads)
        k = self._key(x, weights)
        latents = Attention(q, k, k, k.width, self.scale, values_in_keys=self.rank)
        mixed = HeadLinear(latents, to_value)
        return linear(mixed * gate if gate else mixed, weights / output, x.width, self.bias)

    def _queries(self, x: Op, weights: Weights) -> tuple[Op, Op]:
        name = "q_b_proj" if self.query_rank else "q_proj"
        if self.query_rank:
            x = linear(x, weights / "q_a_proj", self.query_rank, self.bias)
            x = _NORM(x, weights / "q_a_layernorm")
        width = self.heads * (self.plain_size + self.rotated_size)
        weight = weights.take(f"{name}.weight", width, x.width)
        plain, rotated = np.hsplit(np.arange(width).reshape(self.heads, -1), [self.plain_size])
        unturned = Linear(x, weight.take(rotated[:, self.pairs].ravel()))
        turned = Rotate(unturned, self.angles, self.rotated_size)
        return Linear(x, weight.take(plain.ravel())), turned

    def _key(self, x: Op, weights: Weights) -> Op:
        width = self.rank + self.rotated_size
        weight = weights.take("kv_a_proj_with_mqa.weight", width, x.width)
        bias = weights.take("kv_a_proj_with_mqa.bias", width) if self.bias else None
        latent, shared = (
            Linear(x, weight.take(rows), bias and bias.take(rows))
            for rows in (np.arange(self.rank), self.rank + self.pairs)
        )
        normed = _NORM(latent, weights / "kv_a_layernorm")
        return Concatenate(normed, Rotate(shared, self.angles, self.rotated_size))

    def _expansions(self, weights: Weights) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """K' and V of each head."""
        heads, plain, size = range(self.heads), self.plain_size, self.plain_size + self.value_size
        if "k_b_proj.weight" in weights and "kv_b_proj.weight" not in weights:  # As in GGUF.
            k = weights.take("k_b_proj.weight", self.heads, self.rank, plain)
            v = weights.take("v_b_proj.weight", self.heads, self.value_size, self.rank)
            return tuple(k[head] for head in heads), tuple(v[head] for head in heads)
        weights.skip("[kv]_b_proj.weight")  # ik_llama.cpp's converter adds the halves as copies.
        both = weights.take("kv_b_proj.weight", self.heads * size, self.rank)
        return (
            tuple(_transposed(both.rows(head * size, head * size + plain)) for head in heads),
            tuple(both.rows(head * size + plain, (head + 1) * size) for head in heads),
        )


def _transposed(weight: Tensor) -> Tensor:
    """Blocks run along rows, so a quantised matrix has to become floats."""
    return (gguf.computed(np.asarray, weight) if weight.dtype.quantised else weight).transposed()


def _sharpening(config: Config) -> float:
    """What YaRN multiplies whole queries and keys by, and not just their rotated columns."""
    rope = rope_settings(config)
    strength = rope.number("mscale_all_dim", 0)
    if not strength or rope.text(rope.spelling("rope_type", "type"), "default") == "default":
        return 1.0
    return 1 + 0.1 * strength * arithmetic.log(max(rope.positive("factor"), 1))


_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
GGUF_KEYS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    _LOG_MULTIPLIER: "yarn_log_multiplier",
}
GGUF_NAMES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "q_a", "q_b")},
    **{f"attn_{part}_b": f"self_attn.{part}_b_proj" for part in ("k", "v", "kv")},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
}


def restored(file: Gguf, config: Config) -> Config:
    """Completes a config that was read with `GGUF_KEYS`."""
    own = file.hyperparameters
    # The plain keys are the latent's, except in older files, which describe the expanded heads.
    key, value = (
        own.spelling(f"attention.{part}_length_mla", f"attention.{part}_length")
        for part in ("key", "value")
    )
    # The converter leaves `mscale` out. DeepSeek's equals `mscale_all_dim`.
    strength = 10 * own.number(_LOG_MULTIPLIER, 0)
    rope = {"partial_rotary_factor": 1, "mscale": strength, "mscale_all_dim": strength}
    rotated = config.count("qk_rope_head_dim")
    return config.updated(
        num_key_value_heads=None,
        q_lora_rank=own.count("attention.q_lora_rank", 0, least=0) or None,
        qk_nope_head_dim=own.count(key, least=rotated + 1) - rotated,
        v_head_dim=own.count(value),
        rope_parameters=config.values["rope_parameters"] | rope,
    )
