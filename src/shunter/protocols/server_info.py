"""What a router must know of an engine, to make the same prompts and to pick its replicas."""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from shunter.chat import ChatSettings
from shunter.tasks import TextGeneration


class Rendering(BaseModel):
    """The arguments of the engine's `Prompter`, but for the vocabulary."""

    model_config = ConfigDict(defer_build=True)

    profile: TextGeneration
    window: PositiveInt
    slides: bool
    settings: ChatSettings
    chat_start: int | None = None
    """The vocabulary's. A router may have read another form of the same tokenizer."""


class Description(BaseModel):
    """vllm-router reads the first three fields."""

    model_config = ConfigDict(defer_build=True)

    model_id: str
    instance_id: str
    """New at every start."""
    kv_block_size: int
    max_num_seqs: PositiveInt
    system_fingerprint: str
    rendering: Rendering
    adapter_digest: str = Field(default="", pattern=r"^([0-9a-f]{64})?$")
    """Of the adapter that was asked about. The keys of its blocks start from it."""
