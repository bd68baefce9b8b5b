"""What a family makes of a checkpoint."""

from dataclasses import dataclass

from shunter.models.vela_heads import DecoderHeads, UnifiedHeads
from shunter.plan import Plan
from shunter.tasks import ModelCard, TextGeneration
from shunter.vision import Vision


@dataclass(frozen=True, slots=True)
class Decisions:
    """The task of answering typed questions about a text, from its hidden states."""

    heads: UnifiedHeads | DecoderHeads


Task = TextGeneration | Decisions


@dataclass(frozen=True, slots=True)
class Model:
    plan: Plan
    context_length: int
    parameter_count: int
    task: Task
    card: ModelCard
    slides: bool = False
    """Past its context, the model reads the newest `context_length` tokens afresh at each step."""
    needs_float32: bool = False
    """Its authors serve it in float32, which is therefore its default precision."""
    vision: Vision | None = None
