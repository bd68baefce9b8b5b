from itertools import groupby

import anthropic
import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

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
