import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.agents.clients import DIALECTS, Chat, claude
from tests.agents.formats import CLOCK
from tests.support.models import GRANITE, SMOLLM2
from tests.support.server import serve

GREEDY = {"extra_body": {"temperature": 0}}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city's name"}},
        "required": ["city"],
    },
}
WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Paris right now?"}]
WHO = [{"role": "user", "content": "Describe Ada, 36, who lives in London, as JSON."}]


class Address(BaseModel):
    city: str = Field(max_length=20)


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    address: Address
    pet: Literal["cat", "dog"] | None


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, "--quantization", "int8", "-c", "2048") as server:
        yield server


@pytest.fixture(scope="module")
def smol():
    with serve(SMOLLM2, "--quantization", "int8", "-c", "2048") as server:
        yield server


def test_granite_completes_a_tool_loop_in_every_dialect(granite):
    loops = []
    for dialect in DIALECTS:
        for stream in (False, True):
            options = {"stream": stream, "limit": 48, **GREEDY}
            call = dialect.ask(granite, WEATHER_QUESTION, [WEATHER], **options)
            assert (call.calls, call.ending) == ([("get_weather", {"city": "Paris"})], "tool_calls")
            results = dialect.results(call.ids, '{"celsius": 23, "sky": "sunny"}')
            history = [*WEATHER_QUESTION, *call.replay, *results]
            answer = dialect.ask(granite, history, [WEATHER], **options)
            assert "23" in answer.text
            assert answer.ending == "stop"
            loops.append((call, answer))
    assert loops == [loops[0]] * 6


def test_granite_obeys_tool_choice_against_its_will(granite):
    def called(choice):
        reply = granite.openai.chat.completions.create(
            model="any",
            messages=WEATHER_QUESTION,
            tools=[{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)],
            tool_choice=choice,
            max_tokens=32,
            **GREEDY,
        )
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()]

    assert called("auto") == ["get_weather"]
    assert called({"type": "function", "function": {"name": "clock"}}) == ["clock"]
    assert called("none") == []


def test_parse_returns_a_valid_object_in_every_dialect(smol):
    client, common = smol.openai, {"model": "any", **GREEDY}
    chat = client.chat.completions.parse(messages=WHO, response_format=Person, **common)
    person = chat.choices[0].message.parsed
    assert isinstance(person, Person)
    assert client.responses.parse(input=WHO, text_format=Person, **common).output_parsed == person
    message = claude(smol).messages.parse(
        messages=WHO, output_format=Person, max_tokens=99, **common
    )
    assert isinstance(message.parsed_output, Person)


def test_a_limit_inside_an_object_is_a_length_error(smol):
    with pytest.raises(openai.LengthFinishReasonError):
        smol.openai.chat.completions.parse(
            model="any", messages=WHO, response_format=Person, max_tokens=3
        )


def test_a_model_that_favours_white_space_still_closes_the_object(smol):
    spaces = [smol.post("/tokenize", {"prompt": s}).json["tokens"][0] for s in (" ", "\n", "\t")]
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    body = {"messages": WHO, "logit_bias": dict.fromkeys(spaces, 100), "temperature": 0}
    body["guided_json"] = schema | {"additionalProperties": False}
    (choice,) = smol.post("/v1/chat/completions", body).json["choices"]
    assert list(json.loads(choice["message"]["content"])) == ["ok"]


def test_a_template_without_tools_gets_them_from_a_prompt(smol):
    options = {"required": True, "parallel_tool_calls": False, "limit": 64, **GREEDY}
    turn = Chat.ask(smol, WEATHER_QUESTION, [WEATHER], stream=True, **options)
    ((name, arguments),) = turn.calls
    assert (name, list(arguments), turn.ending) == ("get_weather", ["city"], "tool_calls")


def test_a_shaped_answer_is_the_same_alone_and_beside_speculating_requests(smol):
    shaped = {"messages": WHO, "seed": 7, "logprobs": True, "n": 2, "max_tokens": 24}
    shaped["structured_outputs"] = {"json": Person.model_json_schema()}
    repeating = {"prompt": "one two three " * 8, "temperature": 0, "max_tokens": 48}
    calls = [("/v1/chat/completions", shaped), ("/v1/completions", repeating)]

    def choices(call):
        return smol.post(*call).json["choices"]

    alone = list(map(choices, calls))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(choices, calls * 2)) == alone * 2


def test_a_raw_completion_can_have_a_shape(smol):
    body = {"prompt": "The capital of France is", "temperature": 0}
    body["guided_choice"] = [" Rome", " Paris"]
    (choice,) = smol.post("/v1/completions", body).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" Paris", "stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}, "stream": True}, "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "exclude each other"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"structural_tag": "x"}}, "exactly one of"),
    ],
)
def test_a_shape_that_cannot_be_had_is_a_400(smol, fields, words):
    answer = smol.post("/v1/chat/completions", {"messages": WHO, **fields})
    assert answer.status == 400
    assert words in answer.json["error"]["message"]
