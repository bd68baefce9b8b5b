"""MonarchSLM: in place of attention, each head has a learned matrix over positions.

The matrices depend on absolute position, so past its context the model starts afresh at each step.
"""

import logging
import math

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.models import blocks
from shunter.models.blocks.decoder import MAX_LAYERS
from shunter.models.model import Model
from shunter.plan import Embed, Floats, GatedMlp, Mlp, Op, Plan, PositionMix, Tensor
from shunter.tasks import ModelCard, TextGeneration

log = logging.getLogger(__name__)

MODEL_TYPES = ("julia-slm",)

MAX_CONTEXT = 4096
"""Each head's matrix grows with its square."""

_DEFAULTS = {
    "arch": "transformer",
    "embed_dim": 384,
    "n_layers": 6,
    "n_monarch_heads": 8,
    "conv_kernel_size": 4,
    "context_length": 256,
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(**_DEFAULTS)
    # The `transformer` sibling's output at a position depends on how many tokens follow it.
    config.only("arch", "monarch")
    tokens, width = _vocabulary_size(config, weights), config.count("embed_dim")
    norm = blocks.RmsNorm(1e-6)

    x: Op = Embed(head := weights.take("tok_emb.weight", tokens, width))
    for number in range(1, config.count("n_layers", most=MAX_LAYERS) + 1):
        block = weights / "blocks" / f"block_{number}"
        x += _mix(norm(x, block / "ln1"), block / "seq_mixer", config)
        x += _mlp(norm(x, block / "ln2"), block / "ffn", config)
    if not config.flag("weight_tying", True):
        head = weights.take("head.weight", width, tokens).transposed()
        weights.skip("head.bias")  # The original server ignores it.
    plan = Plan(norm(x, weights / "ln_f"), head)

    context = config.count("context_length")
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 1.0, "max_tokens": min(200, context)}
    task = TextGeneration(
        sampling, add_special_tokens=False, last_message_only=True, allows_empty_prompt=True
    )
    card = ModelCard(
        name="monarchslm-philosophy",
        owned_by="monarchslm",
        architecture="monarch",
        details={"vocab_size": tokens, **{key: config.values[key] for key in _DEFAULTS}},
        description="A small language model trained on philosophy",
        dialect="monarch",
    )
    return Model(
        plan, context, weights.parameter_count, task, card, slides=True, needs_float32=True
    )


def _mix(x: Op, weights: Weights, config: Config) -> Op:
    heads = config.count("n_monarch_heads")
    if x.width % heads:
        raise config.error("n_monarch_heads", f"does not divide embed_dim, {x.width}")
    context = config.count("context_length", most=MAX_CONTEXT)
    side = math.isqrt(context)
    if side * side != context:
        raise config.error("context_length", f"must be a perfect square, not {context}")
    matrices = [_matrix(weights / "monarchs" / f"head_{h + 1}", side) for h in range(heads)]
    taps = weights.take("conv.kernel", x.width, config.count("conv_kernel_size"))
    gate = weights.take("gate.weight", x.width)
    sigmoid = 1 / (1 + arithmetic.exp_each(-gate.floats()))
    mixed = PositionMix(x, Tensor.of(np.stack(matrices), "monarch matrices"), taps)
    return mixed * Tensor.of(sigmoid, gate.name)


def _matrix(weights: Weights, side: int) -> Floats:
    """M[t, s] = L1[t0, s1, t1] L2[s1, s0, t0], where t = t1 side + t0 and s = s1 side + s0.

    It is multiplied out, because with its causal mask it no longer factors.
    """
    first, second = (weights.take(name, side, side, side).floats() for name in ("L1", "L2"))
    matrix: Floats = np.einsum("tST,Sst->TtSs", first, second)
    return matrix.reshape(side * side, side * side)


def _mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = max(64, round(2 * x.width * config.positive("ffn_mult", 4) / 3) // 64 * 64)
    gate, up = (weights.take(name, x.width, inner).transposed() for name in ("w1", "v"))
    return GatedMlp(x, Mlp(gate, up, weights.take("w2", inner, x.width).transposed()))


def _vocabulary_size(config: Config, weights: Weights) -> int:
    listed = config.count("vocab_size")
    rows = weights.shape("tok_emb.weight", rank=2)[0] if "tok_emb.weight" in weights else listed
    if rows != listed:
        log.warning("vocab.json has %d tokens, but the embedding's %d rows count", listed, rows)
    return rows
