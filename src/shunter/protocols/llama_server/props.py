"""`/props`: what llama-server's clients ask before they send anything."""

from collections.abc import Mapping

from typing_extensions import TypedDict

from shunter.chat import Prompter
from shunter.chat.inputs import UNLIMITED
from shunter.generation.options import RANDOM_SEEDS
from shunter.protocols.llama_server.samplers import USUAL
from shunter.sampling import Sampling
from shunter.validation import validate


class Params(TypedDict):
    """What a request gets for the fields that it leaves out."""

    seed: int
    """4294967295 is random."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repeat_last_n: int
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: int
    """-1 is all that fits. `/v1/completions` then has OpenAI's default instead."""
    n_predict: int
    reasoning_budget_tokens: int
    samplers: list[str]


class DefaultSettings(TypedDict):
    params: Params
    n_ctx: int
    """The window of each request."""


class Modalities(TypedDict):
    vision: bool
    video: bool
    audio: bool


class TemplateCaps(TypedDict):
    """What a chat can hold. The server makes up for whatever the template lacks."""

    supports_system_role: bool
    supports_string_content: bool
    supports_typed_content: bool
    supports_tools: bool
    supports_tool_calls: bool
    supports_parallel_tool_calls: bool
    supports_reasoning_effort: bool


class Props(TypedDict):
    default_generation_settings: DefaultSettings
    total_slots: int
    """Sequences that run together."""
    model_alias: str
    model_path: str
    """The model's id again: callers are not told where its files are."""
    modalities: Modalities
    chat_template: str
    chat_template_caps: TemplateCaps
    bos_token: str
    eos_token: str
    build_info: str
    endpoint_slots: bool
    endpoint_props: bool
    """Whether these can be changed."""
    endpoint_metrics: bool
    is_sleeping: bool


def default_params(defaults: Mapping[str, float]) -> Params:
    sampling, limit = validate(Sampling, defaults), int(defaults.get("max_tokens", UNLIMITED))
    return Params(
        seed=int(defaults.get("seed", RANDOM_SEEDS[-1])),
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        repeat_last_n=UNLIMITED,
        repeat_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        max_tokens=limit,
        n_predict=limit,
        reasoning_budget_tokens=int(defaults.get("thinking_token_budget", UNLIMITED)),
        samplers=list(USUAL),
    )


def template_caps(prompter: Prompter, *, generates: bool) -> TemplateCaps:
    chats = generates and prompter.can_chat
    whole = chats and not prompter.task.last_message_only
    return TemplateCaps(
        supports_system_role=whole,
        supports_string_content=chats,
        supports_typed_content=chats,
        supports_tools=whole,
        supports_tool_calls=whole,
        supports_parallel_tool_calls=whole,
        supports_reasoning_effort=whole and "reasoning_effort" in prompter.template.source,
    )
