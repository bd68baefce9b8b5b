"""Vela 2.0's two decision models. They generate nothing: small heads score their hidden states."""

from shunter.checkpoints import Checkpoint, Weights
from shunter.checkpoints.safetensors import read_safetensors
from shunter.models import modernbert, qwen3_5
from shunter.models.model import Decisions, Model
from shunter.models.vela_heads import DecoderHeads, SpanHead, UnifiedHeads
from shunter.plan import Plan
from shunter.tasks import ModelCard

MODEL_TYPES = ("vela2-unified", "vela2-decoder")

_KINDS = "SystemOne Choice / Noul / Score with span and set extensions"


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    config.only("format_version", 1)
    heads: UnifiedHeads | DecoderHeads
    if config.text("model_type") == "vela2-unified":
        config.only("architectures", ["Vela2Model"])
        hidden = modernbert.backbone(config.section("encoder_config"), weights / "encoder")
        heads = UnifiedHeads(config, weights, hidden.width)
        name, released = "vllm-sr/Vela-2.0-0.3B", "2026-09-29"
        description = f"Vela 2.0 0.3B: {_KINDS}, 8,192-token context"
    else:
        config.only("architectures", ["Vela2DecoderModel"])
        hidden = qwen3_5.backbone(config.section("backbone_config"), weights / "backbone")
        broad = _broad_head(checkpoint, weights, hidden.width)
        heads = DecoderHeads(config, weights, hidden.width, broad)
        name, released = config.text("model_name"), config.text("release_date", "")
        description = config.text("description", f"Vela 2.0: {_KINDS}")

    details = {"model_type": config.text("model_type")}
    card = ModelCard(name, "vllm-sr", "decision", details, description, released, "systemone")
    context, parameters = config.count("max_length"), weights.parameter_count
    return Model(Plan(hidden), context, parameters, Decisions(heads), card, needs_float32=True)


def _broad_head(checkpoint: Checkpoint, weights: Weights, width: int) -> SpanHead | None:
    """It has a file of its own, which the index does not list and the config does not describe."""
    path = checkpoint.path / "broad_head.safetensors"
    if path not in checkpoint.files:
        return None
    weights.include(read_safetensors(path))
    weights /= "span_broad"
    size, slots = weights.shape("K.weight", rank=2)[0], weights.shape("slot.weight", rank=2)[0]
    return SpanHead(weights, width, size, slots)
