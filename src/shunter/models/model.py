"""What a family makes of a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from shunter.choices import Pooling
from shunter.models.vela_heads import DecoderHeads, UnifiedHeads
from shunter.plan import Plan
from shunter.tasks import Capability, ModelCard, TextGeneration
from shunter.vision import Vision


@dataclass(frozen=True, slots=True)
class Decisions:
    """The task of answering typed questions about a text, from its hidden states."""

    heads: UnifiedHeads | DecoderHeads


@dataclass(frozen=True, slots=True)
class Prompts:
    """What a model's publisher puts before its texts."""

    named: Mapping[str, str]
    default: str


@dataclass(frozen=True, slots=True)
class Pooled:
    """A task that makes one row of a sequence's hidden states."""

    pooling: tuple[Pooling, ...]
    """Their results lie side by side."""
    head: Plan
    """From that row, as its `Input`, to the answer."""
    prompts: Prompts


@dataclass(frozen=True, slots=True)
class Embedding(Pooled):
    name: ClassVar[str] = "embedding"

    normalises: bool
    pools_prompt: bool
    dimensions: int
    """How many of the head's columns are kept, unless a request says."""


@dataclass(frozen=True, slots=True)
class Reranking(Pooled):
    """Its head gives the logit of a document's being relevant to a query."""

    name: ClassVar[str] = "reranking"

    prompted: bool = False
    """It is a language model, which is asked about the pair."""
    template: str | None = None
    """That question, as a GGUF file stores it: with `{query}` and `{document}` in it."""


Task = TextGeneration | Decisions | Embedding | Reranking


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

    @property
    def capabilities(self) -> list[Capability]:
        parts: dict[Capability, object] = {
            "text": isinstance(self.task, TextGeneration),
            "images": self.vision,
            "decisions": isinstance(self.task, Decisions),
            "embeddings": isinstance(self.task, Embedding),
            "reranking": isinstance(self.task, Reranking),
            "experts": self.plan.expert_layers,
        }
        return [name for name, part in parts.items() if part]
