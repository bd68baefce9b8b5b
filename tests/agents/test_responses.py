from itertools import groupby

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from shunter.protocols.responses import ResponsesRequest
from shunter.validation import validate
from tests.agents.clients import named_events
from tests.agents.formats import FORMATS, WEATHER
from tests.agents.scripted import FAULT, saying

PATH = "/v1/responses"
reply = FORMATS["hermes"].reply


def stream(server, script, **fields):
    body = {"input": "Hello", "stream": True, **saying(script)["extra_body"], **fields}
    return named_events(server.post(PATH, body))


def test_events_come_in_order_and_have_the_sdks_types(scripted):
    script = reply("hm", "So.", [("weather", {"city": "Oslo"})])
    events = stream(scripted, script, tools=[{"type": "function", **WEATHER}])
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    types = (e["type"].removeprefix("response.") for e in events if "progress" not in e["type"])
    assert " ".join(type_ for type_, _ in groupby(types)) == (
        "created output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done output_item.added content_part.added "
        "output_text.delta output_text.done content_part.done output_item.done output_item.added "
        "function_call_arguments.delta function_call_arguments.done output_item.done completed"
    )
    response = events[-1]["response"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == response["output"]
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


def test_both_dialects_are_in_the_openapi_document(scripted):
    assert {PATH, "/v1/messages"} <= scripted.get("/openapi.json").json["paths"].keys()


def test_a_silence_is_filled_with_events(scripted):
    # The name of a tool is held until it is whole.
    script = reply(calls=[("x" * 700, {})])
    events = stream(scripted, script, tools=[{"type": "function", "name": "f"}])
    assert sum(event["type"] == "response.in_progress" for event in events) > 1


def test_hosted_tools_are_skipped_and_the_others_can_be_called(scripted):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]},
    ]
    script = reply(calls=[("patch", {"input": '+ "a"\n'}), ("sky__weather", {"city": "Oslo"})])
    patch, weather = scripted.openai.responses.create(
        input="Hi", tools=tools, **saying(script)
    ).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (weather.namespace, weather.name) == ("sky", "weather")

    items = [{"type": "web_search_call", "id": "w"}, patch.to_dict(), weather.to_dict()]
    chat = validate(ResponsesRequest, {"input": items, "tools": tools}).typed.model_dump()
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["patch", "sky__weather"]
    assert [call["function"] for call in chat["messages"][0]["tool_calls"]] == [
        {"name": "patch", "arguments": {"input": '+ "a"\n'}},
        {"name": "sky__weather", "arguments": '{"city": "Oslo"}'},
    ]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"content": [{"type": "input_file"}]}]}, "input_file"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(scripted, fields, name):
    answer = scripted.post(PATH, {"input": "Hello", "store": False, **fields})
    assert answer.status == 400
    assert name in answer.json["error"]["message"]


def test_an_overlong_input_is_never_shortened(scripted):
    overlong = [{"role": role, "content": "1" * 200} for role in ("assistant", "user") * 5]
    answer = scripted.post(PATH, {"input": overlong})
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    first, *_, last = stream(scripted, "", input=overlong)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_failure_in_a_stream_is_its_last_event(scripted):
    last = stream(scripted, f"So{FAULT}")[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


def test_the_input_can_change_the_requests_settings():
    def function(name):
        return {"type": "function", "name": name}

    def chat(*items):
        tools = [function("a"), {"type": "namespace", "name": "n", "tools": [function("b")]}]
        body = {"input": list(items), "tools": tools, "reasoning": {"effort": "low"}}
        return validate(ResponsesRequest, body).typed.model_dump()

    def update(**fields):
        return {"type": "configuration_update", **fields}

    def offered(*items):
        return [tool["function"]["name"] for tool in chat(*items)["tools"]]

    assert chat(update(reasoning={"effort": "high"}), update())["reasoning_effort"] == "high"
    assert offered({"type": "additional_tools", "tools": [function("c")]}) == ["a", "n__b", "c"]
    removal = update(tools={"remove": [{"type": "namespace", "name": "n"}]})
    assert offered(removal) == ["a"]
    entries = [{"definition": function("c")}, {"reference": function("b") | {"namespace": "n"}}]
    assert offered(removal, update(tools={"replace": entries})) == ["c", "n__b"]
