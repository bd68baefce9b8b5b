"""What a family makes of a checkpoint."""

from dataclasses import dataclass, field

from shunter.plan import Plan
from shunter.serving import ServingProfile
from shunter.vision import Vision


@dataclass(frozen=True, slots=True)
class Model:
    plan: Plan
    context_length: int
    parameter_count: int
    serving: ServingProfile = field(default_factory=ServingProfile)
    slides: bool = False
    """Past its context, the model reads the newest `context_length` tokens afresh at each step."""
    needs_float32: bool = False
    """Its authors serve it in float32, which is therefore its default precision."""
    vision: Vision | None = None
    heads: object = None
    """What a model that generates nothing applies to its hidden states."""
