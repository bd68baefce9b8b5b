"""Grouped-query attention with rotary positions."""

from collections.abc import Mapping

import numpy as np

from shunter.checkpoints import Config, Weights
from shunter.models.blocks.decoder import layer_count, layer_types
from shunter.models.blocks.dense import RmsNorm, linear, split_linear
from shunter.models.blocks.rope import rope_angles
from shunter.plan import Activate, Activation, Attention, Linear, Op, Rotate

MAX_HEAD_SIZE = 4096
FULL, SLIDING = "full_attention", "sliding_attention"


class SelfAttention:
    """The attention of every layer of one model. Calling it adds one layer's to the plan."""

    def __init__(
        self,
        config: Config,
        *,
        rope: bool = True,
        partial_rope: bool = False,
        scale: float | None = None,
        query_scale: Op | None = None,
        head_norm: RmsNorm | None = None,
        input_bias: bool = False,
        gated: bool = False,
        sinks: bool = False,
        fused: bool = False,
        causal: bool = True,
        bidirectional_images: bool = False,
        names: Mapping[str, str] = {},
    ) -> None:
        """`fused` is for one `qkv_proj`. `names` has the family's own for o_proj and the norms."""
        config.only("is_causal", causal)
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            raise config.error("num_key_value_heads", f"does not divide {self.heads} query heads")
        self.head_size = size = config.count("head_dim", config.count("hidden_size") // self.heads)
        if not 0 < size <= MAX_HEAD_SIZE:
            raise config.error("head_dim", f"must be from 1 to {MAX_HEAD_SIZE}, not {size}")
        self.angles = rope_angles(config, size, partial=partial_rope) if rope else None
        self.scale = scale or size**-0.5
        self.query_scale = query_scale
        self.head_norm = head_norm
        self.output_bias = config.flag("attention_bias", False)
        self.input_bias = input_bias or self.output_bias
        self.gated = gated
        self.sinks = sinks
        self.fused = fused
        self.causal = causal
        self.bidirectional_images = bidirectional_images
        self.names = {name: names.get(name, name) for name in ("o_proj", "q_norm", "k_norm")}

    def __call__(self, x: Op, weights: Weights, window: int | None = None) -> Op:
        size = self.head_size
        if self.fused:
            widths = [heads * size for heads in (self.heads, self.kv_heads, self.kv_heads)]
            q, k, v = split_linear(x, weights / "qkv_proj", widths, self.input_bias)
            gate = None
        else:
            q, gate = self._queries(x, weights / "q_proj")
            k = linear(x, weights / "k_proj", self.kv_heads * size, self.input_bias)
            v = linear(x, weights / "v_proj", self.kv_heads * size, self.input_bias)
        if self.head_norm:
            q = self.head_norm(q, weights / self.names["q_norm"], size)
            k = self.head_norm(k, weights / self.names["k_norm"], size)
        q, k = self.rotate(q), self.rotate(k)
        if self.query_scale:
            q *= self.query_scale
        mixed = self.attend(q, k, v, x, weights, window)
        if gate:
            mixed *= Activate(gate, Activation.SIGMOID)
        return linear(mixed, weights / self.names["o_proj"], x.width, self.output_bias)

    def attend(self, q: Op, k: Op, v: Op, x: Op, weights: Weights, window: int | None) -> Op:
        """`x` is the layer's input, from which a family may choose what each token sees."""
        sinks = weights.take("sinks", self.heads) if self.sinks else None
        operands = q, k, v, self.head_size, self.scale, window, sinks, self.causal
        return Attention(*operands, bidirectional_images=self.bidirectional_images)

    def rotate(self, x: Op) -> Op:
        return Rotate(x, self.angles, self.head_size) if self.angles else x

    def _queries(self, x: Op, weights: Weights) -> tuple[Op, Op | None]:
        width = self.heads * self.head_size
        if not self.gated:
            return linear(x, weights, width, self.input_bias), None
        # Each head's rows are its query and then its gate.
        weight = weights.take("weight", 2 * width, x.width)
        bias = weights.take("bias", 2 * width) if self.input_bias else None
        rows = np.arange(2 * width).reshape(-1, 2, self.head_size).swapaxes(0, 1).reshape(2, -1)
        q, gate = (Linear(x, weight.take(half), bias and bias.take(half)) for half in rows)
        return q, gate


def sliding_window(config: Config, usual: int | None = None) -> int | None:
    """How far back a layer with a window sees. None is all the way."""
    # A null differs from an absent key: it turns a family's usual window off.
    if config.values.get("sliding_window", usual) is None:
        return None
    return config.count("sliding_window", usual)


def attention_windows(config: Config, window: int | None, first: int = 0) -> list[int | None]:
    """Each layer's. Unless `layer_types` says otherwise, those from `first` on have one."""
    usual = [SLIDING if index >= first else FULL for index in range(layer_count(config))]
    kinds = layer_types(config, (FULL, SLIDING), usual)
    return [window if kind == SLIDING else None for kind in kinds]
