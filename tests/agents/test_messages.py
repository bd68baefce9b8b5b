from itertools import groupby

import anthropic
import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from shunter.protocols.anthropic import MessagesRequest
from shunter.validation import validate
from tests.agents.clients import claude, named_events
from tests.agents.formats import FORMATS, QUESTION
from tests.agents.scripted import FAULT, saying

PATH = "/v1/messages?beta=true"
KEY = {"x-api-key": "key"}


def create(server, script="Hi", messages=QUESTION, **fields):
    fields = {"max_tokens": 100, **saying(script), **fields}
    return claude(server).messages.create(model="any", messages=messages, **fields)


def stream(server, script, **fields):
    body = {"messages": QUESTION, "stream": True, **saying(script)["extra_body"], **fields}
    return [
        event for event in named_events(server.post(PATH, body, KEY)) if event["type"] != "ping"
    ]


def test_events_come_in_order_and_have_the_sdks_types(scripted):
    script = FORMATS["hermes"].reply("hm", "So.", [("f", {"a": 1})])
    events = stream(scripted, script, tools=[{"name": "f"}], thinking={"type": "enabled"})
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    stages = [(event["type"], event.get("index")) for event in events]
    assert [stage for stage, _ in groupby(stages)] == [
        ("message_start", None),
        *((f"content_block_{stage}", i) for i in range(3) for stage in ("start", "delta", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_billing_header_does_not_defeat_the_cache_and_usage_adds_up(scripted):
    def system(nonce):
        texts = [f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 20]
        return [{"type": "text", "text": text} for text in texts]

    counted = claude(scripted).messages.count_tokens(model="", messages=QUESTION, system=system(0))
    first = create(scripted, system=system(1)).usage.model_dump()
    second = stream(scripted, "Hi", system=system(2))[0]["message"]["usage"]
    assert second["cache_read_input_tokens"] > 10 * second["input_tokens"]
    for usage in (first, second):
        kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        assert sum(usage[kind] for kind in kinds) == counted.input_tokens


def test_a_stop_sequence_is_named(scripted):
    reply = create(scripted, "one, two; three", stop_sequences=["!", "; "])
    assert reply.content[0].text == "one, two"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "; ")


def test_a_final_assistant_message_is_continued(scripted):
    def count(messages):
        return claude(scripted).messages.count_tokens(model="", messages=messages).input_tokens

    begun = [*QUESTION, {"role": "assistant", "content": "1"}]
    as_text = {"prompt": "(user)What now?(end)(assistant)1"}
    assert count(begun) == scripted.post("/tokenize", as_text).json["count"]
    assert create(scripted, " 2", begun).content[0].text == " 2"


def test_the_limit_gives_way_to_the_prompt_but_the_prompt_is_never_shortened(scripted):
    long = {"role": "user", "content": "1" * 900}
    assert create(scripted, messages=[long], max_tokens=1000).stop_reason == "end_turn"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        create(scripted, messages=[long, {"role": "assistant", "content": "Yes"}, long])
    assert refusal.value.body["type"] == "error"


def test_a_failure_in_a_stream_is_an_error_event(scripted):
    last = stream(scripted, f"So{FAULT}")[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_a_limit_of_zero_warms_the_cache(scripted):
    system = "Warm this up. " * 20
    warming = create(scripted, system=system, max_tokens=0)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert (warming.usage.output_tokens, warming.usage.cache_read_input_tokens) == (0, 0)
    assert create(scripted, system=system).usage.input_tokens <= 16
    events = stream(scripted, "", system=system, max_tokens=0)
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]


def as_chat(messages, **fields):
    return validate(MessagesRequest, {"messages": messages, **fields}).typed.model_dump()


def test_a_conversation_can_add_and_remove_tools():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    tools = [{"name": "a"}, {"name": "b"}, {"type": "browser_toolset_20260801"}]
    chat = as_chat([*QUESTION, {"role": "system", "content": changes}], tools=tools)
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["b", "c"]
    assert [message["role"] for message in chat["messages"]] == ["user"]


def test_what_a_request_says_to_clear_is_not_shown():
    reminder = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    answer = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    history = [*QUESTION, answer, *QUESTION, reminder, answer, *QUESTION, reminder]
    shown = as_chat(history, context_management={"edits": [edit]})["messages"]
    assert [message["role"][0] for message in shown] == list("uauaus")
    assert [bool(message.get("reasoning")) for message in shown[1:4:2]] == [False, True]
    everything = {"edits": [edit | {"keep": "all"}]}
    assert as_chat(history, context_management=everything)["messages"][1]["reasoning"] == "Hm"
