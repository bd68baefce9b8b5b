"""Fields of other servers that would change the answer, and so must not be ignored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from shunter.errors import RequestError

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
    "include_reasoning": (True,),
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
    "adaptive_target": (-1,),
    "chat_format": _EMPTY,
    "chat_parser": _EMPTY,
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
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
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": _EMPTY,
    "return_tokens": _EMPTY,
    "samplers": (),
    "t_max_predict_ms": (-1, 0),
    "t_max_prompt_ms": (-1, 0),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
}
"""Each with the values, besides null, that ask for what happens anyway."""

_NO_PENALTY = {
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


def refuse_unsupported(body: Mapping[str, Any], declared: Collection[str]) -> None:
    """A route honours the fields that it has `declared`."""
    for name in sorted(body.keys() & _NEUTRAL.keys()):
        if name not in declared and body[name] not in (None, *_NEUTRAL[name]):
            refuse(name)
    penalises = any(body.get(name) not in (None, off) for name, off in _NO_PENALTY.items())
    if penalises and body.get("repeat_last_n") not in (None, -1):
        refuse("repeat_last_n", "penalties count every token, as with -1")


def refuse(name: str, reason: str = "") -> NoReturn:
    message = f"{name} is not supported" + (reason and f": {reason}")
    raise RequestError(message, param=name, code="unsupported_parameter")
