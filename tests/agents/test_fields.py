"""Every field that a client can send works, is refused by name, or cannot change the answer.

The lists of OpenAI's and Anthropic's fields come from the installed packages, so a release that
adds one fails here until somebody has decided what it should do.
"""

import re

import anthropic.types.beta.message_create_params as beta_messages
import anthropic.types.message_create_params as messages
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as completions
import openai.types.responses.response_create_params as responses
import pytest
from typing_extensions import get_type_hints

from tests.agents.formats import CLOCK, FORMATS, QUESTION, TOOLS

CHAT, RAW, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
PACKAGES = {
    CHAT: [chat.CompletionCreateParamsStreaming],
    RAW: [completions.CompletionCreateParamsStreaming],
    RESPONSES: [responses.ResponseCreateParamsStreaming],
    MESSAGES: [messages.MessageCreateParamsStreaming, beta_messages.MessageCreateParamsStreaming],
}

LONG = "Tell me about the sea, and the ships that sail on it, and the ports that they call at."
ASKED = [{"role": "user", "content": LONG}]
DRAWN = {"temperature": 1, "seed": 1}
BASES = {
    CHAT: {"messages": ASKED, "max_tokens": 60, **DRAWN},
    RAW: {"prompt": LONG, "max_tokens": 60, **DRAWN},
    RESPONSES: {"input": LONG, "max_output_tokens": 60, **DRAWN},
    MESSAGES: {"messages": ASKED, "max_tokens": 60, **DRAWN},
}
SCHEMA = {"type": "boolean"}
TWO_CALLS = FORMATS["hermes"].calls([("clock", {})] * 2)


class Beside(dict):
    """A field's value, with the other fields that let its effect show."""

    def __init__(self, value, **others):
        super().__init__(others)
        self.value = value


SAMPLING = {
    "temperature": 0,
    "top_p": 0.01,
    "seed": 2,
    "frequency_penalty": -2,
    "presence_penalty": -2,
    "logit_bias": {"70": 100},
    "stop": ["e", "a", " "],
    "stream": True,
}
ONE_CALL = {"tools": [{"type": "function", "function": CLOCK}], "tool_choice": "required"}
SCRIPTED_CALLS = {"chat_template_kwargs": {"script": TWO_CALLS}, "max_tokens": 200}
HONOURED = {
    CHAT: SAMPLING
    | {
        "messages": QUESTION,
        "max_tokens": 2,
        "max_completion_tokens": 2,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "none",
        "verbosity": "low",
        "response_format": {"type": "json_object"},
        "tools": TOOLS,
        "tool_choice": Beside("required", tools=TOOLS),
        "parallel_tool_calls": Beside(False, **ONE_CALL, **SCRIPTED_CALLS),
        "stream_options": Beside({"include_usage": True}, stream=True),
    },
    RAW: SAMPLING
    | {
        "prompt": "Sea",
        "max_tokens": 2,
        "n": 2,
        "echo": True,
        "logprobs": 1,
        "stream_options": Beside({"include_usage": True}, stream=True),
    },
    RESPONSES: {
        "input": "Sea",
        "instructions": "Be brief",
        "max_output_tokens": 2,
        "temperature": 0,
        "top_p": 0.01,
        "stream": True,
        "reasoning": {"effort": "none"},
        "text": {"verbosity": "low"},
        "prompt_cache_options": {"prewarm": True},
        "tools": [{"type": "function", **CLOCK}],
        "tool_choice": Beside("required", tools=[{"type": "function", **CLOCK}]),
        "parallel_tool_calls": Beside(
            False,
            tools=[{"type": "function", **CLOCK}],
            chat_template_kwargs={"script": TWO_CALLS},
            max_output_tokens=200,
        ),
    },
    MESSAGES: {
        "messages": QUESTION,
        "system": "Be brief",
        "max_tokens": 2,
        "stream": True,
        "stop_sequences": ["e", "a", " "],
        "thinking": {"type": "adaptive"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "tools": [CLOCK],
        "tool_choice": Beside({"type": "any"}, tools=[CLOCK]),
    },
}
"""Each with a value that must change the reply."""

SCOPES = {
    CHAT: ["user", "safety_identifier", "prompt_cache_key", "metadata"],
    RAW: ["user"],
    RESPONSES: ["user", "safety_identifier", "prompt_cache_key", "metadata"],
    MESSAGES: ["metadata"],
}
"""These must separate the prefix cache."""
HEADERS = {"user_profile_id": "anthropic-user-profile-id", "workspace_id": "anthropic-workspace-id"}
"""Likewise. The package sends them as headers."""

REFUSED = {
    CHAT: {
        "audio": {"format": "wav", "voice": "ash"},
        "modalities": ["text", "audio"],
        "functions": [CLOCK],
        "function_call": {"name": "clock"},
        "moderation": {"model": "m"},
        "web_search_options": {},
    },
    RAW: {"best_of": 2, "suffix": "end"},
    RESPONSES: {
        "background": True,
        "context_management": [{"type": "compaction"}],
        "conversation": "conv_1",
        "include": ["message.output_text.logprobs"],
        "moderation": {"model": "m"},
        "previous_response_id": "resp_1",
        "prompt": {"id": "p"},
        "store": True,
        "top_logprobs": 2,
        "truncation": "auto",
    },
    MESSAGES: {
        "compaction": {"type": "summarize"},
        "container": "c",
        "context_management": {"edits": [{"type": "compact_20260112", "trigger": {"value": 9}}]},
        "mcp_servers": [{"type": "url"}],
        "resumption": {"type": "enabled", "token": "t"},
        "thread": {"type": "create"},
    },
}

HARMLESS = {
    "model": "A server has one",
    "service_tier": "Billing and queueing",
    "speed": "Billing and queueing",
    "billing_policy": "Billing",
    "inference_geo": "Where the work is done",
    "storage_routing": "Nothing is stored",
    "store": "In chat, it only keeps a copy for evaluations",
    "prediction": "It only makes the same answer come sooner",
    "cache_control": "Every prefix is cached",
    "prompt_cache_options": "Every prefix is cached",
    "prompt_cache_retention": "A prefix stays until its room is needed",
    "diagnostics": "It explains a miss of the cache",
    "stream_options": "In Responses, it only pads events",
    "background_options": "Only beside background, which is refused",
    "max_tool_calls": "It counts hosted tools, which never run",
    "access_programs": "It lifts restrictions that do not exist here",
    "fallbacks": "For refusals by policy, which do not exist here",
    "fallback_credit_token": "Billing",
    "image": "It shrinks the history's images on the provider's side, to the same effect",
    "server_timeout_minutes": "An upper bound on the provider's own time limit",
    "betas": "A header that unlocks other fields, which are judged by themselves",
}


def cases(table):
    return [(path, name, value) for path, fields in table.items() for name, value in fields.items()]


def gist(answer):
    """All of a reply that depends on the request, whether or not it repeats the request."""
    if answer.status != 200 or not answer.text.startswith("{"):
        return answer.status, answer.text[:6], '"total_tokens"' in answer.text

    def without_labels(value):
        if isinstance(value, dict):
            return {k: without_labels(v) for k, v in value.items() if not k.endswith("id")}
        return list(map(without_labels, value)) if isinstance(value, list) else value

    reply = answer.json
    usage = reply["usage"]
    prompt = usage.get("prompt_tokens") or usage["input_tokens"]
    prompt += usage.get("cache_read_input_tokens", 0)
    return prompt, without_labels([reply.get(name) for name in ("choices", "output", "content")])


@pytest.mark.parametrize("path", PACKAGES)
def test_every_field_of_the_official_packages_has_been_judged(path):
    fields = {name for params in PACKAGES[path] for name in get_type_hints(params)}
    judged = {*HONOURED[path], *SCOPES[path], *HEADERS, *REFUSED[path], *HARMLESS}
    assert len(fields) > 15
    assert fields - judged == set()


@pytest.mark.parametrize(("path", "name", "value"), cases(HONOURED))
def test_an_honoured_field_changes_the_reply(scripted, path, name, value):
    base = BASES[path]
    if isinstance(value, Beside):
        base, value = base | value, value.value
    without, with_it = (scripted.post(path, body) for body in (base, base | {name: value}))
    assert without.status == 200
    # The script of two calls is against the grammar of one, and fails there.
    assert with_it.status == (500 if name == "parallel_tool_calls" else 200), with_it.text
    assert gist(without) != gist(with_it)


@pytest.mark.parametrize(("path", "name", "value"), cases(REFUSED))
def test_a_refused_field_is_named(scripted, path, name, value):
    answer = scripted.post(path, BASES[path] | {name: value})
    assert answer.status == 400
    assert answer.json["error"]["param"].startswith(name)


def is_cached(answer):
    usage = answer.json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return bool(details.get("cached_tokens") or usage.get("cache_read_input_tokens"))


@pytest.mark.parametrize(("path", "name"), [(p, name) for p in SCOPES for name in SCOPES[p]])
def test_two_names_have_separate_caches(scripted, path, name):
    def cached(value):
        value = {"user_id": value} if name == "metadata" else value
        return is_cached(
            scripted.post(path, BASES[path] | {name: value, "cache_salt": path + name})
        )

    assert [cached(value) for value in "aab"] == [False, True, False]


@pytest.mark.parametrize(
    "header", [*HEADERS.values(), "session-id", "x-claude-code-session-id", "x-openwebui-user-id"]
)
def test_two_names_in_a_header_have_separate_caches(scripted, header):
    body = BASES[MESSAGES] | {"cache_salt": header}
    found = [is_cached(scripted.post(MESSAGES, body, {header: value})) for value in "aab"]
    assert found == [False, True, False]


# vLLM's and llama-server's fields, in every dialect.


@pytest.mark.parametrize("path", BASES)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"repeat_penalty": 0.2, "repeat_last_n": -1}, {"repetition_penalty": 0.2}),
        ({"repeat_penalty": 0.2, "repeat_last_n": 1024}, {"repetition_penalty": 0.2}),
        ({"stop_sequences": ["e", "a", " "]}, {"stop": ["e", "a", " "]}),
        ({"logit_bias": [[70, 100]]}, {"logit_bias": {"70": 100}}),
        ({"logit_bias": [[70, 100], [70, False], [71, 99]]}, {"logit_bias": {"71": 100}}),
        ({"typical_p": 0.05}, {"typical_p": 0.05}),
        ({"grammar": 'root ::= "NO"'}, {"guided_regex": "NO"}),
        ({"json_schema": SCHEMA}, {"guided_json": SCHEMA}),
    ],
)
def test_another_servers_field_does_what_ours_does(scripted, path, theirs, ours):
    base = BASES[path] | {"enable_thinking": False}
    plain, first, second = (gist(scripted.post(path, base | f)) for f in ({}, theirs, ours))
    assert plain != first == second


@pytest.mark.parametrize("path", [CHAT, RAW])
def test_llama_servers_names_for_counts(scripted, path):
    body = {name: value for name, value in BASES[path].items() if name != "max_tokens"}
    reply = scripted.post(path, body | {"n_predict": 3, "n_cmpl": 2, "n_probs": 1}).json
    assert reply["usage"]["completion_tokens"] == 6
    assert all(choice["logprobs"] for choice in reply["choices"])


@pytest.mark.parametrize("path", BASES)
def test_minus_one_is_a_random_seed_no_limit_and_no_top_k(scripted, path):
    def replies(**fields):
        return [gist(scripted.post(path, BASES[path] | fields)) for _ in range(2)]

    for seed in (-1, 2**32 - 1):
        first, second = replies(seed=seed)
        assert first != second
    assert replies(top_k=-1) == replies(top_k=0)
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    answer = scripted.post(path, BASES[path] | {limit: -1, "ignore_eos": True})
    usage = answer.json["usage"]
    assert gist(answer)[0] + usage.get("completion_tokens", usage.get("output_tokens")) == 1024


@pytest.mark.parametrize("path", BASES)
@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [5]},
        {"bad_words": ["sea"]},
        {"prompt_logprobs": 0},
        {"truncate_prompt_tokens": -1},
        {"adaptive_target": 0},
        {"return_token_ids": True},
        {"mirostat": 2},
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"dynatemp_range": 0.5},
        {"top_n_sigma": 1},
        {"samplers": ["temperature", "top_k"]},
        {"lora": [{"id": 0, "scale": 1}]},
        {"repeat_last_n": 32, "repeat_penalty": 1.1},
        {"logit_bias": [["sea", 1]]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_servers_field_that_would_change_the_answer_is_named(scripted, path, fields):
    answer = scripted.post(path, BASES[path] | fields)
    assert answer.status == 400
    assert answer.json["error"]["param"].startswith(next(iter(fields)))


@pytest.mark.parametrize("path", BASES)
def test_other_servers_defaults_change_nothing(scripted, path):
    defaults = {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        **dict.fromkeys(("top_n_sigma", "adaptive_target", "reasoning_budget_tokens"), -1),
        **dict.fromkeys(("bad_words", "lora", "grammar_triggers", "logit_bias"), ()),
        "repeat_last_n": 64,
        "repeat_penalty": 1,
        "mirostat_tau": 5,
        "grammar": "",
        "cache_prompt": True,
        "include_reasoning": True,
        "prompt_logprobs": None,
    }
    sillytavern = {
        "adaptive_target": -0.01,
        "repeat_penalty": 1.1,
        "repeat_last_n": 0,
        "json_schema": "",
        "verbosity": "auto",
        "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    }
    plain = gist(scripted.post(path, BASES[path]))
    nulls = {"reasoning": {"max_tokens": None}, "thinking": {"type": None, "budget_tokens": None}}
    for fields in (defaults, sillytavern, nulls, {"samplers": []}):
        assert gist(scripted.post(path, BASES[path] | fields)) == plain


def test_fields_about_thoughts_matter_only_where_there_is_one(scripted):
    thinking = BASES[CHAT] | {"chat_template_kwargs": {"script": "<think>Hm</think>Yes"}}
    (hidden,) = scripted.post(CHAT, thinking | {"include_reasoning": False}).json["choices"]
    assert hidden["message"] == {"role": "assistant", "content": "Yes"}
    inline = {"reasoning_format": "none"}
    assert scripted.post(CHAT, thinking | inline).json["error"]["param"] == "reasoning_format"
    assert scripted.post(RAW, BASES[RAW] | inline | {"include_reasoning": False}).status == 200


@pytest.mark.parametrize(
    "off", [{"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": False}}]
)
def test_other_providers_switches_turn_thinking_off(scripted, off):
    plain, ours, theirs = (
        gist(scripted.post(CHAT, BASES[CHAT] | f)) for f in ({}, {"enable_thinking": False}, off)
    )
    assert plain != ours == theirs


@pytest.mark.parametrize("edit", ["clear_tool_uses_20250919", "compact_20260112"])
def test_an_edit_of_the_context_is_refused_only_from_its_trigger(scripted, edit):
    body = BASES[MESSAGES] | {"context_management": {"edits": [{"type": edit}]}}
    assert gist(scripted.post(MESSAGES, body)) == gist(scripted.post(MESSAGES, BASES[MESSAGES]))


def test_a_custom_tools_pattern_is_enforced_and_a_forced_lark_grammar_is_refused(scripted):
    def forced(syntax, definition):
        grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        tools = [{"type": "custom", "custom": {"name": "code", "format": grammar}}]
        choice = {"type": "custom", "custom": {"name": "code"}}
        fields = {
            "tools": tools,
            "tool_choice": choice,
            "enable_thinking": False,
            "max_tokens": 200,
        }
        return scripted.post(CHAT, BASES[CHAT] | fields).json

    (call,) = forced("regex", "[0-9]{3}")["choices"][0]["message"]["tool_calls"]
    assert re.fullmatch("[0-9]{3}", call["custom"]["input"])
    assert forced("lark", 'start: "a"')["error"]["param"] == "tool_choice"


@pytest.mark.parametrize("properties", [5, {"input": 5}, {"input": {"description": 5}}])
def test_a_broken_schema_is_answered_alike_for_both_types_of_tool(scripted, properties):
    def status(kind):
        function = {"name": "code", "parameters": {"properties": properties}}
        choice = {"type": "function", "function": {"name": "code"}}
        fields = {"tools": [{"type": kind, "function": function}], "tool_choice": choice}
        return scripted.post(CHAT, BASES[CHAT] | fields).status

    assert status("custom") == status("function") < 500


def test_a_call_without_a_name_is_refused(scripted):
    said = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"arguments": "{}"}}]}
    reply = scripted.post(CHAT, BASES[CHAT] | {"messages": [said, *ASKED]})
    assert reply.json["error"]["param"] == "messages.0.tool_calls.0.function.name"


@pytest.mark.parametrize("call", [{}, {"name": "", "arguments": ""}])
def test_an_empty_call_in_the_older_field_is_no_call(scripted, call):
    def reply(**fields):
        messages = [*ASKED, {"role": "assistant", "content": "Salt", **fields}, *ASKED]
        return gist(scripted.post(CHAT, BASES[CHAT] | {"messages": messages}))

    assert reply(function_call=call) == reply()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("fields", [{"n": 2}, {"logprobs": True}])
def test_what_a_dialects_reply_has_no_place_for_is_refused(scripted, path, fields):
    assert scripted.post(path, BASES[path] | fields).json["error"]["param"] in fields


def test_responses_repeats_only_the_sampling_that_was_asked_for(scripted):
    reply = scripted.post(RESPONSES, {"input": "Hi", "max_output_tokens": 1, "top_p": 0.5}).json
    assert (reply["temperature"], reply["top_p"]) == (None, 0.5)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools.0"),
        (
            {"tools": [{"type": "namespace", "name": "n" * 255, "tools": [{"name": "f"}]}]},
            "tools.0",
        ),
        ({"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice"),
    ],
)
def test_a_fault_in_the_tools_of_responses_is_placed(scripted, fields, param):
    assert scripted.post(RESPONSES, BASES[RESPONSES] | fields).json["error"]["param"] == param
