"""Fields of other servers that would change the answer, and so must not be ignored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shunter.errors import unsupported

_EMPTY: Sequence[object] = (False, "", [], {})
"""False is also equal to 0."""

_NEUTRAL: Mapping[str, Sequence[object]] = {
    # OpenAI
    "audio": _EMPTY,
    "best_of": (0, 1),
    "function_call": ("none", "auto"),
    "functions": _EMPTY,
    "modalities": ([], ["text"]),
    "moderation": (),
    "suffix": _EMPTY,
    "tool_choice": ("none", "auto"),
    "tools": _EMPTY,
    "web_search_options": (),
    # vLLM and vllm-i64
    "allowed_token_ids": _EMPTY,
    "bad_words": _EMPTY,
    "ec_transfer_params": _EMPTY,
    "guided_whitespace_pattern": _EMPTY,
    "kv_transfer_params": _EMPTY,
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "media_io_kwargs": _EMPTY,
    "mm_processor_kwargs": _EMPTY,
    "prompt_embeds": _EMPTY,
    "prompt_logprobs": (),
    "rag": _EMPTY,
    "repetition_detection": _EMPTY,
    "return_hidden_states": _EMPTY,
    "return_prompt_text": _EMPTY,
    "return_token_ids": _EMPTY,
    "return_token_offsets": _EMPTY,
    "return_tokens_as_token_ids": _EMPTY,
    "structural_tag": _EMPTY,
    "truncate_prompt_tokens": _EMPTY,
    "use_beam_search": _EMPTY,
    "vllm_xargs": _EMPTY,
    "watermarking": _EMPTY,
    # llama-server. The fields that only tune one of its samplers do nothing while that is off.
    "chat_format": _EMPTY,
    "chat_parser": _EMPTY,
    "dry_multiplier": (0,),
    "generation_prompt": _EMPTY,
    "grammar_lazy": _EMPTY,
    "grammar_triggers": _EMPTY,
    "lora": _EMPTY,
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "parse_tool_calls": (True,),
    "post_sampling_probs": _EMPTY,
    "preserved_tokens": _EMPTY,
    "reasoning_budget_end_tag": _EMPTY,
    "reasoning_budget_end_tags": _EMPTY,
    "reasoning_budget_message": _EMPTY,
    "reasoning_budget_start_tag": _EMPTY,
    "response_fields": _EMPTY,
    "return_tokens": _EMPTY,
    "xtc_probability": (0,),
}
"""Each with the values, besides null, that ask for what happens anyway."""
_OFF_BELOW_ZERO = ("adaptive_target",)
_OFF_UP_TO_ZERO = ("dynatemp_range", "t_max_predict_ms", "t_max_prompt_ms", "top_n_sigma")


def refuse_unsupported(body: Mapping[str, Any], declared: Collection[str]) -> None:
    """A route honours the fields that it has `declared`."""
    for name, value in body.items():
        if value is not None and name not in declared and not _is_neutral(name, value):
            raise unsupported(name)


def _is_neutral(name: str, value: object) -> bool:
    if name in _OFF_BELOW_ZERO or name in _OFF_UP_TO_ZERO:
        return isinstance(value, int | float) and (
            value < 0 or (not value and name in _OFF_UP_TO_ZERO)
        )
    return value in _NEUTRAL.get(name, (value,))
